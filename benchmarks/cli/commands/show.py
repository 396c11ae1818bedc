from pathlib import Path

import click

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file


@click.command("show")
@click.argument("file", type=options.PATH)
@options.json_option
def command(file: Path, as_json: bool) -> None:
    """Print a run's summary, phases, energy and MPI calls, or what a dataset holds."""
    print_file(file, as_json)
