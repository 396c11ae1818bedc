"""What writing a run's file costs rank 0, as the other ranks' bursts grow."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from mpi4py import MPI

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.benchmarks.figures.spread import with_range
from solvemeter.harness import machine
from solvemeter.harness.recording.gathering import save_run
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.storage.configuration import ProgramConfig
from solvemeter.harness.storage.output import Output
from solvemeter.harness.storage.result import ParallelResult

_OWN_BURSTS = 10_000
_OTHERS_BURSTS = (10_000, 100_000, 1_000_000)
_POLL_SECONDS = 0.01


class PatientComm(MPI.Intracomm):
    """MPI spins until ranks that share its core are ready. This sleeps, and counts that apart."""

    waiting_cpu_seconds = 0.0

    def recv(self, *args: Any, **options: Any) -> Any:
        self._wait_until(lambda: self.Iprobe(options["source"]))
        return super().recv(*args, **options)

    def allreduce(self, *args: Any, **options: Any) -> Any:
        self._wait_until(self.Ibarrier().Test)
        return super().allreduce(*args, **options)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        began = time.thread_time()
        while not is_ready():
            time.sleep(_POLL_SECONDS)
        self.waiting_cpu_seconds += time.thread_time() - began


def record(bursts: int) -> Recorder:
    config = ProgramConfig(command=(), parameters={}, counter_source="clocks")
    recorder = Recorder(config, machine.blas())
    recorder.attach(MPI.COMM_WORLD)
    recorder.enter_phase("calls")
    for _ in range(bursts - 1):
        MPI.COMM_SELF.Barrier()
    recorder.stop(MPI.COMM_WORLD)
    return recorder


def cost_of_saving(others_bursts: int, path: Path) -> tuple[float, float, float]:
    """This rank's CPU seconds, wall seconds and peak megabytes."""
    comm = PatientComm(MPI.COMM_WORLD)
    recorder = record(others_bursts if comm.rank else _OWN_BURSTS)
    Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak of memory so far.
    began_cpu, began = time.thread_time(), time.perf_counter()
    output = Output.of(path, force=True)
    save_run(recorder, comm, output, lambda _: ParallelResult(status="completed"), comm.rank)
    cpu_seconds = time.thread_time() - began_cpu - comm.waiting_cpu_seconds
    cost = cpu_seconds, time.perf_counter() - began, machine.peak_memory_bytes() / 1e6
    recorder.close()
    if comm.rank == 0:
        output.draft.unlink()
    return cost


@click.command()
@click.option("--rounds", default=5, show_default=True)
def main(rounds: int) -> None:
    """Run under mpiexec. Ratios are over the same round's cost with the fewest bursts."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path = Path(folder, "run.h5")
        cost_of_saving(_OWN_BURSTS, path)  # The first also loads libraries.
        costs = [[cost_of_saving(each, path) for each in _OTHERS_BURSTS] for _ in range(rounds)]
    rows = []
    for number, bursts in enumerate(_OTHERS_BURSTS):
        cpu, wall, peak = ([of[number][figure] for of in costs] for figure in range(3))
        ratios = ([of[number][figure] / of[0][figure] for of in costs] for figure in (0, 2))
        rows.append([MPI.COMM_WORLD.size, bursts, *map(with_range, [cpu, peak, *ratios, wall])])
    if MPI.COMM_WORLD.rank == 0:
        headings = ["CPU s", "Peak MB", "CPU ratio", "Memory ratio", "Wall s"]
        print_table(["Ranks", "Bursts of each other", *headings], rows)


if __name__ == "__main__":
    main()
