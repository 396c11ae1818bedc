import click
import msgspec

from solvemeter.benchmarks.exit_codes import BAD_INPUT
from solvemeter.errors import InputError
from solvemeter.harness.nodes.agents import REFUSAL, run_agent
from solvemeter.harness.storage.configuration import MeasurementOptions, PowerLimits


@click.command("agent")
@click.argument("options")
def command(options: str) -> int:
    """Internal: one node's sampler, started by solvemeter measure."""
    try:
        run_agent(*msgspec.json.decode(options, type=tuple[MeasurementOptions, PowerLimits]))
    except InputError as error:
        print(f"{REFUSAL}{error}", flush=True)
    return BAD_INPUT
