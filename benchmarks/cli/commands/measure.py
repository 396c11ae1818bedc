import shlex
from pathlib import Path

import click

from solvemeter.analysis.run_file import read_run
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_result, print_summary
from solvemeter.harness.launch import library as mpi
from solvemeter.harness.launch.allocation import count_nodes
from solvemeter.harness.nodes.measure import measure_command
from solvemeter.harness.storage.atomic import require_writable
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.solvers.errors import InputError


@click.command("measure", context_settings={"allow_interspersed_args": False})
@options.output_option("The HDF5 file to write.  [default: named by the time]")
@options.idle_option
@options.meter_options
@click.option("--nodes", type=click.IntRange(1), help="[default: all of the allocation]")
@click.option(
    "--node-launcher",
    type=shlex.split,
    metavar="COMMAND",
    help="Starts one process on each node.  [default: srun or mpiexec]",
)
@options.force_option
@options.json_option
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    output: Path | None,
    measurement: MeasurementOptions,
    nodes: int | None,
    node_launcher: list[str] | None,
    force: bool,
    as_json: bool,
    words: tuple[str, ...],
) -> int:
    """Account for the energy of any command, and exit with its code.

    The summary goes to standard error. With --json, the command's output goes there instead.
    """
    if (mpi.launched_ranks() or 1) > 1:
        raise InputError("each rank would count its node again; put the launcher after the --")
    output = output or options.fresh_name("measure")
    require_writable(output, force)
    exit_code = measure_command(
        words,
        output,
        measurement,
        nodes=nodes or count_nodes(),
        node_launcher=node_launcher or (),
        keep_stdout_clear=as_json,
    )
    if as_json:
        print_result(read_run(output), output)
    else:
        print_summary(read_run(output), output, stderr=True)
    return exit_code
