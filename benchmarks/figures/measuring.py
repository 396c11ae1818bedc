"""Runs and commands for a figure. Their files are not kept."""

import os
import subprocess
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from statistics import median
from typing import Any

from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.run_file import RunFile, read_run
from solvemeter.solvers.distribution.mpi import Comm


def run_once(reporter: Reporter | None = None, **fields: Any) -> RunFile:
    """Its file lies in the working folder, which every host of a cluster sees."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        output = Path(folder, "run.h5").absolute()
        launch(RunConfig(output=str(output), **fields), reporter or Reporter())
        return read_run(output, ("ranks", "rank_phases", "phases", "faults"))


def cost_of(*words: object) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([*SOLVEMETER, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def await_idly(world: Comm) -> None:
    """A barrier at which ranks that sit out do not take the cores from those at work."""
    barrier = world.Ibarrier()
    while not barrier.Test():
        time.sleep(0.005)


def with_range(values: Collection[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
