"""What each protection costs, from the jobs that had it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import (
    FOLLOWERS,
    PARTS_OF_A_SOLVE,
    USUAL_LABEL,
    Configurations,
    describe,
)
from solvemeter.analysis.comparison.paired import IS_FAULT_FREE, PROTECTION
from solvemeter.benchmarks.advice import expectation
from solvemeter.benchmarks.advice.expectation import Costs
from solvemeter.benchmarks.advice.laws import Law, Terms, constant_terms, share_terms, work_terms
from solvemeter.errors import InputError
from solvemeter.solvers.distribution.plan import Plan, choose_block, choose_grid
from solvemeter.solvers.methods import METHODS

Formula = Callable[[Plan, Costs, np.ndarray], np.ndarray]
Fit = Callable[[pl.DataFrame, pl.Expr, Terms], Law | None]
#: Each protection's solver, and its expected time.
PROTECTIONS: dict[str, tuple[str, Formula]] = {
    "none": ("lu", expectation.without_protection),
    "checkpoints": ("lu", expectation.with_checkpoints),
    "checksums": ("ime", expectation.with_checksums),
}
_IS_PLAIN = (pl.col("tolerance") == 0) & IS_FAULT_FREE & ~pl.col("disk_checkpoints")
#: A solve's time without all that protection and faults added.
_WORK = pl.col("solve_seconds") - pl.when(_IS_PLAIN).then(0).otherwise(
    pl.sum_horizontal(PARTS_OF_A_SOLVE, ignore_nulls=False)
)


@dataclass(frozen=True)
class Measured:
    """One protection. `watts` is a rank's mean power. `block` is None where the solver chose."""

    protection: str
    solver: str
    tolerance: int
    block: int | None
    work: Law
    plain_work: Law | None
    encoding: Law | None
    checkpoint: Law | None
    recovery: Law | None
    watts: Law | None

    def plan(self, size: int, ranks: int) -> Plan:
        grid = choose_grid(ranks)
        block = self.block or choose_block(size, grid)
        return Plan(METHODS[self.solver], size, 1, "double", grid, block, self.tolerance)

    def costs(self, size: int, ranks: int, restart_seconds: float) -> Costs:
        """A checkpoint or a recovery that was never measured is taken to cost an encoding."""
        work = self.work.at(size, ranks)
        if self.plain_work:  # Only noise could make its steps quicker than without protection.
            work = np.maximum(work, self.plain_work.at(size, ranks))
        if self.encoding is None:
            return Costs(work, 0 * work, 0 * work, np.full_like(work, restart_seconds))
        laws = self.encoding, self.checkpoint or self.encoding, self.recovery or self.encoding
        return Costs(work, *(law.at(size, ranks) for law in laws))


def measure_protections(
    configurations: Configurations, tolerance: int | None, notes: list[str]
) -> dict[str, Measured]:
    """Those that the jobs tell of. Raises `InputError` if there is none."""
    jobs = configurations.jobs.filter(pl.col("solver").is_in(["lu", "ime"]), _WORK > 0)
    if jobs.is_empty():
        raise InputError(f"these jobs hold no timed solve by lu or ime{_remedy(configurations)}")
    others = [n for n in configurations.swept if n not in ("size", "compute_ranks", *PROTECTION)]
    jobs = _commonest(jobs, others, notes)
    if unlike := [name for name in FOLLOWERS[:2] if name in others]:
        notes.append(f"{' and '.join(unlike)} was swept, so the jobs used may have few rank counts")
    tolerances = jobs.filter(pl.col("tolerance") > 0)["tolerance"].unique().sort()
    if tolerance and tolerance not in tolerances:
        found = ", ".join(map(str, tolerances)) or "none"
        raise InputError(f"no job has a tolerance of {tolerance}; they have {found}")
    if not tolerance and len(tolerances) > 1:
        notes.append(f"this is for a tolerance of {tolerances[0]}; --tolerance chooses another")

    plain = jobs.filter(_IS_PLAIN)
    protected = jobs.filter(pl.col("tolerance") == (tolerance or tolerances.min() or -1))
    fit: Fit = partial(Law.fit, random=np.random.default_rng(0))
    # With a shape each, noise alone would decide between them at sizes that were not measured.
    common, measured = fit(jobs, _WORK, work_terms), dict[str, Measured]()
    assert common
    for protection, (solver, _) in PROTECTIONS.items():
        own = _unprotected(jobs, notes) if protection == "none" else protected.filter(solver=solver)
        if own.is_empty():
            cause = f"no job is of {solver} with a tolerance{_remedy(configurations)}"
            notes.append(f"{protection} cannot be judged: {cause}")
        else:
            own = _commonest(own, ["disk_checkpoints"], notes)
            work = (
                fit(own, _WORK, common.shape),
                fit(plain.filter(solver=solver), _WORK, common.shape),
            )
            measured[protection] = _measure(protection, own, work, configurations, fit, notes)
    return measured


def _measure(
    protection: str,
    jobs: pl.DataFrame,
    works: Sequence[Law | None],
    configurations: Configurations,
    fit: Fit,
    notes: list[str],
) -> Measured:
    work, plain_work = works
    assert work
    seconds = "solve_seconds" if configurations.energy.column != "energy_joules" else None
    is_own = ~pl.col("node_shared").fill_null(False) | configurations.energy_is_estimate
    watts = pl.col(configurations.energy.column) / pl.col(seconds or "runtime_seconds")
    power = fit(jobs.filter(is_own), watts / pl.col("ranks"), constant_terms)
    shape = jobs["solver"][0], jobs["tolerance"][0] * (protection != "none"), _fixed_block(jobs)
    if protection == "none":
        return Measured(protection, *shape, work, None, None, None, None, power)

    recovered = jobs.filter(pl.col("recoveries") > 0)
    if len(killed := recovered.filter(fault_mode="kill")):
        recovered = killed
    elif len(recovered):
        notes.append("recoveries were measured on wiped ranks; a real death takes longer to repair")
    else:
        cause = "no job with it had a fault, so a recovery is estimated to cost an encoding"
        notes.append(f"{protection}: {cause}")
    # What LU redoes depends on its checkpoints, so the formula works that out.
    redone = pl.col("redone_seconds") if protection == "checksums" else 0
    recovery = (pl.col("recover_seconds") + redone) / pl.col("recoveries")
    encoding = fit(jobs, pl.col("encode_seconds"), share_terms)
    checkpoint = fit(jobs, pl.col("first_checkpoint_seconds"), share_terms)
    laws = encoding, checkpoint, fit(recovered, recovery, share_terms)
    return Measured(protection, *shape, work, plain_work, *laws, power)


def _unprotected(jobs: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """LU's, or else the best stand-in."""
    plain = jobs.filter(_IS_PLAIN)
    if plain.is_empty():
        notes.append("no job was unprotected, so none is estimated from a protected solve's work")
        plain = jobs.filter(pl.col("tolerance") == pl.min("tolerance"))
    return plain.filter(solver="lu") if "lu" in plain["solver"] else plain


def _commonest(jobs: pl.DataFrame, settings: Sequence[str], notes: list[str]) -> pl.DataFrame:
    groups = jobs.partition_by(settings, maintain_order=True) if settings else [jobs]
    largest = max(groups, key=len)
    if groups[1:]:
        chosen = describe(largest.row(0, named=True), settings) or USUAL_LABEL
        notes.append(f"only the jobs with {chosen} are used; --where chooses others")
    return largest


def _fixed_block(jobs: pl.DataFrame) -> int | None:
    shapes = jobs["size", "compute_ranks", "block"].unique().rows()
    chose = all(block == choose_block(size, choose_grid(ranks)) for size, ranks, block in shapes)
    return None if chose else jobs["block"].max()  # type: ignore[return-value]


def _remedy(configurations: Configurations) -> str:
    lacking = pl.col("source") == "campaign", pl.col("encode_seconds").is_null(), ~_IS_PLAIN
    is_older = len(configurations.jobs.filter(*lacking))
    return "; this dataset lacks its jobs' phases, so collect it again" if is_older else ""
