"""Measure the time and memory that `recover` takes to turn a spool into a result file.

The time is also compared with that of copying the spool. The script starts mpiexec itself. Run it
from the checkout's root:

    python -m benchmarks.figures.assembling
"""

import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.output import spools_of
from solvemeter.harness.storage.run_file import count_bursts

from .measuring import measure_command, median_with_range

_PROGRAM = "from mpi4py import MPI\nfor _ in range({}): MPI.COMM_SELF.Barrier()"


def leave_spool(path: Path, ranks: int, bursts: int) -> Path:
    """Trace a job, kill the trace before it writes its file, and return the leftover spool.

    The job makes about `bursts` bursts in all, and `path` is the file that the trace would write.
    """
    launch = Launcher.find().plan(Placement(ranks))
    job = shlex.join([*launch.command, sys.executable, "-c", _PROGRAM.format(bursts // ranks)])
    trace = [*processes.SOLVEMETER, "trace", "--counter-source", "clocks", "-o", str(path)]
    processes.output_of([*trace, "--", "sh", "-c", f"{job}; kill -9 $PPID"], launch.environment)
    return spools_of(path)[0]


def copying_seconds(spool: Path) -> float:
    """Return the time to copy a spool and flush the copy, as the assembler flushes its file."""
    began = time.perf_counter()
    copy = Path(shutil.copytree(spool, spool.with_name("copy")))
    for path in copy.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    shutil.rmtree(copy)
    return seconds


@click.command(help=__doc__)
@click.option("--ranks", default=2, show_default=True)
@click.option("--bursts", default=(2_000_000, 20_000_000), multiple=True, show_default=True)
@click.option("--rounds", default=5, show_default=True)
def main(ranks: int, bursts: tuple[int, ...], rounds: int) -> None:
    rows = []
    for count in bursts:
        costs = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=".") as folder:
                path = Path(folder, "run.h5")
                copy_seconds = copying_seconds(leave_spool(path, ranks, count))
                seconds, gigabytes = measure_command("recover", "--has-ended", "--json", path)
                costs.append((seconds, seconds / copy_seconds, 1000 * gigabytes))
                written = count_bursts(path)
        rows.append([ranks, written, *map(median_with_range, zip(*costs, strict=True))])
    print_table(["Ranks", "Bursts", "Seconds", "Time / copy time", "Peak MB"], rows)


if __name__ == "__main__":
    main()
