"""The job model's features, which are the settings known before a job runs, and test splits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import ENVIRONMENT_PREFIX, PARAMETER_PREFIX

#: The values of `--split`, each a way to choose the held-out jobs.
SPLITS = ("random", "config", "size", "ranks", "beyond")
#: The settings that every solve records.
REQUIRED = ("solver", "precision", "size", "compute_ranks", "ranks", "nodes")
#: The standard settings that a solve may leave unset.
OPTIONAL = ("tolerance", "faults", "placement", "condition", "block", "checkpoint_every")
#: Extra settings, which are features only if some training job sets them. The user's parameters and
#: environment variables are treated in the same way.
EXTRA_SETTINGS = (
    *("command", "threads", "random_faults", "fault_mode", "mtbf_seconds"),
    *("cpu_frequency_mhz", "power_cap_watts"),
    *("nrhs", "matrix", "poisson", "rtol", "protection", "copy_every", "flips"),
)
#: A job's program: its solver, or its command if it has no solver.
PROGRAM = pl.coalesce("solver", "command")
#: These are features only if they were swept. Otherwise they follow from the other settings, and a
#: user could not be asked for them.
_ONLY_IF_SWEPT = ("block", "checkpoint_every")
#: Represents an unset extra setting, such as no power cap, in the feature matrix.
_NO_LIMIT = 1e30
_TEST_FRACTION = 0.3


@dataclass(frozen=True)
class Features:
    """The features of a job model. `seen` has the training values of each, the commonest first."""

    seen: dict[str, list[Any]]

    @classmethod
    def of(cls, jobs: pl.DataFrame) -> "Features":
        """Choose the settings that a model of these jobs uses, and record the values of each.

        `block` and `checkpoint_every` are used only if they vary while all other settings agree.
        """
        others = [name for name in settings_of(jobs) if name not in _ONLY_IF_SWEPT]
        distinct = jobs.n_unique(others)
        swept = [name for name in _ONLY_IF_SWEPT if jobs.n_unique([*others, name]) > distinct]
        return cls({name: commonest_first(jobs[name]) for name in others + swept})

    def known(self, name: str) -> list[Any]:
        """Return the values that a feature had in training, leaving out None."""
        return [value for value in self.seen.get(name, ()) if value is not None]

    @property
    def scaling_features(self) -> list[str]:
        """The names of the extra features that are positive numbers, such as the CPU frequency.

        A cost formula may have a factor that is a power of each.
        """
        names = (name for name in self.seen if is_extra_setting(name) and name != "poisson")
        return [n for n in names if all(is_number(v) and v > 0 for v in self.known(n))]

    def logarithms(self, jobs: pl.DataFrame) -> dict[str, np.ndarray]:
        """Return the logarithm of each scaling feature, relative to its largest training value.

        An unset value gives 0, and is marked by a 1 in the further column "NAME unset".
        """
        columns = {}
        for name in self.scaling_features:
            columns[name] = (jobs[name] / max(self.known(name))).log().fill_null(0).to_numpy()
            columns[f"{name} unset"] = jobs[name].is_null().cast(float).to_numpy()
        return columns

    def matrix(self, jobs: pl.DataFrame) -> np.ndarray:
        """Return the jobs' features as a numeric matrix for tree models, with a row for each job.

        Text features are one-hot encoded. An unset number becomes -1, or `_NO_LIMIT` for an extra
        setting such as a power cap. A feature that no training job set has no column.
        """
        columns = []
        for name, values in self.seen.items():
            if any(isinstance(value, str) for value in values):
                columns += [jobs[name].cast(pl.String).eq_missing(value) for value in values]
            elif values != [None]:
                absent = _NO_LIMIT if is_extra_setting(name) else -1
                columns.append(jobs[name].cast(pl.Float64).fill_null(absent))
        return np.column_stack(columns).astype(float)


def commonest_first(column: pl.Series) -> list[Any]:
    """Return the distinct values of a column, the commonest first, and the lowest on a tie."""
    counts = column.alias("value").value_counts()
    return counts.sort("count", "value", descending=[True, False])["value"].to_list()


def is_number(value: Any) -> bool:
    """Return whether a setting's value is a number. True and false are not."""
    return type(value) in (int, float)


def is_extra_setting(name: str) -> bool:
    """Return whether a column is an extra setting, which is a feature only if some job sets it."""
    return name in EXTRA_SETTINGS or name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX))


def configuration_numbers(jobs: pl.DataFrame) -> np.ndarray:
    """Return the index of each job's configuration.

    Repetitions share an index, and so do jobs that differ only in the matrix's condition number.
    """
    keys = [name for name in settings_of(jobs) if name != "condition"]
    return jobs.select(pl.struct(keys).rank("dense") - 1).to_series().to_numpy()


def held_out(jobs: pl.DataFrame, split: str, seed: int) -> np.ndarray:
    """Return a mask of the jobs to test on, for one of the `SPLITS`.

    `random` holds out 30% of the jobs, and `config` 30% of the configurations. `size` and `ranks`
    hold out the jobs with the largest value. `beyond` holds out each job whose size or rank count
    is above the median of the distinct values. Raise `InputError` if that leaves no job to test on,
    or fewer than two to train on.
    """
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
        is_test = places[groups] < _TEST_FRACTION * len(places)
    if (~is_test).sum() < 2 or not is_test.any():
        raise InputError(f"--split {split} leaves too few jobs to train or test on; choose another")
    return is_test


def settings_of(jobs: pl.DataFrame) -> list[str]:
    """Return the names of the columns that hold these jobs' settings, as opposed to results."""
    further = (column.name for column in jobs if is_extra_setting(column.name) and column.count())
    has_one_rhs = "nrhs" not in jobs or not (jobs["nrhs"] != 1).any()
    return [*REQUIRED, *OPTIONAL, *sorted(n for n in further if n != "nrhs" or not has_one_rhs)]
