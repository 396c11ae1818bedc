"""What measurement itself costs: for a burst, for a million of them, and for a whole solve."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import cast

import click
import psutil
from mpi4py import MPI

from solvemeter.harness import machine
from solvemeter.harness.recording.session import Session
from solvemeter.harness.storage.result import ParallelResult
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.generated import GeneratedSystem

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

        ratios, sampler_shares = [], []
        for _ in range(rounds):
            bare_seconds = solve_seconds(size, world, Observer())
            with Session(output, world, events=_EVENTS, force=True) as session:
                began, others_cpu = time.perf_counter(), time.process_time() - time.thread_time()
                ratios.append(solve_seconds(size, session.comm, session) / bare_seconds)
                others_cpu = time.process_time() - time.thread_time() - others_cpu
                sampler_shares.append(others_cpu / (time.perf_counter() - began))
        if world.rank == 0:
            result = cast(ParallelResult, read_run(output).result)
            burst_share = (result.bursts or 0) / world.size * burst_seconds / bare_seconds
            print(f"one burst, {len(_EVENTS)} events from {source}: {burst_seconds * 1e6:.1f} µs")
            print(f"a million bursts, recorded and saved: {million_bytes / 1e6:.0f} MB")
            print(f"bursts' share of the solve: {burst_share:.3%}")
            print(f"sampler's CPU share ({result.energy_source}): {median(sampler_shares):.3%}")
            print(f"solve time, recorded / bare: {median(ratios):.3f}", end=" ")
            print(f"({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
