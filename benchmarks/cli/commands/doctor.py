"""`solvemeter doctor`: printing what this machine offers."""

from dataclasses import asdict

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.doctor import examine
from solvemeter.harness.meters.sampler import OTHER_METERS
from solvemeter.harness.records.configuration import MeasurementOptions

_NO_EFFECT = "This option of run is accepted, but does not affect the checks."
_HELP_TEXTS = {
    **dict.fromkeys(("counter_source", "meters", "sample_seconds", "watts_per_core"), _NO_EFFECT),
    "events": "The hardware counters to test, by their PAPI names and separated by commas. By "
    "default, the counters that run records by default are tested.",
}


@click.command("doctor")
@options.flags_of(MeasurementOptions, without=["idle_seconds"], help_texts=_HELP_TEXTS)
@options.json_option
def command(settings: MeasurementOptions, as_json: bool) -> None:
    """Check which libraries, counters and meters are available on this machine.

    This tests MPI and its launcher, fault tolerance (ULFM), BLAS, ScaLAPACK, HPL, every source of
    hardware counters and every meter. For each that is missing, it prints the cause and any remedy.
    """
    findings = list(examine(settings))
    if as_json:
        printing.print_json([asdict(finding) for finding in findings])
        return
    facts = []
    for finding in findings:
        facts.append((finding.name, f"{'yes' if finding.available else 'no '}  {finding.detail}"))
        if finding.remedy:
            facts.append(("", f"     remedy: {finding.remedy}"))
    other_meters = " and ".join(OTHER_METERS)
    facts.append(("Note", f"{other_meters} measure no energy, and are read whatever --meters says"))
    printing.print_facts(facts)
