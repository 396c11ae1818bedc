"""`solvemeter rank`: the internal command that each MPI process of a solve runs."""

import json

import click
import msgspec

from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter
from solvemeter.harness.launch.library import load_library
from solvemeter.harness.records.configuration import RunConfig


@click.command("rank")
@click.argument("report")
@click.argument("orders", type=json.loads)
def command(report: str, orders: object) -> int:
    """Run one MPI process of a solve. `solvemeter run` starts this internal command.

    REPORT names the way to report progress and results. ORDERS is a JSON list of the run's
    configuration and its launch settings.
    """
    reporter: Reporter = EventReporter()
    if report != EventReporter.name:
        from solvemeter.benchmarks.cli.summary import TerminalReporter

        reporter = TerminalReporter(as_json=report == "json")
    config, launch_settings = msgspec.convert(orders, tuple[RunConfig, LaunchSettings])
    load_library()
    from solvemeter.benchmarks.run.rank import run_in_world

    return run_in_world(config, reporter, launch_settings)
