"""Fitting scaling laws to the measured cost of each part of a solve, and of a restart.

Costs that are called uncertain are arrays of a best estimate and random draws, as described in
`scaling_laws.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.metrics import seconds_covered_by
from solvemeter.analysis.models.advice.evidence import WORK_SECONDS, Evidence
from solvemeter.analysis.models.advice.expectation import Costs, saved_fraction
from solvemeter.analysis.models.advice.planner import MeasuredGrid, Planner, Schedule
from solvemeter.analysis.models.advice.question import WITHOUT_ROLLBACK, Strategy
from solvemeter.analysis.models.advice.scaling_laws import (
    DRAWS,
    ScalingLaw,
    Terms,
    constant_terms,
    log_uniform,
    uncertain_factor,
)
from solvemeter.analysis.models.advice.validity import StrategyOutcomes

#: The assumed bounds of the time to launch a job, if no job has measured it.
_LAUNCH_SECONDS = (0.4, 10.0)
#: The bounds of the time to read a checkpoint, as multiples of the time to write it.
_READING_FACTORS = (0.25, 4.0)

_FIRST_CHECKPOINT = pl.col("first_checkpoint_seconds")
_ZERO = np.zeros(1 + DRAWS)
#: The bounds of what a real death adds to a measured recovery. A standby rank takes over in
#: milliseconds; when none is left, spawning one takes about a second.
_REPLACEMENT_SECONDS = (0.002, 1.0)
#: The bounds of a later checkpoint's cost, as multiples of the first one's.
_LATER_FACTORS = (0.25, 1.0)
#: The standard deviation of the logarithm of an unprotected solve's work, if that is estimated from
#: protected solves.
_STAND_IN_DEVIATION = 0.15


@dataclass(frozen=True)
class _RestartCosts:
    """The scaling laws of the time to restart a solve after a failure has ended its job.

    `launch` and `load` are measured on ordinary starts. `writing` is the time to write a checkpoint
    to disk, from which the time to read one is estimated. `total` is measured on jobs that really
    were restarted. A law is None if no job has measured it.
    """

    launch: ScalingLaw | None
    load: ScalingLaw | None
    writing: ScalingLaw | None
    total: ScalingLaw | None = None

    @classmethod
    def measure(
        cls, evidence: Evidence, solver: str, writing: ScalingLaw | None = None
    ) -> "_RestartCosts":
        """Fit a solver's restart costs. Give `writing` for a restart from a checkpoint on disk."""
        jobs = pl.concat(own for each, own in evidence.jobs.items() if each.solver == solver)
        launch = ScalingLaw.fit("launch", jobs, pl.col("launch_seconds"), constant_terms)
        load = ScalingLaw.fit("load", jobs, pl.col("load_seconds"), evidence.growth.local_part)
        from_parts = cls(launch, load, writing)

        def terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
            """Return the sum of launch, load and checkpoint reading as the restart's only term.

            Restarted jobs are too few to show how their cost grows, so these parts supply its
            shape.
            """
            return [np.vectorize(lambda *point: from_parts.at(*point)[0])(size, ranks)]

        restarted = evidence.restarted.filter(solver=solver, has_resumed=writing is not None)
        total = ScalingLaw.fit("restart", restarted, pl.col("restart_seconds"), terms)
        return replace(from_parts, total=total)

    @property
    def source(self) -> str:
        """A phrase for the user that explains how the restart time was obtained."""
        if self.total:
            return "measured on jobs that were started again"
        if self.launch and not self.load:
            return "the measured time of a job outside its solve"
        if self.launch:
            return "the measured time to launch a job and load its matrix"
        low, high = _LAUNCH_SECONDS
        return f"with an assumed launch of {low:g} to {high:g} s, since only a campaign times that"

    def at(self, size: int, ranks: int, given_seconds: float | None = None) -> np.ndarray:
        """Return the seconds of a restart: the best estimate, followed by its random draws.

        `ranks` counts only compute ranks. `given_seconds` is the user's value, which replaces the
        time to launch and load. The time to read a checkpoint is still added to it.
        """
        if given_seconds is not None:
            seconds = np.full(1 + DRAWS, float(given_seconds))
        elif self.total:
            return self.total.at(size, ranks)
        else:
            seconds = log_uniform("launch", *_LAUNCH_SECONDS)
            seconds = self.launch.at(size, ranks) if self.launch else seconds
            seconds += self.load.at(size, ranks) if self.load else 0
        if self.writing:
            seconds += self.writing.at(size, ranks) * log_uniform("reading", *_READING_FACTORS)
        return seconds


@dataclass(frozen=True)
class MeasuredCosts:
    """The scaling laws of one strategy's costs, fitted to its measured jobs.

    `work` is the time of the solver's own steps, and `watts` is the mean power per rank. A law is
    None if no job has measured it. `block` is None if the jobs had the default block size.
    `ranks_recovered` is the most ranks that one measured recovery rebuilt. `is_stand_in` marks an
    unprotected strategy whose work is estimated from protected jobs. `iterations` is the number of
    steps of an iterative solve.
    """

    strategy: Strategy
    block: int | None
    work: ScalingLaw
    watts: ScalingLaw | None
    restart: _RestartCosts
    outcomes: StrategyOutcomes
    unprotected_work: ScalingLaw | None = None
    encoding: ScalingLaw | None = None
    first_checkpoint: ScalingLaw | None = None
    checkpoint: ScalingLaw | None = None
    recovery: ScalingLaw | None = None
    ranks_recovered: int = 1
    grids: Sequence[MeasuredGrid] = ()
    is_stand_in: bool = False
    iterations: ScalingLaw | None = None

    def schedule(self, planner: Planner, size: int, ranks: int, max_steps: int) -> Schedule:
        """Return a solve's schedule, with a larger block if needed to stay within `max_steps`."""
        if self.iterations:
            steps = int(np.clip(self.iterations.at(size, ranks)[0], 1, max_steps))
            return planner.iterative_schedule(size, steps, self.strategy.is_on_disk)
        block = self.block or planner.default_block(size, ranks)
        block = max(block, -(-size // max_steps))
        return planner.schedule(self.strategy.solver, size, block, self.strategy.is_on_disk)

    def costs(
        self, size: int, ranks: int, restart_seconds: float | None, ranks_lost: int = 1
    ) -> Costs:
        """Return the seconds of each part of a solve, each as a best estimate and its draws.

        `ranks` counts only compute ranks. `ranks_lost` is the number of ranks that a failure kills
        in a protected group. `restart_seconds`, if given, replaces the measured time to launch and
        load.
        """

        def cost(law: ScalingLaw | None) -> np.ndarray:
            return law.at(size, ranks) if law else _ZERO

        # Only noise could make a protected solve's steps quicker than an unprotected one's.
        work = np.maximum(cost(self.work), cost(self.unprotected_work))
        if self.is_stand_in:
            work = work * uncertain_factor("stand-in", _STAND_IN_DEVIATION)
        first = cost(self.first_checkpoint)
        later = cost(self.checkpoint)
        if not self.checkpoint:
            later = first * log_uniform("later checkpoints", *_LATER_FACTORS)

        restart = self.restart.at(size, ranks, restart_seconds)
        recovery = cost(self.recovery)
        if self.strategy.is_on_disk:
            first, recovery = later, restart
        elif self.recovery:
            recovery = recovery * log_uniform(
                "more ranks", 1, max(1, ranks_lost / self.ranks_recovered)
            )
            recovery[1:] += log_uniform("replacement", *_REPLACEMENT_SECONDS)[1:]
        return Costs(work, restart, cost(self.encoding), first, later, recovery)


def measure_strategies(evidence: Evidence) -> dict[Strategy, MeasuredCosts]:
    """Fit the scaling laws of the costs of every strategy that has usable jobs.

    If no job was unprotected, the work of each solver's protected jobs is used for its unprotected
    strategy.
    """
    measured = {}
    for solver in dict.fromkeys(strategy.solver for strategy in evidence.jobs):
        groups = {each: jobs for each, jobs in evidence.jobs.items() if each.solver == solver}
        # A solver's strategies share one curve for their work. With a curve each, noise alone would
        # decide between them at sizes that were not measured.
        common = ScalingLaw.fit(
            solver, pl.concat(groups.values()), WORK_SECONDS, evidence.growth.work
        )
        assert common, "every usable job has a work time"
        own = {each: _measure(each, evidence, common.shape) for each in groups}
        plain = own.get(Strategy("none", solver, 0))
        for strategy, each in own.items():
            floor = plain.work if plain and each is not plain else None
            measured[strategy] = replace(each, unprotected_work=floor)

    if not any(strategy.protection == "none" for strategy in measured):
        for each in list(measured.values()):
            strategy = Strategy("none", each.strategy.solver, 0)
            restart = _RestartCosts.measure(evidence, strategy.solver)
            outcomes = evidence.outcomes.get(strategy, each.outcomes)
            stand_in = MeasuredCosts(
                strategy, each.block, each.work, each.watts, restart, outcomes, is_stand_in=True
            )
            measured.setdefault(strategy, stand_in)
    return measured


def _measure(strategy: Strategy, evidence: Evidence, work_shape: Terms) -> MeasuredCosts:
    jobs, planner, growth = evidence.jobs[strategy], evidence.planner, evidence.growth

    def law(part: str, cost: pl.Expr, terms: Terms) -> ScalingLaw | None:
        return ScalingLaw.fit(f"{part} of {strategy}", jobs, cost, terms)

    name, tick = f"work of {strategy}", evidence.tick_seconds
    work = ScalingLaw.fit(name, jobs, WORK_SECONDS, work_shape, strategy.solver, tick)
    assert work, "every usable job has a work time"
    watts = law("power", _watts_per_rank(evidence), constant_terms)
    restart = _RestartCosts.measure(evidence, strategy.solver)
    measured = MeasuredCosts(
        strategy, _fixed_block(planner, jobs), work, watts, restart, evidence.outcomes[strategy]
    )
    grids = jobs["size", "compute_ranks", "grid"].drop_nulls().unique().rows()
    iterations = law("iterations", pl.col("iterations"), lambda n, p: [n ** (1 / 3)])
    measured = replace(measured, grids=grids, iterations=iterations)
    if strategy.tolerance:
        measured = replace(
            measured, encoding=law("encoding", pl.col("encode_seconds"), growth.local_part)
        )
    if strategy.is_on_disk:
        checkpoint = law(
            "checkpoint", _disk_checkpoint_seconds(planner, strategy, jobs), growth.disk
        )
        restart = _RestartCosts.measure(evidence, strategy.solver, writing=checkpoint)
        return replace(measured, checkpoint=checkpoint, restart=restart)
    if strategy.protection == "checkpoints":
        measured = replace(
            measured,
            first_checkpoint=law("first checkpoint", _FIRST_CHECKPOINT, growth.local_part),
            checkpoint=law(
                "checkpoint", _later_checkpoint_seconds(planner, strategy, jobs), growth.local_part
            ),
        )
    if strategy.is_in_memory:
        seconds, ranks_recovered = _largest_recoveries(strategy, jobs)
        terms = growth.rebuilding if strategy.protection in WITHOUT_ROLLBACK else growth.local_part
        recovery = law("recovery", seconds, terms)
        measured = replace(measured, recovery=recovery, ranks_recovered=ranks_recovered)
    return measured


def _watts_per_rank(evidence: Evidence) -> pl.Expr:
    """Return an expression for a job's mean power per rank, which is null where unreliable.

    That applies to jobs flagged `energy-inflated`, and to measurements on a shared node, where the
    meter also counts other work.
    """
    energy = evidence.configurations.energy
    watts = pl.col(energy.column) / seconds_covered_by(energy.column)
    is_own = ~pl.col("node_shared").fill_null(False) | energy.is_estimate
    is_inflated = pl.col("flags").str.contains("energy-inflated").fill_null(False)
    return pl.when(is_own & ~is_inflated).then(watts / pl.col("ranks"))


def _matrices_saved(
    planner: Planner, strategy: Strategy, jobs: pl.DataFrame, checkpoints: slice
) -> pl.Expr:
    """Return an expression for the data that each job's checkpoints saved, in full matrices.

    `checkpoints` selects which of a job's checkpoints are added up. The amount is null if those
    saved nothing, or if the job's block size is unknown. It is also null for a job that was given
    an MTBF, since Daly's interval depends on a job's timing.
    """

    def saved(size: int, block: int | None, every: int | None, mtbf: float | None) -> float | None:
        if mtbf or not block:
            return None
        schedule = planner.schedule(strategy.solver, size, block, strategy.is_on_disk, every)
        steps = np.arange(0, schedule.steps, schedule.interval_steps)
        return float(saved_fraction(schedule, steps[:-1], steps[1:])[checkpoints].sum()) or None

    shapes = jobs["size", "block", "checkpoint_every", "mtbf_seconds"].rows()
    by_shape = {shape: saved(*shape) for shape in set(shapes)}
    return pl.lit(pl.Series([by_shape[shape] for shape in shapes], dtype=pl.Float64))


def _later_checkpoint_seconds(planner: Planner, strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return each job's time to save a full matrix in memory, from its later checkpoints.

    The first checkpoint is left out, since it costs more. An iterative solve has allocated all that
    it needs by then, so its first checkpoint is like the others.
    """
    if jobs["iterations"].count():
        return _FIRST_CHECKPOINT
    later = pl.col("checkpoint_seconds") - _FIRST_CHECKPOINT
    return later / _matrices_saved(planner, strategy, jobs, slice(1, None))


def _disk_checkpoint_seconds(planner: Planner, strategy: Strategy, jobs: pl.DataFrame) -> pl.Expr:
    """Return each job's time to write a full matrix to disk.

    For a job with Daly's interval this is the time of its first checkpoint, which writes that much.
    """
    each = pl.col("checkpoint_seconds") / _matrices_saved(planner, strategy, jobs, slice(None))
    return pl.coalesce(each, _FIRST_CHECKPOINT)


def _largest_recoveries(strategy: Strategy, jobs: pl.DataFrame) -> tuple[pl.Expr, int]:
    """Return the seconds per recovery in the jobs that rebuilt the most ranks, and that count.

    The seconds are an expression that is null in all other jobs, and include redone work only if
    there is no rollback. The count is of ranks per recovery, and is None if no job recovered.
    """
    has_recovered = (pl.col("recoveries") > 0) & (pl.col("recover_seconds") > 0)
    lost = pl.max_horizontal(pl.col("faults") // pl.col("recoveries"), 1)
    max_lost = jobs.filter(has_recovered).select(lost.max()).item()
    # The work that LU redoes depends on its checkpoints, so `expected_time` accounts for it.
    redone = pl.col("redone_seconds") if strategy.protection in WITHOUT_ROLLBACK else 0
    seconds = (pl.col("recover_seconds") + redone) / pl.col("recoveries")
    return pl.when(has_recovered, lost == max_lost).then(seconds), max_lost


def _fixed_block(planner: Planner, jobs: pl.DataFrame) -> int | None:
    """Return the jobs' largest non-default block size, or None if all had the default."""
    shapes = jobs["block", "size", "compute_ranks", "grid"].drop_nulls("block").unique().rows()
    fixed = (block for block, *shape in shapes if block != planner.default_block(*shape))
    return max(fixed, default=None)
