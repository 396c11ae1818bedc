import json

import click
import msgspec

from solvemeter.harness.nodes.agents import run_agent
from solvemeter.harness.storage.configuration import MeasurementOptions


@click.command("agent")
@click.argument("options")
def command(options: str) -> None:
    """Internal: one node's sampler, started by solvemeter measure."""
    run_agent(msgspec.convert(json.loads(options), MeasurementOptions))
