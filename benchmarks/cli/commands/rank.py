import json

import click
import msgspec

from solvemeter.benchmarks.run.reporting import EventReporter, Reporter
from solvemeter.harness.launch.library import started_mpi
from solvemeter.harness.storage.configuration import RunConfig


@click.command("rank")
@click.argument("report")
@click.argument("config", type=json.loads)
def command(report: str, config: object) -> int:
    """Internal: one process of a run, started by solvemeter itself."""
    reporter: Reporter = EventReporter()
    if report != EventReporter.name:
        from solvemeter.benchmarks.cli.summary import TerminalReporter

        reporter = TerminalReporter(as_json=report == "json")
    with started_mpi() as world:
        from solvemeter.benchmarks.run.rank import run_rank

        return run_rank(msgspec.convert(config, RunConfig), world, reporter)
