import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

import click

from solvemeter.analysis.run_file import read_run
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import print_result, print_summary
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes.monitor import run_monitor, stop_monitor
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.solvers.errors import InputError


@click.command("monitor")
@options.output_option("The HDF5 file; {node} stands for this node.  [default: named by the time]")
@click.option("--detach", is_flag=True, help="Go on in the background once sampling has begun.")
@click.option("--stop", is_flag=True, help="End the monitor of -o, or save a killed one's samples.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Stop after this long.")
@options.meter_options
@options.force_option
@options.json_option
def command(
    output: Path | None,
    detach: bool,
    stop: bool,
    seconds: float | None,
    measurement: MeasurementOptions,
    force: bool,
    as_json: bool,
) -> None:
    """Sample this node's sensors until stopped by --stop, SIGTERM or Ctrl-C."""
    if stop and output is None:
        raise InputError("--stop needs the -o that the monitor was given")
    path = Path(str(output or options.fresh_name("monitor")).replace("{node}", node_name()))
    if stop:
        stop_monitor(path)
    else:
        leave_terminal = _detach() if detach else lambda: None

        def started() -> None:
            printing.note(f"sampling into {path}")
            leave_terminal()

        run_monitor(path, measurement, force=force, seconds=seconds or math.inf, started=started)
    (print_result if as_json else print_summary)(read_run(path), path)


def _detach() -> Callable[[], None]:
    """Returns in a child. The parent waits for the call of what is returned, or for an error."""
    reading_end, writing_end = os.pipe()
    if child := os.fork():
        os.close(writing_end)
        sys.exit(
            0 if os.read(reading_end, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        )
    os.setsid()

    def leave_terminal() -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        os.write(writing_end, b"1")

    return leave_terminal
