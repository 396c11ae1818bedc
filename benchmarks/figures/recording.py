"""Measure the overhead of a `Session`: for one burst, for a million bursts, and for a whole solve.

The script needs a core for each rank. Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.recording
"""

import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import click
import psutil
from mpi4py import MPI

from solvemeter.harness import machine
from solvemeter.harness.nodes import session_agent
from solvemeter.harness.recording.session import Session
from solvemeter.harness.records.result import ParallelResult
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.generated import GeneratedSystem

from .measuring import median_with_range

_BURSTS = 10**6
# These software events need no PMU, and take one system call to read, as hardware counters do.
_EVENTS = ("perf::TASK-CLOCK", "perf::PAGE-FAULTS", "perf::MINOR-FAULTS", "perf::MAJOR-FAULTS")


class Stopwatch(Observer):
    """An observer that notes when each phase first begins, and passes the phase on to another."""

    def __init__(self, inner: Observer) -> None:
        self._inner, self.entered = inner, dict[str, float]()

    def enter_phase(self, name: str) -> None:
        self._inner.enter_phase(name)
        self.entered.setdefault(name, time.perf_counter())


def solve_seconds(size: int, comm: MPI.Intracomm, observer: Observer) -> float:
    """Solve a generated system under an observer, and return the seconds of the solve alone."""
    stopwatch = Stopwatch(observer)
    solve(GeneratedSystem(size), comm, observer=stopwatch, verified=False)
    return stopwatch.entered["verify"] - stopwatch.entered["solve"]


def call_seconds(comm: MPI.Comm) -> float:
    """Return the mean time of one barrier on `comm`."""
    began = time.perf_counter()
    for _ in range(_BURSTS):
        comm.Barrier()
    return (time.perf_counter() - began) / _BURSTS


def sampling_clock() -> Callable[[], float]:
    """Return a clock of the CPU time of this process's other threads and its session's agent."""
    # This is the id of the clock that clock_getcpuclockid gives for a process.
    clocks = [
        ~process.pid << 3 | 2
        for process in psutil.process_iter(["cmdline"])
        if session_agent.__name__ in (words := process.info["cmdline"] or [])
        and json.loads(words[-1])["ranks"][0] == os.getpid()
    ]
    return lambda: time.process_time() - time.thread_time() + sum(map(time.clock_gettime, clocks))


@click.command(help=__doc__)
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=7, show_default=True)
def main(size: int, rounds: int) -> None:
    world = MPI.COMM_WORLD
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run.h5")
        bare_call_seconds = call_seconds(MPI.COMM_SELF)
        before_bytes = psutil.Process().memory_info().rss
        with Session(output, MPI.COMM_SELF, events=_EVENTS) as session:
            burst_seconds = call_seconds(session.comm) - bare_call_seconds
        million_bytes = machine.peak_memory_bytes() - before_bytes
        source = cast(ParallelResult, read_run(output).result).counter_source

        ratios, sampler_percents, opening_seconds = [], [], []
        for _ in range(rounds):
            bare_seconds = solve_seconds(size, world, Observer())
            began = time.perf_counter()
            with Session(output, world, events=_EVENTS, force=True) as session:
                opening_seconds.append(time.perf_counter() - began)
                clock = sampling_clock()
                began, earlier_cpu = time.perf_counter(), clock()
                ratios.append(solve_seconds(size, session.comm, session) / bare_seconds)
                sampler_percents.append(
                    100 * (clock() - earlier_cpu) / (time.perf_counter() - began)
                )
        if world.rank == 0:
            result = cast(ParallelResult, read_run(output).result)
            burst_fraction = (result.bursts or 0) / world.size * burst_seconds / bare_seconds
            print(f"one burst, {len(_EVENTS)} events from {source}: {burst_seconds * 1e6:.1f} µs")
            print(f"a million bursts, recorded and saved: {million_bytes / 1e6:.0f} MB")
            print(f"bursts' share of the solve: {burst_fraction:.3%}")
            sampler = f"{median_with_range(sampler_percents)} %"
            print(f"sampler's CPU share ({result.energy_source}): {sampler}")
            print(f"opening a session, in seconds: {median_with_range(opening_seconds)}")
            print(f"solve time, recorded / bare: {median_with_range(ratios)}")


if __name__ == "__main__":
    main()
