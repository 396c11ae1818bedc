"""`solvemeter doctor`: printing what this machine offers, and whether it measures correctly."""

import sys
from dataclasses import asdict
from itertools import groupby
from typing import get_args

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.doctor.availability import examine
from solvemeter.benchmarks.doctor.checks import Check, Status
from solvemeter.benchmarks.doctor.validation import describe_machine, validate
from solvemeter.errors import SUCCESS, InputError
from solvemeter.harness.counters.selection import SOURCES
from solvemeter.harness.meters.sampler import OTHER_METERS
from solvemeter.harness.records.configuration import MeasurementOptions

_CHECK_SECONDS = 50.0
_HELP_TEXTS = {
    "events": "The hardware counters to test, by their PAPI names and separated by commas. By "
    "default, the counters that run records by default are tested.",
    "counter_source": "With --check, the source of counters to check. With auto all are checked, "
    "and with clocks none.",
    "meters": "With --check, the energy meters to check, separated by commas, or none. By default, "
    "every meter that is found is checked.",
    "sample_seconds": "With --check, the time between readings of the meters.",
    "watts_per_core": "This option of run is accepted, but does not affect the checks.",
}


@click.command("doctor")
@click.option(
    "--check",
    is_flag=True,
    help="Check that the counters, the clock and the meters give the right values. This loads "
    "every CPU, and needs a node on which nothing else runs.",
)
@click.option(
    "--check-seconds",
    type=options.number_between(0.1, 3600, "seconds"),
    metavar="SECONDS",
    help="How long --check observes the meters and the clock. A slow meter needs longer.  "
    f"[default: {_CHECK_SECONDS:g}]",
)
@options.flags_of(MeasurementOptions, without=["idle_seconds"], help_texts=_HELP_TEXTS)
@options.json_option
def command(
    settings: MeasurementOptions, check: bool, check_seconds: float | None, as_json: bool
) -> int:
    """Check which libraries, counters and meters are available on this machine.

    This tests MPI and its launcher, fault tolerance (ULFM), BLAS, ScaLAPACK, HPL, every source of
    hardware counters and every meter. For each that is missing, it prints the cause and any remedy.

    With --check, it instead compares the counters with known counts, times the clock, and watches
    the meters under load. The exit code is then 1 if a check fails.
    """
    if check:
        seconds = check_seconds or _CHECK_SECONDS
        if sys.stderr.isatty():
            printing.note(f"the check takes about {seconds:g} s if this node has a meter")
        return _print_checks(validate(settings, seconds), as_json)
    if check_seconds:
        raise InputError("--check-seconds sets the length of --check, so it needs that option")
    _print_findings(settings, as_json)
    return SUCCESS


def _print_findings(settings: MeasurementOptions, as_json: bool) -> None:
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


def _print_checks(checks: list[Check], as_json: bool) -> int:
    """Print the machine and its checks, and return the exit code."""
    machine = describe_machine()
    counts = {status: sum(each.status == status for each in checks) for status in get_args(Status)}
    if as_json:
        totals = {status.replace(" ", "_"): count for status, count in counts.items()}
        printing.print_json({"machine": machine, "checks": checks, **totals})
    else:
        printing.print_facts((name, value or printing.MISSING) for name, value in machine.items())
        print()
        headings = "Source", "Check", "Result", "Measured", "Reference", "Detail"
        printing.print_plain_table(headings, _rows(checks))
        print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}")
    if counts["failed"]:
        return printing.fail(f"{printing.counted(counts['failed'], 'check')} failed")
    return SUCCESS


def _rows(checks: list[Check]) -> list[list[str]]:
    """Return the table's rows. A source that counts nothing, for a single reason, gets one row."""
    rows = []
    for source, group in groupby(checks, lambda check: check.source):
        members = list(group)
        outcomes = {(check.status, check.detail) for check in members}
        if source in SOURCES and outcomes == {("not checked", members[0].detail)}:
            members = [Check(source, "every event", "not checked", members[0].detail)]
        for check in members:
            result = "FAILED" if check.status == "failed" else check.status
            values = (printing.number(v, check.unit) for v in (check.measured, check.reference))
            rows.append([source, check.name, result, *values, check.detail])
    return rows
