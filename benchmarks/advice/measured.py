"""What each protection costs, from the jobs that had it."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations
from solvemeter.analysis.comparison.metrics import seconds_covered_by
from solvemeter.benchmarks.advice.evidence import WORK_SECONDS, jobs_by_protection
from solvemeter.benchmarks.advice.expectation import Costs
from solvemeter.benchmarks.advice.laws import Law, constant_terms, share_terms, work_terms
from solvemeter.solvers.distribution.plan import Checkpointing, Plan, choose_block, choose_grid
from solvemeter.solvers.methods import METHODS

_FIRST_CHECKPOINT = pl.col("first_checkpoint_seconds")


@dataclass(frozen=True)
class Measured:
    """One protection. `watts` is a rank's mean power. `block` is None where the solver chose."""

    protection: str
    solver: str
    block: int | None
    work: Law
    watts: Law | None
    tolerance: int = 0
    unprotected_work: Law | None = None
    encoding: Law | None = None
    first_checkpoint: Law | None = None
    checkpoint: Law | None = None
    recovery: Law | None = None

    def plan(self, size: int, ranks: int) -> Plan:
        grid = choose_grid(ranks)
        block = self.block or choose_block(size, grid)
        return Plan(METHODS[self.solver], size, 1, "double", grid, block, self.tolerance)

    def costs(self, size: int, ranks: int, restart_seconds: float) -> Costs:
        """A checkpoint or a recovery that was never measured is taken to cost an encoding."""
        work = self.work.at(size, ranks)
        if self.unprotected_work:  # Only noise could make its steps quicker than those.
            work = np.maximum(work, self.unprotected_work.at(size, ranks))
        if self.encoding is None:
            return Costs(work, 0 * work, 0 * work, 0 * work, np.full_like(work, restart_seconds))
        first = self.first_checkpoint or self.encoding
        laws = self.encoding, first, self.checkpoint or first, self.recovery or self.encoding
        return Costs(work, *(law.at(size, ranks) for law in laws))


def measure_protections(
    configurations: Configurations, tolerance: int | None, notes: list[str]
) -> dict[str, Measured]:
    groups, random = jobs_by_protection(configurations, tolerance, notes), np.random.default_rng(0)
    # With a shape each, noise alone would decide between them at sizes that were not measured.
    common = Law.fit(pl.concat(groups.values()), WORK_SECONDS, work_terms, random)
    measured = {}
    for protection, jobs in groups.items():
        work = common and Law.fit(jobs, WORK_SECONDS, common.shape, random)
        assert work, "the jobs were chosen for having it"
        watts = Law.fit(jobs, _watts_of_a_rank(configurations), constant_terms, random)
        own = Measured(protection, jobs["solver"][0], _fixed_block(jobs), work, watts)
        measured[protection] = own
        if protection != "none":
            plain = measured["none"]
            measured[protection] = replace(
                own,
                tolerance=jobs["tolerance"][0],
                unprotected_work=plain.work if plain.solver == own.solver else None,
                encoding=Law.fit(jobs, pl.col("encode_seconds"), share_terms, random),
                first_checkpoint=Law.fit(jobs, _FIRST_CHECKPOINT, share_terms, random),
                checkpoint=_later_checkpoint(jobs, random),
                recovery=_recovery(protection, jobs, random, notes),
            )
    return measured


def _watts_of_a_rank(configurations: Configurations) -> pl.Expr:
    """On a shared node, a meter counts others' work."""
    energy = configurations.energy
    watts = pl.col(energy.column) / seconds_covered_by(energy.column)
    is_own = ~pl.col("node_shared").fill_null(False) | energy.is_estimate
    return pl.when(is_own).then(watts / pl.col("ranks"))


def _later_checkpoint(jobs: pl.DataFrame, random: np.random.Generator) -> Law | None:
    """Of the whole table. Only with a fixed interval are the checkpoints' sizes known."""

    def tables_saved(size: int, block: int, every: int | None) -> float | None:
        plan = Plan(METHODS["lu"], size, 1, "double", (1, 1), block, 1, Checkpointing(every))
        steps = range(0, plan.steps, plan.checkpoint_interval_steps)[1:-1]
        return sum((1 - step * block / size) ** 2 for step in steps) or None

    jobs = jobs.filter(pl.col("mtbf_seconds").is_null()).drop_nulls("block")
    shapes = jobs["size", "block", "checkpoint_every"].rows()
    tables = pl.Series([tables_saved(*shape) for shape in shapes], dtype=pl.Float64)
    seconds = (pl.col("checkpoint_seconds") - _FIRST_CHECKPOINT) / pl.lit(tables)
    return Law.fit(jobs, seconds, share_terms, random) if shapes else None


def _recovery(
    protection: str, jobs: pl.DataFrame, random: np.random.Generator, notes: list[str]
) -> Law | None:
    recovered = jobs.filter(pl.col("recoveries") > 0)
    if len(killed := recovered.filter(fault_mode="kill")):
        recovered = killed
    elif len(recovered):
        notes.append("recoveries were measured on wiped ranks; a real death takes longer to repair")
    else:
        cause = "no job with it had a fault, so a recovery is estimated to cost an encoding"
        notes.append(f"{protection}: {cause}")
    # What LU redoes depends on its checkpoints, so its formula works that out.
    redone = pl.col("redone_seconds") if protection == "checksums" else 0
    seconds = (pl.col("recover_seconds") + redone) / pl.col("recoveries")
    return Law.fit(recovered, seconds, share_terms, random)


def _fixed_block(jobs: pl.DataFrame) -> int | None:
    shapes = jobs["size", "compute_ranks", "block"].drop_nulls().unique().rows()
    fixed = (block for size, p, block in shapes if block != choose_block(size, choose_grid(p)))
    return max(fixed, default=None)
