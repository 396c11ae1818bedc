"""Helpers that run and time solves and commands, for the measuring scripts and the soak tests."""

import os
import subprocess
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.run_file import RunFile, read_run
from solvemeter.solvers.distribution.mpi import Comm


@contextmanager
def recorded_run(reporter: Reporter | None = None, **fields: Any) -> Iterator[Path]:
    """Launch one run with the given fields of `RunConfig`, and yield the path of its file.

    The temporary file lies below the working directory, so that every host of a cluster sees it.
    """
    with tempfile.TemporaryDirectory(dir=".") as folder:
        output = Path(folder, "run.h5").absolute()
        launch(RunConfig(output=str(output), **fields), reporter or Reporter())
        yield output


def run_once(reporter: Reporter | None = None, **fields: Any) -> RunFile:
    """Launch a `recorded_run`, and return its file's contents without the bursts and samples."""
    with recorded_run(reporter, **fields) as path:
        return read_run(path, ("ranks", "rank_phases", "phases", "faults"))


def measure_command(*words: object) -> tuple[float, float]:
    """Run `solvemeter` with these arguments, and return its seconds and peak memory in gigabytes.

    The memory is the peak resident size of the largest single process, not a sum over ranks. If the
    command fails, this process exits with the same code.
    """
    began = time.perf_counter()
    process = subprocess.Popen([*SOLVEMETER, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def sleeping_barrier(world: Comm) -> None:
    """Wait at a barrier by sleeping, so that idle ranks leave the cores to those that work."""
    barrier = world.Ibarrier()
    while not barrier.Test():
        time.sleep(0.005)


def median_with_range(values: Collection[float]) -> str:
    """Format values as "median (minimum to maximum)"."""
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
