"""The quantities that a job model predicts: the four standard ones, and any other column."""

from typing import Literal

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.metrics import bounds_of, is_from_energy
from solvemeter.analysis.formatting import is_setting
from solvemeter.analysis.jobs.columns import resolve_column
from solvemeter.analysis.jobs.selection import TARGETS, Target
from solvemeter.analysis.models.jobs.features import settings_of
from solvemeter.errors import InputError

#: The unit of a column, by the last word of its name.
_UNITS = {"seconds": "s", "joules": "J", "watts": "W", "bytes": "B", "mhz": "MHz"}
_UNITS |= {"celsius": "°C", "rpm": "rpm", "percent": "%", "cfm": "ft³/min"}
#: The ends of the names of quantities that stay within bounds, however large a job is.
_LEVELS = ("celsius", "rpm", "percent", "cfm", "efficiency", "balance", "residual", "error")
_MIN_JOBS = 6


def target_named(name: str) -> Target:
    """Return one of the standard `TARGETS`, or else the target for the column with this name."""
    return TARGETS.get(name) or Target(name, name, _UNITS.get(name.rpartition("_")[2], ""))


def form_of(name: str) -> Literal["time", "energy", "power", "level"]:
    """Return the kind of formula that suits a target. Any other amount is fitted like a time."""
    column = target_named(name).column
    if column.endswith(_LEVELS):
        return "level"
    return (
        "energy" if column.endswith("joules") else "power" if column.endswith("watts") else "time"
    )


def limits_of(name: str) -> tuple[float, float]:
    """Return the range of values that a target can have, by its unit."""
    target = target_named(name)
    if target.unit in ("", "°C"):
        return bounds_of(target.column)
    return 0, 100 if target.unit == "%" else np.inf


def is_estimate(name: str, energy_is_estimate: bool) -> bool:
    """Return whether a target's values come from energy that was estimated and not measured."""
    return energy_is_estimate and is_from_energy(target_named(name).column)


def choose_target(text: str, jobs: pl.DataFrame) -> str:
    """Return the name of the target that a user's text refers to, or raise `InputError`."""
    if text in TARGETS:
        return text
    column = resolve_column(text, [each.name for each in jobs if each.count()])
    if is_setting(column) or column in settings_of(jobs):
        raise InputError(f"{column} is a setting, from which the model predicts; give a result")
    if not jobs[column].dtype.is_numeric():
        raise InputError(f"{column} is not a number, so it cannot be a target")
    if (count := len(with_target(jobs, column)[0])) < _MIN_JOBS:
        raise InputError(f"training needs {_MIN_JOBS} jobs with {column}, and there are {count}")
    return next((name for name, each in TARGETS.items() if each.column == column), column)


def with_target(jobs: pl.DataFrame, name: str) -> tuple[pl.DataFrame, np.ndarray]:
    """Return the jobs that have a value for the target, and those values.

    A time, energy or power of a whole job counts only if it is positive.
    """
    values = pl.col(target_named(name).column).cast(pl.Float64)
    known = jobs.filter(values > 0 if name in TARGETS else values.is_finite())
    return known, known.select(values).to_series().to_numpy()


def offset_for(values: np.ndarray) -> float:
    """Return what a model adds to a target's values, since it needs positive ones."""
    return 0.0 if values.min() > 0 else float((np.ptp(values) or 1) - values.min())
