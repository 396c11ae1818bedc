"""`solvemeter launch`: the internal command that starts a campaign's program on MPI ranks."""

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.linkage import launcher_for
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import LaunchOptions, MeasurementOptions


@click.command("launch")
@click.option(
    "--ranks", type=click.IntRange(1), required=True, help="The number of ranks to start."
)
@click.option(
    "--threads",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="The number of threads on each rank.",
)
@options.flags_of(LaunchOptions, without=MeasurementOptions.__struct_fields__)
@click.argument("words", nargs=-1, required=True)
def command(ranks: int, threads: int, settings: LaunchOptions, words: tuple[str, ...]) -> int:
    """Start a program on MPI ranks that are placed as `run` would place them.

    WORDS are the program and its arguments. A program that is linked to another MPI is started with
    that MPI's launcher. The scripts of a campaign use this internal command.
    """
    launcher, notes = launcher_for(words, settings)
    for note in notes:
        printing.note(note)
    start = launcher.plan(Placement.from_options(settings, ranks, threads))
    with processes.running([*start.command, *words], start.environment) as process:
        return process.wait()
