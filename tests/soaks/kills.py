"""A soak test in which ranks really die: by scheduled faults, and by SIGKILL at random moments.

Each answer after a random kill is compared with LAPACK's, and the table counts the outcomes by the
moment of the kill. A tenth of the kills are followed by a second one, during the recovery. The
results are in docs/explanation/performance.md. The script needs Open MPI 5 and a working directory
that every host sees, and starts mpiexec itself. Run it from the checkout's root:

    python -m tests.soaks.kills --kills 250 --seed 0
"""

import random
import signal
import tempfile
from collections import Counter, defaultdict
from datetime import datetime
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

from solvemeter.benchmarks.cli.printing import print_table
from solvemeter.harness.assembly.phases import RESTART
from solvemeter.harness.records.result import STARTUP, FaultRow
from solvemeter.harness.storage.run_file import RunFile
from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.sparse.plan import PROTECTIONS
from solvemeter.solvers.systems.generated import GeneratedSystem

from benchmarks.figures.measuring import median_with_range, run_once
from tests.soaks.killer import Killer

# With the wider block, LU divides its triangular solves among two process rows.
_SIZE, _BLOCKS = 1200, (48, 144)
_SIDE = 48
_WITHIN_SOLVE = ("encode", "solve", "checkpoint", "substitution", "refine")
_MOMENTS = ("start", "generate", *_WITHIN_SOLVE, "verify", "write")
_PRECISIONS = ("double", "mixed")
_SECOND_KILL_FRACTION = 0.1
_HANG_SECONDS = 120
_SUCCESSES = {"passed", "recovered", "needed no recovery", "restarted"}


class _Hang(Exception):
    pass


def _as_cg(options: dict[str, Any], draw: random.Random) -> dict[str, Any]:
    """Return a run's options with CG and one of its protections in place of the dense solver."""
    dense = dict.fromkeys(("size", "block")) | {"precision": "double"}
    return (
        options
        | dense
        | {"solver": "cg", "poisson": _SIDE, "rtol": 1e-10, "protection": draw.choice(PROTECTIONS)}
    )


def kill_by_schedule(draw: random.Random, is_cg: bool) -> RunFile:
    """Run one random solve whose scheduled faults kill ranks, and return its file's contents."""
    tolerance = draw.choice([1, 2])
    grid = draw.choice([(1, 2), (2, 1), (1, 3), (2, 2)])
    victims = [draw.sample(range(grid[0] * grid[1] + tolerance), tolerance) for _ in range(2)]
    solver, size = draw.choice(["lu", "ime", "ime"]), draw.randint(200, 900)
    moments = [f"{draw.random():.3f}" for _ in victims]
    if solver == "ime" and not is_cg:  # Before, in or after the first catch-up.
        moments[0] = draw.choice([f"step:{grid[1] - 1}", "catch-up:1", f"step:{grid[1]}"])
    faults = [f"{','.join(map(str, r))}@{m}" for r, m in zip(victims, moments, strict=True)]
    options = {"grid": grid, "tolerance": tolerance, "faults": tuple(faults[: draw.randint(1, 2)])}
    options["precision"] = draw.choice(_PRECISIONS)
    options |= {"solver": solver, "size": size, "fault_mode": "kill"}
    return run_once(None, **(_as_cg(options, draw) if is_cg else options))


class OutsideKills:
    """A series of runs whose ranks are killed from outside, with a tally of their outcomes.

    Each moment of a run gets an equal number of kills. A kill's time is drawn from the length that
    its moment had in the earlier runs.
    """

    def __init__(self, draw: random.Random, is_cg: bool) -> None:
        self._draw, self._is_cg = draw, is_cg
        self._moments = [m for m in _MOMENTS if not (is_cg and m in ("substitution", "refine"))]
        self._lengths_seconds: dict[str, list[float]] = defaultdict(list)
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.ending_seconds: list[float] = []
        self.losses_in_catch_ups = 0

    def count(self, moment: str) -> int:
        """Return how many kills have fallen in this moment so far."""
        return self.outcomes[moment].total() if moment in self.outcomes else 0

    def kill(self, is_twice: bool) -> None:
        """Run one random solve, kill one of its ranks, and count the outcome.

        With `is_twice`, a kill within the solve is followed by another, aimed at the recovery. The
        run's tolerance always covers its losses.
        """
        draw = self._draw
        moment = min(self._moments, key=lambda each: self.count(each) + draw.random())
        is_twice &= moment in _WITHIN_SOLVE
        delays = [self._time_within(each) for each in [moment, "recover"][: 1 + is_twice]]
        grids = [(1, 2), (1, 3)] if is_twice else [(1, 2), (2, 1), (2, 2)]
        options: dict[str, Any] = {"solver": draw.choice(["lu", "ime"]), "grid": draw.choice(grids)}
        options |= {"size": _SIZE, "tolerance": 1 + is_twice, "fault_mode": "kill"}
        options["block"] = draw.choice(_BLOCKS)
        options["precision"] = "mixed" if moment == "refine" else draw.choice(_PRECISIONS)
        options = _as_cg(options, draw) if self._is_cg else options
        with tempfile.TemporaryDirectory(dir=".") as folder:
            options["solution"] = solution = str(Path(folder, "x.npy").absolute())
            if draw.random() < 0.25:
                options["checkpoint_dir"] = str(Path(folder, "checkpoints").absolute())
            killer = Killer(solution, moment, delays, draw)
            killer.start()
            signal.alarm(_HANG_SECONDS)
            try:
                run = run_once(killer, **options)
            except _Hang:
                print(f"{options}, aimed at {moment}: it hung", flush=True)
                self.outcomes[moment]["hung"] += 1
                return
            finally:
                signal.alarm(0)
                killer.is_over.set()
            killer.join()
            outcome = _outcome(run, Path(solution))
        if run.solve.error or (run.solve.restarts and moment != "start"):
            print(f"{options}, aimed at {moment}: {run.solve.error}; {run.solve.notes}", flush=True)
        self._learn_lengths(run, killer)
        self.losses_in_catch_ups += sum(bool(row.during_catch_up) for row in run.rows(FaultRow))
        for number, killed_at in enumerate(killer.killed_at):
            where = _moment_of(killed_at, run, killer)
            self.outcomes[f"{where}, second kill" if number else where][outcome] += 1
            self.ending_seconds.append(killer.began["end"] - killed_at)

    def _time_within(self, moment: str) -> float:
        return self._draw.uniform(0, median(self._lengths_seconds[moment] or [0.01]))

    def _learn_lengths(self, run: RunFile, killer: Killer) -> None:
        """Remember how long each moment lasted in a run that had no restart or error."""
        if run.solve.restarts or run.solve.error:
            return
        for (moment, began), (_, ended) in pairwise(killer.began.items()):
            if moment not in ("solve", "checkpoint", "recover"):
                self._lengths_seconds[moment].append(ended - began)
        phases = run.tables["phases"]
        lengths = phases["end_seconds"] - phases["start_seconds"]
        for moment in ("solve", "checkpoint", "recover"):
            if len(own := lengths[phases["phase"] == moment]):
                seconds = own.sum() if moment == "solve" else own[0]
                self._lengths_seconds[moment].append(float(seconds))


@cache
def _lapacks_solution() -> Doubles:
    system, everything = GeneratedSystem(_SIZE), np.arange(_SIZE)
    a = system.entries(everything, everything)
    return np.asarray(np.linalg.solve(a, a @ system.known_solution()[:, 0]), float)


def _outcome(run: RunFile, solution: Path) -> str:
    """Classify how a run ended, and check its answer against LAPACK's."""
    result = run.solve
    if result.status != "passed":
        return result.status
    expected = np.ones(_SIDE**3) if result.iterations else _lapacks_solution()
    if not abs(np.load(solution) - expected).max() < 1e-7 * abs(expected).max():
        return "wrong answer"
    if result.restarts:
        return "restarted"
    return "recovered" if result.faults_recovered else "needed no recovery"


def _moment_of(unix_seconds: float, run: RunFile, killer: Killer) -> str:
    """Return the moment of the run in which a kill really fell, by the run's recorded phases."""
    phases, origin = run.tables["phases"], run.provenance.clock_origin
    if not phases:
        return "start"
    seconds = unix_seconds - datetime.fromisoformat(origin or "").timestamp()
    begun = phases["phase"][phases["start_seconds"] <= seconds]
    if not len(begun) or begun[-1] in (STARTUP, RESTART):
        return "start"
    if seconds > phases["end_seconds"][-1]:
        return "write"
    has_eliminated = unix_seconds >= killer.began.get("substitution", np.inf)
    return "substitution" if begun[-1] == "solve" and has_eliminated else str(begun[-1])


def _report_hang(*_: object) -> None:
    raise _Hang


@click.command(help=__doc__)
@click.option("--scheduled", default=50, show_default=True, help="Runs with a schedule of kills.")
@click.option("--kills", default=1000, show_default=True, help="Runs with a kill from outside.")
@click.option("--seed", default=0, show_default=True)
@click.option("--cg", is_flag=True, help="Test CG, whose x is all ones, in place of LU and IMe.")
def main(scheduled: int, kills: int, seed: int, cg: bool) -> None:
    draw = random.Random(seed)
    signal.signal(signal.SIGALRM, _report_hang)
    results = [kill_by_schedule(draw, cg).result for _ in range(scheduled)]
    print("by schedule:", dict(Counter(result.status for result in results)))

    outside = OutsideKills(draw, cg)
    while (done := sum(outside.count(m) for m in outside.outcomes if "," not in m)) < kills:
        outside.kill(outside.count("recover, second kill") < _SECOND_KILL_FRACTION * done)
    outcomes = sorted(sum(outside.outcomes.values(), Counter()))
    rows = ([moment, *map(of.__getitem__, outcomes)] for moment, of in outside.outcomes.items())
    print_table(["Kill fell in", *outcomes], sorted(rows))
    print(f"losses that were found in one of IMe's catch-ups: {outside.losses_in_catch_ups}")
    if outside.ending_seconds:
        print(f"from a kill to the end: {median_with_range(outside.ending_seconds)} s")
    if failures := {*outcomes, *(result.status for result in results)} - _SUCCESSES:
        raise click.ClickException(f"Some runs ended as: {', '.join(sorted(failures))}.")


if __name__ == "__main__":
    main()
