import json

import click
import msgspec

from solvemeter.benchmarks.run.launch_settings import Briefing
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter
from solvemeter.harness.launch.library import load_library
from solvemeter.harness.records.configuration import RunConfig


@click.command("rank")
@click.argument("report")
@click.argument("orders", type=json.loads)
def command(report: str, orders: object) -> int:
    """Internal: one process of a run, started by solvemeter itself."""
    reporter: Reporter = EventReporter()
    if report != EventReporter.name:
        from solvemeter.benchmarks.cli.summary import TerminalReporter

        reporter = TerminalReporter(as_json=report == "json")
    config, briefing = msgspec.convert(orders, tuple[RunConfig, Briefing])
    load_library()
    from solvemeter.benchmarks.run.rank import run_in_world

    return run_in_world(config, reporter, briefing)
