from dataclasses import asdict

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.doctor import examine
from solvemeter.harness.records.configuration import MeasurementOptions


@click.command("doctor")
@options.flags_of(MeasurementOptions, without=["idle_seconds"])
@options.json_option
def command(settings: MeasurementOptions, as_json: bool) -> None:
    """Say what this machine offers, and how to get the rest."""
    findings = list(examine(settings))
    if as_json:
        printing.print_json([asdict(finding) for finding in findings])
        return
    facts = []
    for finding in findings:
        facts.append((finding.name, f"{'yes' if finding.available else 'no '}  {finding.detail}"))
        if finding.remedy:
            facts.append(("", f"     remedy: {finding.remedy}"))
    printing.print_facts(facts)
