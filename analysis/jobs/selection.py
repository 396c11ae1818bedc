"""Which jobs a statistic or a model rests on. What is left out is always said."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.jobs.schema import SUCCEEDED, count_values, with_columns_present

#: The study's unrecovered jobs ran to their end, so their time and energy are those of a solve.
RAN_TO_THE_END = (*SUCCEEDED, "unrecovered")


@dataclass(frozen=True)
class Target:
    column: str
    title: str
    unit: str


TARGETS = {
    "energy": Target("energy_joules", "Energy", "J"),
    "runtime": Target("runtime_seconds", "Runtime", "s"),
    "mean_power": Target("mean_power_watts", "Mean power", "W"),
    "peak_power": Target("peak_power_watts", "Peak power", "W"),
}


@dataclass(frozen=True)
class Selection:
    """The energy of `jobs` is all measured, or all estimated."""

    jobs: pl.DataFrame
    energy_is_estimate: bool
    notes: list[str]


def select_jobs(jobs: pl.DataFrame, statuses: Collection[str]) -> Selection:
    jobs = with_columns_present(
        jobs, "energy_measured", *(target.column for target in TARGETS.values())
    )
    is_wanted = pl.col("status").is_in(list(statuses))
    used, others = jobs.filter(is_wanted), jobs.filter(~is_wanted)
    notes = [f"jobs used: {count_values(used['status']) or 'none'}"]
    notes += [f"jobs left out: {count_values(others['status'])}"] * (not others.is_empty())

    is_estimate = pl.col("energy_joules").is_not_null() & ~pl.col("energy_measured").fill_null(
        False
    )
    estimates = used.select(is_estimate.sum()).item()
    only_estimates = 0 < estimates == used["energy_joules"].count()
    if only_estimates:
        notes.append("all energy is an estimate from CPU time: no job had a meter")
    elif estimates:
        notes.append(f"jobs whose energy is only an estimate, left out of energy: {estimates:,}")
        used = used.with_columns(energy_joules=pl.when(~is_estimate).then("energy_joules"))
    return Selection(used, only_estimates, notes)
