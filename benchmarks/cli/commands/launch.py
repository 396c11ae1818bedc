import click

from solvemeter.benchmarks.cli import options
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import LaunchOptions, MeasurementOptions


@click.command("launch")
@click.option("--ranks", type=click.IntRange(1), required=True)
@click.option("--threads", type=click.IntRange(1), default=1)
@options.flags_of(LaunchOptions, without=MeasurementOptions.__struct_fields__)
@click.argument("words", nargs=-1, required=True)
def command(ranks: int, threads: int, settings: LaunchOptions, words: tuple[str, ...]) -> int:
    """Internal: start a campaign's program on ranks that are placed like those of a run."""
    start = Launcher.asked_by(settings).plan(Placement.asked_by(settings, ranks, threads))
    with processes.running([*start.command, *words], start.environment) as launcher:
        return launcher.wait()
