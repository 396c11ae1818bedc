"""The time and memory of a whole solvemeter command."""

import os
import subprocess
import time

from solvemeter.harness.launch.processes import SOLVEMETER


def cost_of(*words: object) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([*SOLVEMETER, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9
