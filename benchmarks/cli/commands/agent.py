"""`solvemeter agent`: the internal command that samples one node."""

import json

import click
import msgspec

from solvemeter.errors import BAD_INPUT, InputError
from solvemeter.harness.nodes.agents import ERROR_PREFIX, AgentSettings, run_agent


@click.command("agent")
@click.argument("orders")
def command(orders: str) -> int:
    """Sample this node for measure, trace or run, which start this internal command.

    ORDERS is a JSON object that says what to sample.
    """
    try:
        run_agent(msgspec.convert(json.loads(orders), AgentSettings))
    except InputError as error:
        print(f"{ERROR_PREFIX}{error}", flush=True)
    return BAD_INPUT
