from dataclasses import asdict
from pathlib import Path

import click
from threadpoolctl import threadpool_limits

from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.benchmarks.run.training_kernels import KERNEL_NAMES, KERNELS
from solvemeter.harness.launch import library as mpi
from solvemeter.harness.storage.configuration import MeasurementOptions


@click.command("kernel")
@click.argument("name", type=options.choice(*KERNEL_NAMES))
@click.option("--size", type=click.IntRange(1, 10**8), default=10**6, help="Numbers on each rank.")
@options.counter_options
@options.meter_options
@options.output_option("The HDF5 file to write.", required=True)
@options.force_option
def command(
    name: str, size: int, measurement: MeasurementOptions, output: Path, force: bool
) -> None:
    """Run one of the kernels that train the IPC model, alone or under a launcher."""
    mpi.load_library()
    from solvemeter.benchmarks.run.rank import started_mpi
    from solvemeter.harness.recording.session import Session

    with started_mpi() as world, threadpool_limits(1, "blas"):
        work = KERNELS[name](size)
        next(work)
        session = Session(
            output,
            world,
            force=force,
            parameters={"application": name, "size": size},
            **asdict(measurement),
        )
        with session, session.phase(name):
            for _ in work:
                session.comm.Barrier()
        if world.rank == 0:
            print_file(output, as_json=False)
