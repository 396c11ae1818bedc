"""What each part of a solve costs under one strategy, from the jobs that had it."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.metrics import seconds_covered_by
from solvemeter.benchmarks.advice.evidence import WORK_SECONDS, Evidence
from solvemeter.benchmarks.advice.expectation import Costs, saved_share
from solvemeter.benchmarks.advice.failures import Trials
from solvemeter.benchmarks.advice.laws import (
    DRAWS,
    Law,
    Terms,
    between,
    constant_terms,
    disk_terms,
    share_terms,
    uncertain_factor,
    work_terms,
)
from solvemeter.benchmarks.advice.question import Strategy
from solvemeter.benchmarks.advice.restart import Restart
from solvemeter.solvers.distribution.plan import Checkpointing, Plan, choose_block, choose_grid
from solvemeter.solvers.methods import METHODS

_FIRST_CHECKPOINT = pl.col("first_checkpoint_seconds")
_NOTHING = np.zeros(1 + DRAWS)
#: The bounds of what a real death adds to a measured recovery. A standby rank takes over in
#: milliseconds; when none is left, spawning one takes about a second.
_REPLACEMENT_SECONDS = (0.002, 1.0)
#: The bounds of a later checkpoint's cost, as multiples of the first one's.
_LATER_FACTORS = (0.25, 1.0)
#: The standard deviation of the logarithm of unprotected work, given a protected solve's.
_STAND_IN_DEVIATION = 0.15


@dataclass(frozen=True)
class Measured:
    """The laws of one strategy. `watts` is a rank's mean power. A law is None if it has no jobs.

    `block` is None where the solver chose it. `ranks_recovered` is the most ranks that one measured
    recovery rebuilt. A strategy `is_stand_in` if its work is that of protected jobs.
    """

    strategy: Strategy
    block: int | None
    work: Law
    watts: Law | None
    restart: Restart
    trials: Trials
    unprotected_work: Law | None = None
    encoding: Law | None = None
    first_checkpoint: Law | None = None
    checkpoint: Law | None = None
    recovery: Law | None = None
    ranks_recovered: int = 1
    is_stand_in: bool = False

    def plan(self, size: int, ranks: int, most_steps: int) -> Plan:
        """Return the steps of that solve, merged into wider ones if there are too many."""
        block = self.block or choose_block(size, choose_grid(ranks))
        return _plan(self.strategy, size, max(block, -(-size // most_steps)))

    def costs(
        self, size: int, ranks: int, restart_seconds: float | None, ranks_lost: int = 1
    ) -> Costs:
        """Return the uncertain costs, when a failure takes `ranks_lost` of a protected group."""

        def cost(law: Law | None) -> np.ndarray:
            return law.at(size, ranks) if law else _NOTHING

        # Only noise could make a protected solve's steps quicker than an unprotected one's.
        work = np.maximum(cost(self.work), cost(self.unprotected_work))
        if self.is_stand_in:
            work = work * uncertain_factor("stand-in", _STAND_IN_DEVIATION)
        first = cost(self.first_checkpoint)
        later = cost(self.checkpoint)
        if not self.checkpoint:
            later = first * between("later checkpoints", *_LATER_FACTORS)

        restart = self.restart.at(size, ranks, restart_seconds)
        recovery = cost(self.recovery)
        if self.strategy.protection == "disk":
            first, recovery = later, restart
        elif self.recovery:
            recovery = recovery * between(
                "more ranks", 1, max(1, ranks_lost / self.ranks_recovered)
            )
            recovery[1:] += between("replacement", *_REPLACEMENT_SECONDS)[1:]
        return Costs(work, restart, cost(self.encoding), first, later, recovery)


def measure_strategies(evidence: Evidence) -> dict[Strategy, Measured]:
    """Fit the laws of every strategy that has usable jobs.

    If no job was unprotected, the steps of each solver's protected jobs stand in for that.
    """
    measured = {}
    for solver in dict.fromkeys(strategy.solver for strategy in evidence.jobs):
        groups = {each: jobs for each, jobs in evidence.jobs.items() if each.solver == solver}
        # With a shape each, noise alone would decide between them at sizes that were not measured.
        common = Law.fit(solver, pl.concat(groups.values()), WORK_SECONDS, work_terms)
        assert common, "the jobs were chosen for having it"
        own = {each: _measure(each, evidence, common.shape) for each in groups}
        plain = own.get(Strategy("none", solver, 0))
        for strategy, each in own.items():
            floor = plain.work if plain and each is not plain else None
            measured[strategy] = replace(each, unprotected_work=floor)

    if not any(strategy.protection == "none" for strategy in measured):
        for each in list(measured.values()):
            strategy = Strategy("none", each.strategy.solver, 0)
            restart = Restart.measure(evidence, strategy.solver)
            trials = evidence.trials.get(strategy, each.trials)
            stand_in = Measured(
                strategy, each.block, each.work, each.watts, restart, trials, is_stand_in=True
            )
            measured.setdefault(strategy, stand_in)
    return measured


def _measure(strategy: Strategy, evidence: Evidence, work_shape: Terms) -> Measured:
    jobs = evidence.jobs[strategy]

    def law(part: str, cost: pl.Expr, terms: Terms) -> Law | None:
        return Law.fit(f"{part} of {strategy}", jobs, cost, terms)

    name, tick = f"work of {strategy}", evidence.tick_seconds
    work = Law.fit(name, jobs, WORK_SECONDS, work_shape, strategy.solver, tick)
    assert work, "the jobs were chosen for having it"
    watts = law("power", _watts_of_a_rank(evidence), constant_terms)
    restart = Restart.measure(evidence, strategy.solver)
    measured = Measured(
        strategy, _fixed_block(jobs), work, watts, restart, evidence.trials[strategy]
    )
    if strategy.tolerance:
        measured = replace(
            measured, encoding=law("encoding", pl.col("encode_seconds"), share_terms)
        )
    if strategy.protection == "disk":
        checkpoint = law("checkpoint", _disk_checkpoint_seconds(strategy, jobs), disk_terms)
        restart = Restart.measure(evidence, strategy.solver, writing=checkpoint)
        return replace(measured, checkpoint=checkpoint, restart=restart)
    if strategy.protection == "checkpoints":
        measured = replace(
            measured,
            first_checkpoint=law("first checkpoint", _FIRST_CHECKPOINT, share_terms),
            checkpoint=law("checkpoint", _later_checkpoint_seconds(strategy, jobs), share_terms),
        )
    if strategy.is_in_memory:
        seconds, ranks_recovered = _largest_recoveries(strategy, jobs)
        recovery = law("recovery", seconds, share_terms)
        measured = replace(measured, recovery=recovery, ranks_recovered=ranks_recovered)
    return measured


def _plan(strategy: Strategy, size: int, block: int, every: int | None = None) -> Plan:
    """Return a plan with the strategy's steps and checkpoints, which no grid changes."""
    saving = Checkpointing(every, directory="." if strategy.protection == "disk" else None)
    method = METHODS.get(strategy.solver, METHODS["lu"])
    return Plan(method, size, 1, "double", (1, 1), block, strategy.tolerance, saving)


def _watts_of_a_rank(evidence: Evidence) -> pl.Expr:
    """Return a job's power for each rank. On a shared node, a meter counts others' work too."""
    energy = evidence.configurations.energy
    watts = pl.col(energy.column) / seconds_covered_by(energy.column)
    is_own = ~pl.col("node_shared").fill_null(False) | energy.is_estimate
    is_inflated = pl.col("flags").str.contains("energy-inflated").fill_null(False)
    return pl.when(is_own & ~is_inflated).then(watts / pl.col("ranks"))


def _matrices_saved(strategy: Strategy, jobs: pl.DataFrame, checkpoints: slice) -> pl.Expr:
    """Return how many whole matrices those checkpoints of each job saved.

    That is known only for jobs with a fixed interval, since Daly's depends on their timing.
    """

    def saved(size: int, block: int | None, every: int | None, mtbf: float | None) -> float | None:
        if mtbf or not block:
            return None
        plan = _plan(strategy, size, block, every)
        steps = np.arange(0, plan.steps, plan.checkpoint_interval_steps)
        return float(saved_share(plan, steps[:-1], steps[1:])[checkpoints].sum()) or None

    shapes = jobs["size", "block", "checkpoint_every", "mtbf_seconds"].rows()
    by_shape = {shape: saved(*shape) for shape in set(shapes)}
    return pl.lit(pl.Series([by_shape[shape] for shape in shapes], dtype=pl.Float64))


def _later_checkpoint_seconds(strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return the cost of saving the whole matrix in memory, from all checkpoints but the first."""
    later = pl.col("checkpoint_seconds") - _FIRST_CHECKPOINT
    return later / _matrices_saved(strategy, jobs, slice(1, None))


def _disk_checkpoint_seconds(strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return the cost of writing the whole matrix. On Daly's schedule, the first one does that."""
    each = pl.col("checkpoint_seconds") / _matrices_saved(strategy, jobs, slice(None))
    return pl.coalesce(each, _FIRST_CHECKPOINT)


def _largest_recoveries(strategy: Strategy, jobs: pl.DataFrame) -> tuple[pl.Expr, int]:
    """Return the time of the recoveries that rebuilt the most ranks at once, and that count."""
    has_recovered = (pl.col("recoveries") > 0) & (pl.col("recover_seconds") > 0)
    lost = pl.max_horizontal(pl.col("faults") // pl.col("recoveries"), 1)
    most = jobs.filter(has_recovered).select(lost.max()).item()
    # What LU redoes depends on its checkpoints, so its formula works that out.
    redone = pl.col("redone_seconds") if strategy.protection == "checksums" else 0
    seconds = (pl.col("recover_seconds") + redone) / pl.col("recoveries")
    return pl.when(has_recovered, lost == most).then(seconds), most


def _fixed_block(jobs: pl.DataFrame) -> int | None:
    shapes = jobs["size", "compute_ranks", "block"].drop_nulls().unique().rows()
    fixed = (block for size, p, block in shapes if block != choose_block(size, choose_grid(p)))
    return max(fixed, default=None)
