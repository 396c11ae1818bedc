"""Which jobs speak for each protection. They agree in every setting but size and ranks."""

from collections.abc import Sequence

import polars as pl

from solvemeter.analysis.comparison.configurations import (
    ADDED_SECONDS,
    USUAL_LABEL,
    Configurations,
    describe,
)
from solvemeter.analysis.comparison.paired import IS_FAULT_FREE, PROTECTION
from solvemeter.errors import InputError

SOLVERS = {"none": "lu", "checkpoints": "lu", "checksums": "ime"}
_IS_PLAIN = (pl.col("tolerance") == 0) & IS_FAULT_FREE & ~pl.col("disk_checkpoints")
#: A solve's time without all that protection and faults added.
WORK_SECONDS = pl.col("solve_seconds") - pl.when(_IS_PLAIN).then(0).otherwise(ADDED_SECONDS)


def jobs_by_protection(
    configurations: Configurations, tolerance: int | None, notes: list[str]
) -> dict[str, pl.DataFrame]:
    """For those that have any, "none" first. Raises `InputError` if no job is of use."""
    jobs = configurations.jobs.filter(pl.col("solver").is_in(["lu", "ime"]), WORK_SECONDS > 0)
    if jobs.is_empty():
        raise InputError(f"these jobs hold no timed solve by lu or ime{_remedy(configurations)}")
    others = [n for n in configurations.swept if n not in ("size", "compute_ranks", *PROTECTION)]
    jobs = _commonest(jobs, others, notes)
    protected, found = _protected(jobs, tolerance, notes), {}
    for protection, solver in SOLVERS.items():
        own = _unprotected(jobs, notes) if protection == "none" else protected.filter(solver=solver)
        if len(own):
            found[protection] = _commonest(own, ["disk_checkpoints"], notes)
        else:
            cause = f"no job of {solver} with a tolerance is of use{_remedy(configurations)}"
            notes.append(f"{protection} cannot be judged: {cause}")
    return found


def _protected(jobs: pl.DataFrame, tolerance: int | None, notes: list[str]) -> pl.DataFrame:
    jobs = jobs.filter(pl.col("tolerance") > 0)
    tolerances = jobs["tolerance"].unique().sort()
    if tolerance and tolerance not in tolerances:
        found = ", ".join(map(str, tolerances)) or "none"
        raise InputError(f"no job has a tolerance of {tolerance}; they have {found}")
    if not tolerance and len(tolerances) > 1:
        notes.append(f"this is for a tolerance of {tolerances[0]}; --tolerance chooses another")
    return jobs.filter(pl.col("tolerance") == (tolerance or pl.min("tolerance")))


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


def _remedy(configurations: Configurations) -> str:
    lacking = pl.col("source") == "campaign", pl.col("encode_seconds").is_null(), ~_IS_PLAIN
    is_older = len(configurations.jobs.filter(*lacking))
    return "; this dataset lacks its jobs' phases, so collect it again" if is_older else ""
