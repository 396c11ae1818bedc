"""Compare the times that `advise` predicts with those of solves that lose ranks at random times.

The table has each protection's expected time and the mean of the real solves. The runs that
`advise` learns from are shuffled among those that test it, so both see the same state of the
machine. The script needs the compute ranks of --ranks, plus one spare for each row of their grid.
Run it from the checkout's root:

    mpiexec -n 2 python -m mpi4py -m benchmarks.figures.advice
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import click
import numpy as np
from mpi4py import MPI
from scipy.stats import qmc
from threadpoolctl import threadpool_limits

from solvemeter.analysis.models.advice.evidence import read_evidence
from solvemeter.analysis.models.advice.question import Question
from solvemeter.analysis.models.advice.recommendation import advise
from solvemeter.analysis.uncertainty import mean_with_interval
from solvemeter.benchmarks.campaign.job import scheduled_fault
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.planner import SolverPlanner
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.rank import run_rank
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import UnrecoverableError
from solvemeter.harness.records.configuration import SPREAD, RunConfig
from solvemeter.harness.records.result import SOLVING_PHASES
from solvemeter.solvers.distribution.plan import Checkpointing
from solvemeter.solvers.distribution.shapes import squarest_grid
from solvemeter.solvers.observer import Observer, SimulatedLoss
from solvemeter.solvers.solving import solve
from solvemeter.solvers.systems.generated import GeneratedSystem

from .measuring import sleeping_barrier

_MAX_FAILURES = 200
_SOLVERS = {"none": "lu", "checkpoints": "lu", "checksums": "ime"}
#: The solver, tolerance and faults of each job in a campaign like the tutorial's.
_Job = tuple[str, int, int]
_JOBS: list[_Job] = [("lu", 0, 0), *product(("lu", "ime"), [1], (0, 1))]


class RandomFailures(Observer):
    """An observer that times a solve, and injects failures at the given intervals.

    The clock runs only in the solving phases, and a failure is injected at the solver's next call
    of the observer. A failure loses rank 0, or every rank if it falls in the encoding or in a
    recovery. The time is in `seconds`. If the recovery `redoes_work`, or every rank is lost, the
    clock is set back to the moment at which the failure was due.
    """

    def __init__(self, comm: MPI.Intracomm, gaps_seconds: np.ndarray, redoes_work: bool) -> None:
        self.seconds, self._failures = 0.0, list(np.cumsum(gaps_seconds))
        self._comm, self._redoes_work = comm, redoes_work
        self._phase, self._since, self._phase_began = "", 0.0, 0.0
        self._is_protected = False
        self._last_failure = self._exposed_until = 0.0

    def enter_phase(self, name: str) -> None:
        self._read_clock()
        if self._phase == "recover" and name == "solve":
            self._exposed_until = self._last_failure + self.seconds - self._phase_began
        self._phase, self._phase_began = name, self.seconds
        self._is_protected &= name != "generate"

    def reach_step(self, step: int, steps: int) -> None:
        self._inject_if_due(0)
        self._is_protected = True

    def reach_middle_of_checkpoint(self) -> None:
        """Inject any failure that is due before the end of this checkpoint.

        The observer is not called in the second half, which is assumed to last as long as the
        first.
        """
        self._read_clock()
        self._inject_if_due(self.seconds - self._phase_began)

    def _read_clock(self) -> None:
        now = time.perf_counter()
        self.seconds += (now - self._since) * (self._phase in SOLVING_PHASES)
        self._since = now

    def _inject_if_due(self, ahead_seconds: float) -> None:
        self._read_clock()
        if self._comm.bcast(self._failures[0] < self.seconds + ahead_seconds):
            self._last_failure = moment = self._failures.pop(0)
            self._is_protected &= self._comm.bcast(moment >= self._exposed_until)
            self._exposed_until = 0.0
            if self._redoes_work or not self._is_protected:
                # A real failure would have stopped the work at that moment, so do not count more.
                self.seconds = moment
            raise SimulatedLoss([0] if self._is_protected else range(self._comm.size))


@contextmanager
def _first_ranks(config: RunConfig) -> Iterator[Any]:
    """Yield a communicator of the lowest ranks that a run needs, or None on the other ranks.

    Collective over all ranks, which wait for each other after the block.
    """
    world = MPI.COMM_WORLD
    takes_part = world.rank < Problem.of(config).plan.ranks
    comm = world.Split(takes_part)
    yield comm if takes_part else None
    comm.Free()
    sleeping_barrier(world)


def _measure_costs(shape: dict[str, Any], job: _Job, repetition: int, folder: Path) -> None:
    """Record one run in `folder`, for `advise` to learn its costs from.

    Collective. `shape` has the size and the grid, and `repetition` sets the moment of any fault.
    """
    solver, tolerance, faults = job
    fields: dict[str, Any] = {**shape, "solver": solver, "tolerance": tolerance}
    plan = Problem.of(RunConfig(**fields)).plan
    schedule = (scheduled_fault(1, SPREAD, repetition, plan),) * faults
    output = str(folder / f"{solver}-{tolerance}-{faults}-{repetition}.h5")
    with _first_ranks(config := RunConfig(**fields, faults=schedule, output=output)) as comm:
        if comm:
            run_rank(config, comm, Reporter())


def _time_with_failures(shape: dict[str, Any], mtbf: float, name: str, gaps: np.ndarray) -> float:
    """Return the seconds that a solve with the protection `name` takes under random failures.

    Collective. The result is valid only on the lowest ranks, which run the solve. `shape` has the
    size and the grid, and `gaps` the times between failures as multiples of `mtbf`, which is in
    seconds. A solve that cannot recover starts again, and all of its attempts are counted.
    """
    options: dict[str, Any] = {"solver": _SOLVERS[name], "tolerance": int(name != "none")}
    with _first_ranks(RunConfig(**shape, **options)) as comm, threadpool_limits(1):
        failures = RandomFailures(comm, gaps * mtbf, redoes_work=name != "checksums")
        options["checkpointing"] = Checkpointing(None, mtbf if name == "checkpoints" else None)
        while comm:
            with suppress(UnrecoverableError):
                system = GeneratedSystem(shape["size"])
                solve(system, comm, grid=shape["grid"], observer=failures, **options)
                break
    return failures.seconds


@click.command(help=__doc__)
@click.option("--size", default=3000, show_default=True)
@click.option("--ranks", default=1, show_default=True, help="The number of compute ranks.")
@click.option("--mtbf", "mtbfs", type=float, multiple=True, default=(0.5, 2), show_default=True)
@click.option(
    "--rounds", default=128, show_default=True, help="The number of rounds, a power of two."
)
def main(size: int, ranks: int, mtbfs: tuple[float, ...], rounds: int) -> None:
    shape, world = {"size": size, "grid": squarest_grid(ranks)}, MPI.COMM_WORLD
    # Sobol points cover the exponential distribution more evenly than independent samples would.
    gaps = -np.log1p(-qmc.Sobol(_MAX_FAILURES, seed=0).random(rounds))
    observed = {case: list[float]() for case in product(mtbfs, _SOLVERS)}
    with tempfile.TemporaryDirectory(dir=".") as own:
        folder = Path(world.bcast(own)).absolute()
        for number in range(rounds):
            # Shuffle the cases, since memory that was just freed is quicker to allocate again.
            cases: list[Any] = [*_JOBS, *observed]
            Random(number).shuffle(cases)
            for case in cases:
                if case in observed:
                    mtbf, name = case
                    observed[case].append(_time_with_failures(shape, mtbf, name, gaps[number]))
                else:
                    _measure_costs(shape, case, 1 + number, folder)
        if world.rank:
            return
        evidence = read_evidence(sorted(folder.glob("*.h5")), (), SolverPlanner())
    # A restart costs 0 s here: the solves restart within their processes, and loading is not timed.
    questions = (Question(size, ranks, mtbf, 0, failure="process") for mtbf in mtbfs)
    advice = {question.mtbf_seconds: advise(evidence, question) for question in questions}
    rows = []
    for (mtbf, name), seconds in observed.items():
        expected, mean = advice[mtbf].options[name].seconds, mean_with_interval(seconds)
        error = expected and f"{expected.value / mean.value - 1:+.1%}"
        rows.append([name, mtbf, str(expected), str(mean), error])
    printing.print_table(["", "MTBF (s)", "Expected (s)", "Mean of solves (s)", "Error"], rows)


if __name__ == "__main__":
    main()
