import shlex
from pathlib import Path

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.harness.assembly.saving import is_recoverable, recover
from solvemeter.harness.spool.folder import read_spools
from solvemeter.harness.storage.output import spools_of


@click.command("show")
@click.argument("file", type=options.PATH)
@options.json_option
def command(file: Path, as_json: bool) -> None:
    """Print a run's summary, phases, energy and MPI calls, or what a dataset holds.

    If the job that was to write FILE has been killed, its result is recovered first.
    """
    if spools_of(file) and is_recoverable(file):
        recover(file, has_ended=file.exists()).require_in_place()
        printing.note(f"{file} was recovered from the spool of its job")
    elif read_spools(file):
        remedy = f"once it has ended, solvemeter recover {shlex.quote(str(file))} gives the rest"
        printing.note(f"a job has recorded more than this file holds; {remedy}")
    print_file(file, as_json)
