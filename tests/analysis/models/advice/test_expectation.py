"""The formulas against solves that are played out, one random failure after another."""

import math
from random import Random
from statistics import fmean, stdev

import numpy as np
import pytest

from solvemeter.analysis.models.advice.expectation import Costs, expected_time
from solvemeter.benchmarks.planner import SolverPlanner
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.plan import Checkpointing
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.resilience import schedule

STEPS = 20
WORK, RESTART, ENCODING, FIRST_CHECKPOINT, CHECKPOINT, RECOVERY = 100, 15, 3, 4, 2, 8


class AllIsLost(Exception):
    pass


class Solve:
    """A solve whose clock is struck by a Poisson process. It knows none of the formulas."""

    def __init__(self, protection, plan, mtbf, failures_survived, random):
        self.protection, self.plan, self.mtbf = protection, plan, mtbf
        self.failures_survived, self.random = failures_survived, random
        self.now, self.next_failure, self.has_lost_all = 0.0, random.expovariate(1 / mtbf), False

    def spend(self, seconds):
        """Return whether that time passed with no failure. If not, the clock stops at it."""
        if self.now + seconds < self.next_failure:
            self.now += seconds
            return True
        self.now = self.next_failure
        self.next_failure += self.random.expovariate(1 / self.mtbf)
        return False

    def play(self):
        while True:
            try:
                self.attempt()
                return self
            except AllIsLost:
                self.has_lost_all = True
                while not self.spend(RESTART):
                    pass

    def attempt(self):
        if self.protection == "disk":
            self.steps_with_checkpoints()
        elif not self.spend(WORK if self.protection == "none" else ENCODING):
            raise AllIsLost
        elif self.protection == "checkpoints":
            self.steps_with_checkpoints()
        elif self.protection == "checksums":
            end = self.now + WORK
            while not self.spend(end - self.now):
                work_left = end - self.now
                self.recover()
                end = self.now + work_left

    def recover(self):
        failures = 1
        while not self.spend(RECOVERY):
            failures += 1
            if self.protection != "disk" and failures > self.failures_survived:
                raise AllIsLost

    def steps_with_checkpoints(self):
        saved, due = 0, schedule.first_checkpoint_step(self.plan, 0)
        while saved < STEPS:
            rows, rows_then = 1 - saved / STEPS, 1 - due / STEPS
            work = WORK * (rows**3 - rows_then**3)
            share = (1 + rows_then**2) / 2 if self.protection == "disk" else rows**2
            saving = CHECKPOINT * share if saved else FIRST_CHECKPOINT
            if not self.spend(work + saving * (due < STEPS)):
                self.recover()
                due = schedule.first_checkpoint_step(self.plan, saved)
            elif due < STEPS:
                saved, due = due, schedule.next_checkpoint_step(self.plan, saved, due, work, saving)
            else:
                return


def expectation(protection, mtbf, failures_survived):
    is_on_disk = protection == "disk"
    saving = Checkpointing(mtbf_seconds=mtbf, directory="." if is_on_disk else None)
    plan = DensePlan(
        METHODS["lu"],
        10 * STEPS,
        1,
        "double",
        (1, 1),
        10,
        tolerance=int(not is_on_disk),
        checkpointing=saving,
    )
    parts = WORK, RESTART, ENCODING * (not is_on_disk), FIRST_CHECKPOINT, CHECKPOINT, RECOVERY
    costs = Costs(*np.array(parts, float)[:, None])
    steps = SolverPlanner().schedule("lu", plan.size, plan.block, is_on_disk)
    (seconds,), (chance,) = expected_time(
        protection, steps, costs, np.array(mtbf), failures_survived
    )
    return plan, seconds, chance


@pytest.mark.parametrize("mtbf", [30.0, 300.0])
@pytest.mark.parametrize(
    ("protection", "failures_survived"),
    [
        ("none", 0),
        ("disk", 0),
        *((name, k) for name in ("checkpoints", "checksums") for k in (1, 3)),
    ],
)
def test_the_expected_time_is_the_mean_of_solves_played_out(protection, failures_survived, mtbf):
    plan, seconds, chance = expectation(protection, mtbf, failures_survived)
    random, count = Random(0), 3000
    solves = [Solve(protection, plan, mtbf, failures_survived, random).play() for _ in range(count)]
    times = [solve.now for solve in solves]
    assert seconds == pytest.approx(fmean(times), abs=3.5 * stdev(times) / math.sqrt(count))
    losses = fmean(solve.has_lost_all for solve in solves)
    assert chance == pytest.approx(losses, abs=3.5 * math.sqrt(chance * (1 - chance) / count))


@pytest.mark.parametrize("protection", ["none", "checkpoints", "checksums", "disk"])
def test_failures_too_frequent_for_any_solve_give_an_infinite_time(protection):
    _, seconds, chance = expectation(protection, 1e-4, 1)
    assert seconds == math.inf
    assert 0 <= chance <= 1
