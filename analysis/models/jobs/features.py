"""What is known of a job before it runs, and ways to hold some jobs out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import PARAMETER, VARIABLE

SPLITS = ("random", "config", "size", "ranks", "beyond")
REQUIRED = ("solver", "precision", "size", "compute_ranks", "ranks", "nodes")
OPTIONAL = ("tolerance", "faults", "placement", "condition", "block", "checkpoint_every")
#: Features of a model only if its jobs have them. So are the user's parameters and variables.
FURTHER = (
    *("command", "threads", "random_faults", "fault_mode", "mtbf_seconds"),
    *("cpu_frequency_mhz", "power_cap_watts"),
)
#: The solver of a job, or the command of a job that has none.
PROGRAM = pl.coalesce("solver", "command")
# Unless these were swept, they only repeat the others, and a user could not be asked for them.
_ONLY_IF_SWEPT = ("block", "checkpoint_every")
_NO_LIMIT = 1e30
_TEST_SHARE = 0.3


@dataclass(frozen=True)
class Features:
    """For each feature, the values that training saw, the commonest first."""

    seen: dict[str, list[Any]]

    @classmethod
    def of(cls, jobs: pl.DataFrame) -> "Features":
        others = [name for name in settings_of(jobs) if name not in _ONLY_IF_SWEPT]
        distinct = jobs.n_unique(others)
        swept = [name for name in _ONLY_IF_SWEPT if jobs.n_unique([*others, name]) > distinct]
        return cls({name: commonest_first(jobs[name]) for name in others + swept})

    def known(self, name: str) -> list[Any]:
        return [value for value in self.seen.get(name, ()) if value is not None]

    @property
    def scales(self) -> list[str]:
        """The further features that are positive amounts, of which a cost may be a power."""
        names = filter(is_further, self.seen)
        return [n for n in names if all(is_amount(v) and v > 0 for v in self.known(n))]

    def logarithms(self, jobs: pl.DataFrame) -> dict[str, np.ndarray]:
        """Of each scale, over its largest value. Whether it is unset is a column of its own."""
        columns = {}
        for name in self.scales:
            columns[name] = (jobs[name] / max(self.known(name))).log().fill_null(0).to_numpy()
            columns[f"{name} unset"] = jobs[name].is_null().cast(float).to_numpy()
        return columns

    def matrix(self, jobs: pl.DataFrame) -> np.ndarray:
        """Text becomes one column for each value. What is absent lies beyond every real value."""
        columns = []
        for name, values in self.seen.items():
            if any(isinstance(value, str) for value in values):
                columns += [jobs[name].cast(pl.String).eq_missing(value) for value in values]
            elif values != [None]:
                absent = _NO_LIMIT if is_further(name) else -1
                columns.append(jobs[name].cast(pl.Float64).fill_null(absent))
        return np.column_stack(columns).astype(float)


def commonest_first(column: pl.Series) -> list[Any]:
    """Return the distinct values of a column, the commonest first, and the lowest on a tie."""
    counts = column.alias("value").value_counts()
    return counts.sort("count", "value", descending=[True, False])["value"].to_list()


def is_amount(value: Any) -> bool:
    """Return whether a setting's value is a number. True and false are not."""
    return type(value) in (int, float)


def is_further(name: str) -> bool:
    return name in FURTHER or name.startswith((PARAMETER, VARIABLE))


def configuration_numbers(jobs: pl.DataFrame) -> np.ndarray:
    """Repetitions, and twins that differ only in condition number, share a number."""
    keys = [name for name in settings_of(jobs) if name != "condition"]
    return jobs.select(pl.struct(keys).rank("dense") - 1).to_series().to_numpy()


def held_out(jobs: pl.DataFrame, split: str, seed: int) -> np.ndarray:
    """Which jobs are for the test. `beyond` trains on the lower half of the sizes and the ranks."""
    if split in ("size", "ranks"):
        values = jobs["size" if split == "size" else "compute_ranks"]
        is_test = (values == values.max()).fill_null(False).to_numpy()
    elif split == "beyond":
        columns = pl.col("size", "compute_ranks")
        is_above = pl.any_horizontal(columns > columns.unique().quantile(0.5, "lower"))
        is_test = jobs.select(is_above.fill_null(False)).to_series().to_numpy()
    else:
        groups = configuration_numbers(jobs) if split == "config" else np.arange(len(jobs))
        places = np.random.RandomState(seed).permutation(groups.max() + 1)
        is_test = places[groups] < _TEST_SHARE * len(places)
    if (~is_test).sum() < 2 or not is_test.any():
        raise InputError(f"--split {split} leaves too few jobs to train or test on; choose another")
    return is_test


def settings_of(jobs: pl.DataFrame) -> list[str]:
    """Return the columns that say what was asked of these jobs."""
    further = (column.name for column in jobs if is_further(column.name) and column.count())
    return [*REQUIRED, *OPTIONAL, *sorted(further)]
