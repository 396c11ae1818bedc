"""`solvemeter monitor`: sampling one node's sensors until stopped."""

import math
from pathlib import Path

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import print_result
from solvemeter.errors import InputError
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes import monitor
from solvemeter.harness.records.configuration import COUNTER_OPTIONS, MeasurementOptions
from solvemeter.harness.storage.output import require_not_input


@click.command("monitor")
@options.output_option(
    "The HDF5 file to write. {node} in the name is replaced by this node's name.  "
    "[default: monitor-DATE-TIME.h5]"
)
@click.option(
    "--detach",
    is_flag=True,
    help="Continue in the background, and return as soon as sampling has begun.",
)
@click.option(
    "--stop",
    is_flag=True,
    help="Stop the monitor that writes the file given by -o. If that monitor was killed, save its "
    "samples in the file.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this many seconds. By default there is no time limit.",
)
@options.flags_of(MeasurementOptions, without=[*COUNTER_OPTIONS, "idle_seconds"])
@options.force_option
@options.json_option
def command(
    output: Path | None,
    detach: bool,
    stop: bool,
    seconds: float | None,
    settings: MeasurementOptions,
    force: bool,
    as_json: bool,
) -> None:
    """Sample this node's sensors until stopped by --stop, SIGTERM or Ctrl-C.

    The file covers the whole node, whatever runs there. To give every job of a cluster its own
    energy, use solvemeter accounting.
    """
    if stop and output is None:
        raise InputError("--stop needs the -o that the monitor was given")
    path = Path(str(output or options.fresh_name("monitor")).replace("{node}", node_name()))
    if stop:
        saved = monitor.stop_monitor(path)
    else:
        require_not_input(path, options.inputs_of_measurement(path, settings))
        leave_terminal = monitor.detach() if detach else lambda: None

        def started() -> None:
            printing.note(f"sampling into {path}")
            leave_terminal()

        saved = monitor.run_monitor(path, settings, force, seconds or math.inf, started, detach)
    print_result(saved, as_json)
    saved.require_in_place()
