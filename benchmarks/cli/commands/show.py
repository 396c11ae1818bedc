from pathlib import Path

import click

from solvemeter.analysis.run_file import read_run
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import print_summary


@click.command("show")
@click.argument("file", type=options.PATH)
@options.json_option
def command(file: Path, as_json: bool) -> None:
    """Print a run's summary, phases and energy."""
    run = read_run(file)
    if not as_json:
        print_summary(run, file)
        return
    tables = {
        "phases": run.phase_totals(),
        "faults": run.rows("faults"),
        "events": run.rows("events"),
    }
    context = {"configuration": run.configuration, "provenance": run.provenance}
    printing.print_json(run.result | tables | context)
