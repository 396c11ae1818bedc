"""`solvemeter show`: printing the summary of a file."""

import shlex
from pathlib import Path

import click

from solvemeter.analysis.traces.span import Selection
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.harness.assembly.saving import is_recoverable, recover
from solvemeter.harness.spool.directory import read_spools
from solvemeter.harness.storage.output import spools_of


@click.command("show")
@click.argument("file", type=options.PATH)
@options.selection_options
@options.json_option
def command(file: Path, selection: Selection, as_json: bool) -> None:
    """Print a summary of a run or a dataset.

    FILE is an HDF5 file that solvemeter wrote. For a run, this prints the result, the energy, and
    the time by phase and by MPI function. If the run has bursts, it goes on to say where and why
    time was lost: the efficiencies, the largest losses, the call sites and the ranks. For a
    dataset, it prints the numbers of jobs and the names of the tables.

    If the job that was to write FILE has been killed, its result is recovered first.
    """
    command_line = f"solvemeter recover {shlex.quote(str(file))}"
    if spools_of(file) and is_recoverable(file):
        recover(file, has_ended=file.exists(), keep_remote_spool=True).require_in_place()
        stays = f", which stays until you run: {command_line}" if spools_of(file) else ""
        printing.note(f"{file} was recovered from the spool of its job{stays}")
    elif read_spools(file):
        remedy = f"if it was killed, {command_line} replaces this result with that job's"
        printing.note(f"a job that writes {file} has a spool; {remedy}")
    print_file(file, as_json, selection)
