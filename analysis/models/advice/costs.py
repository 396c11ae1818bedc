"""What each part of a solve costs under one strategy, from the jobs that had it.

What it costs to start a solve again after a failure has ended its job.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.metrics import seconds_covered_by
from solvemeter.analysis.models.advice.evidence import WORK_SECONDS, Evidence
from solvemeter.analysis.models.advice.expectation import Costs, saved_share
from solvemeter.analysis.models.advice.planner import Planner, Schedule
from solvemeter.analysis.models.advice.question import Strategy
from solvemeter.analysis.models.advice.scaling_laws import (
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
from solvemeter.analysis.models.advice.validity import Trials

#: The bounds of a launch that no job has timed.
LAUNCH_SECONDS = (0.4, 10.0)
#: The bounds of the time to read a checkpoint, as multiples of the time to write it.
_READING_FACTORS = (0.25, 4.0)


@dataclass(frozen=True)
class Restart:
    """The laws of one strategy's restart. A law is None if no job has measured it.

    `launch` and `load` come from ordinary starts. A strategy that restarts from a checkpoint on
    disk has the time of `writing` one. `whole` comes from jobs that really were started again.
    """

    launch: Law | None
    load: Law | None
    writing: Law | None
    whole: Law | None = None

    @classmethod
    def measure(cls, evidence: Evidence, solver: str, writing: Law | None = None) -> "Restart":
        jobs = pl.concat(own for each, own in evidence.jobs.items() if each.solver == solver)
        launch = Law.fit("launch", jobs, pl.col("launch_seconds"), constant_terms)
        load = Law.fit("load", jobs, pl.col("load_seconds"), share_terms)
        from_parts = cls(launch, load, writing)

        def terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
            """Restarted jobs are few, so the parts say how their cost grows."""
            return [np.vectorize(lambda *point: from_parts.at(*point)[0])(size, ranks)]

        restarted = evidence.restarted.filter(solver=solver, has_resumed=writing is not None)
        whole = Law.fit("restart", restarted, pl.col("restart_seconds"), terms)
        return replace(from_parts, whole=whole)

    @property
    def source(self) -> str:
        """Say where the figure comes from, in words that follow it."""
        if self.whole:
            return "measured on jobs that were started again"
        if self.launch and not self.load:
            return "the measured time of a job outside its solve"
        if self.launch:
            return "the measured time to launch a job and load its matrix"
        least, most = LAUNCH_SECONDS
        return (
            f"with an assumed launch of {least:g} to {most:g} s, since only a campaign times that"
        )

    def at(self, size: int, ranks: int, given_seconds: float | None = None) -> np.ndarray:
        """Return the uncertain seconds. `given_seconds` takes the place of launch and load."""
        if given_seconds is not None:
            seconds = np.full(1 + DRAWS, float(given_seconds))
        elif self.whole:
            return self.whole.at(size, ranks)
        else:
            seconds = between("launch", *LAUNCH_SECONDS)
            seconds = self.launch.at(size, ranks) if self.launch else seconds
            seconds += self.load.at(size, ranks) if self.load else 0
        if self.writing:
            seconds += self.writing.at(size, ranks) * between("reading", *_READING_FACTORS)
        return seconds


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

    def schedule(self, planner: Planner, size: int, ranks: int, most_steps: int) -> Schedule:
        """Return the steps of that solve, merged into wider ones if there are too many."""
        block = self.block or planner.default_block(size, ranks)
        block = max(block, -(-size // most_steps))
        return planner.schedule(self.strategy.solver, size, block, self.strategy.is_on_disk)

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
        if self.strategy.is_on_disk:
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
    jobs, planner = evidence.jobs[strategy], evidence.planner

    def law(part: str, cost: pl.Expr, terms: Terms) -> Law | None:
        return Law.fit(f"{part} of {strategy}", jobs, cost, terms)

    name, tick = f"work of {strategy}", evidence.tick_seconds
    work = Law.fit(name, jobs, WORK_SECONDS, work_shape, strategy.solver, tick)
    assert work, "the jobs were chosen for having it"
    watts = law("power", _watts_of_a_rank(evidence), constant_terms)
    restart = Restart.measure(evidence, strategy.solver)
    measured = Measured(
        strategy, _fixed_block(planner, jobs), work, watts, restart, evidence.trials[strategy]
    )
    if strategy.tolerance:
        measured = replace(
            measured, encoding=law("encoding", pl.col("encode_seconds"), share_terms)
        )
    if strategy.is_on_disk:
        checkpoint = law(
            "checkpoint", _disk_checkpoint_seconds(planner, strategy, jobs), disk_terms
        )
        restart = Restart.measure(evidence, strategy.solver, writing=checkpoint)
        return replace(measured, checkpoint=checkpoint, restart=restart)
    if strategy.protection == "checkpoints":
        measured = replace(
            measured,
            first_checkpoint=law("first checkpoint", _FIRST_CHECKPOINT, share_terms),
            checkpoint=law(
                "checkpoint", _later_checkpoint_seconds(planner, strategy, jobs), share_terms
            ),
        )
    if strategy.is_in_memory:
        seconds, ranks_recovered = _largest_recoveries(strategy, jobs)
        recovery = law("recovery", seconds, share_terms)
        measured = replace(measured, recovery=recovery, ranks_recovered=ranks_recovered)
    return measured


def _watts_of_a_rank(evidence: Evidence) -> pl.Expr:
    """Return a job's power for each rank. On a shared node, a meter counts others' work too."""
    energy = evidence.configurations.energy
    watts = pl.col(energy.column) / seconds_covered_by(energy.column)
    is_own = ~pl.col("node_shared").fill_null(False) | energy.is_estimate
    is_inflated = pl.col("flags").str.contains("energy-inflated").fill_null(False)
    return pl.when(is_own & ~is_inflated).then(watts / pl.col("ranks"))


def _matrices_saved(
    planner: Planner, strategy: Strategy, jobs: pl.DataFrame, checkpoints: slice
) -> pl.Expr:
    """Return how many whole matrices those checkpoints of each job saved.

    That is known only for jobs with a fixed interval, since Daly's depends on their timing.
    """

    def saved(size: int, block: int | None, every: int | None, mtbf: float | None) -> float | None:
        if mtbf or not block:
            return None
        schedule = planner.schedule(strategy.solver, size, block, strategy.is_on_disk, every)
        steps = np.arange(0, schedule.steps, schedule.interval_steps)
        return float(saved_share(schedule, steps[:-1], steps[1:])[checkpoints].sum()) or None

    shapes = jobs["size", "block", "checkpoint_every", "mtbf_seconds"].rows()
    by_shape = {shape: saved(*shape) for shape in set(shapes)}
    return pl.lit(pl.Series([by_shape[shape] for shape in shapes], dtype=pl.Float64))


def _later_checkpoint_seconds(planner: Planner, strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return the cost of saving the whole matrix in memory, from all checkpoints but the first."""
    later = pl.col("checkpoint_seconds") - _FIRST_CHECKPOINT
    return later / _matrices_saved(planner, strategy, jobs, slice(1, None))


def _disk_checkpoint_seconds(planner: Planner, strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return the cost of writing the whole matrix. On Daly's schedule, the first one does that."""
    each = pl.col("checkpoint_seconds") / _matrices_saved(planner, strategy, jobs, slice(None))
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


def _fixed_block(planner: Planner, jobs: pl.DataFrame) -> int | None:
    shapes = jobs["size", "compute_ranks", "block"].drop_nulls().unique().rows()
    fixed = (block for size, p, block in shapes if block != planner.default_block(size, p))
    return max(fixed, default=None)
