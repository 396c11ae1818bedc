"""`solvemeter kernel`: running a kernel whose bursts train the IPC model."""

from pathlib import Path

import click

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.benchmarks.run.training_kernels import KERNELS, run_kernel
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.storage.output import require_not_input, spools_of


@click.command("kernel")
@click.argument("name", type=options.choice(*KERNELS))
@click.option(
    "--size",
    type=click.IntRange(1, 10**8),
    default=10**6,
    show_default=True,
    metavar="COUNT",
    help="The approximate number of values in each rank's arrays.",
)
@options.flags_of(MeasurementOptions, without=["idle_seconds"])
@options.output_option("The HDF5 file to write.", required=True)
@options.force_option
def command(name: str, size: int, settings: MeasurementOptions, output: Path, force: bool) -> None:
    """Run a kernel whose bursts train the model of instructions per cycle (IPC).

    The argument names the kernel: stream (a vector triad), gemm (matrix products), stencil (a 2D
    relaxation), random (pointer chasing) or branch (data-dependent branches).

    Run this command alone for one rank, or under an MPI launcher for several. Give its output to
    `solvemeter train ipc`.
    """
    require_not_input(output, options.inputs_of_measurement(output, settings))
    # In a campaign's job, the `measure` around this command writes the file.
    if run_kernel(name, size, output, force, settings) and not spools_of(output):
        print_file(output, as_json=False)
