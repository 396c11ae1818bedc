"""What measurement itself costs: for a burst, for a million of them, and for a whole solve."""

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

from .measuring import with_range

_BURSTS = 10**6
# They count without a PMU, and cost one system call to read, as a hardware group does.
_EVENTS = ("perf::TASK-CLOCK", "perf::PAGE-FAULTS", "perf::MINOR-FAULTS", "perf::MAJOR-FAULTS")


class Stopwatch(Observer):
    def __init__(self, inner: Observer) -> None:
        self._inner, self.entered = inner, dict[str, float]()

    def enter_phase(self, name: str) -> None:
        self._inner.enter_phase(name)
        self.entered.setdefault(name, time.perf_counter())


def solve_seconds(size: int, comm: MPI.Intracomm, observer: Observer) -> float:
    stopwatch = Stopwatch(observer)
    solve(GeneratedSystem(size), comm, observer=stopwatch, verified=False)
    return stopwatch.entered["verify"] - stopwatch.entered["solve"]


def call_seconds(comm: MPI.Comm) -> float:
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


@click.command()
@click.option("--size", default=7680, show_default=True)
@click.option("--rounds", default=7, show_default=True)
def main(size: int, rounds: int) -> None:
    """Run under mpiexec, with a core for each rank."""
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
            burst_share = (result.bursts or 0) / world.size * burst_seconds / bare_seconds
            print(f"one burst, {len(_EVENTS)} events from {source}: {burst_seconds * 1e6:.1f} µs")
            print(f"a million bursts, recorded and saved: {million_bytes / 1e6:.0f} MB")
            print(f"bursts' share of the solve: {burst_share:.3%}")
            print(f"sampler's CPU share ({result.energy_source}): {with_range(sampler_percents)} %")
            print(f"opening a session, in seconds: {with_range(opening_seconds)}")
            print(f"solve time, recorded / bare: {with_range(ratios)}")


if __name__ == "__main__":
    main()
