"""Runs and commands for a figure. Their files are not kept."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.run_file import RunFile, read_run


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
