"""The fault of a campaign's job: which ranks it takes, when, and whether the job can survive it."""

import math
from itertools import pairwise

from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.storage.configuration import SPREAD
from solvemeter.solvers.distribution.plan import Plan

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# From here, even the first one or two repetitions make LU redo about what it does on average.
_FIRST_SHARE = 0.2


def scheduled_fault(lost_ranks: int, moment: str, repetition: int, plan: Plan) -> str:
    """As `--fault` takes it. The first ranks are lost together."""
    when = _after_share_of_work(spread_share(repetition), plan) if moment == SPREAD else moment
    return f"{','.join(map(str, range(lost_ranks)))}@{when}"


def spread_share(repetition: int) -> float:
    """Any number of these lie evenly between 0 and 1, so that repetitions can be added later."""
    return (_FIRST_SHARE + (repetition - 1) * _GOLDEN_RATIO) % 1


def can_recover(problem: Problem) -> bool:
    plan = problem.plan
    groups = problem.method.protected_groups(plan) if plan.tolerance else [[*range(plan.ranks)]]
    losses = (set(fault.ranks).intersection(group) for fault in problem.faults for group in groups)
    return all(len(lost) <= plan.tolerance for lost in losses)


def _after_share_of_work(share: float, plan: Plan) -> str:
    """The nearest end of a step. Failures come evenly in time, and steps differ in length."""
    done = [1 - plan.work_left_after(step) for step in range(plan.steps + 1)]
    step = sum(share > (before + after) / 2 for before, after in pairwise(done))
    number, steps_past = divmod(step, plan.checkpoint_interval_steps)
    has_fixed_checkpoints = plan.keeps_snapshots and not plan.checkpointing.mtbf_seconds
    if has_fixed_checkpoints and not steps_past and step < plan.steps and share < done[step]:
        return f"checkpoint:{number}"  # Rounding must not save the work that it would have lost.
    digits = len(str(plan.steps)) + 1
    return str(math.ceil(step / plan.steps * 10**digits) / 10**digits)
