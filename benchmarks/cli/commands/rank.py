import click

from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter
from solvemeter.harness.launch import library as mpi


@click.command("rank")
@click.argument("report")
@click.argument("config")
def command(report: str, config: str) -> int:
    """Internal: one process of a run, started by solvemeter itself."""
    mpi.load_library()
    from solvemeter.benchmarks.run.rank import run_rank, started_mpi

    reporter: Reporter = EventReporter()
    if report != EventReporter.name:
        from solvemeter.benchmarks.cli.summary import TerminalReporter

        reporter = TerminalReporter(as_json=report == "json")
    with started_mpi() as comm:
        return run_rank(RunConfig.from_json(config), comm, reporter)
