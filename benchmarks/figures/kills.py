"""Runs in which ranks really die: by the schedule, and by SIGKILL from outside at any moment."""

import random
import threading
import time
from collections import Counter
from contextlib import suppress

import click
import psutil

from solvemeter.benchmarks.figures.runs import run_once
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.harness.storage.run_file import RunFile

_SIZE = 2500


class RankKiller(Reporter):
    """Kills one of this process's ranks, a while after the run has begun."""

    def __init__(self, draw: random.Random, delay_seconds: float) -> None:
        self._draw, self._timer = draw, threading.Timer(delay_seconds, self._kill)
        self.killed_at: float | None = None

    def progress(self, phase: str, fraction: float) -> None:
        if self._timer.ident is None:
            self._timer.start()

    def finish(self, output: object) -> None:
        self._timer.cancel()

    def _kill(self) -> None:
        with suppress(psutil.Error, IndexError):
            (mpiexec,) = psutil.Process().children()
            self._draw.choice(mpiexec.children()).kill()
            self.killed_at = time.monotonic()


def kill_by_schedule(draw: random.Random) -> RunFile:
    tolerance = draw.choice([1, 2])
    grid = draw.choice([(1, 2), (2, 1), (1, 3), (2, 2)])
    victims = [draw.sample(range(grid[0] * grid[1] + tolerance), tolerance) for _ in range(2)]
    faults = [f"{','.join(map(str, ranks))}@{draw.random():.3f}" for ranks in victims]
    solver, size = draw.choice(["lu", "ime"]), draw.randint(200, 900)
    options = {"grid": grid, "tolerance": tolerance, "faults": tuple(faults[: draw.randint(1, 2)])}
    return run_once(None, solver=solver, size=size, fault_mode="kill", **options)


def kill_from_outside(draw: random.Random, within_seconds: float) -> tuple[RunFile, RankKiller]:
    killer = RankKiller(draw, draw.uniform(0, within_seconds))
    solver, grid = draw.choice(["lu", "ime"]), draw.choice([(1, 2), (2, 1), (2, 2)])
    options = {"solver": solver, "grid": grid, "tolerance": 1, "fault_mode": "kill"}
    return run_once(killer, size=_SIZE, **options), killer


@click.command()
@click.option("--runs", default=50, show_default=True, help="Of each kind.")
@click.option("--seed", default=0, show_default=True)
def main(runs: int, seed: int) -> None:
    draw = random.Random(seed)
    results = [kill_by_schedule(draw).result for _ in range(runs)]
    print("by schedule:", dict(Counter(result.status for result in results)))

    whole_seconds = run_once(size=_SIZE, grid=(2, 2), tolerance=1, fault_mode="kill").result.seconds
    statuses, longest_seconds = Counter[str](), 0.0
    while statuses.total() < runs:
        run, killer = kill_from_outside(draw, whole_seconds or 0)
        if killer.killed_at is not None:
            longest_seconds = max(longest_seconds, time.monotonic() - killer.killed_at)
            needed = "recovered" if run.solve.faults_recovered else "no recovery needed"
            statuses[run.result.error or f"passed, {needed}"] += 1
    print("from outside:", dict(statuses))
    print(f"longest time from a kill to the end: {longest_seconds:.1f} s")


if __name__ == "__main__":
    main()
