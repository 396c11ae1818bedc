import json

import click

from solvemeter.harness.nodes.agents import run_agent
from solvemeter.harness.storage.configuration import MeasurementOptions


@click.command("agent")
@click.argument("options")
def command(options: str) -> None:
    """Internal: one node's sampler, started by solvemeter measure."""
    run_agent(MeasurementOptions.from_fields(json.loads(options)))
