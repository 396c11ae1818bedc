"""What is known of a job before it runs, and ways to hold some jobs out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from solvemeter.errors import InputError

SPLITS = ("random", "config", "size", "ranks")
REQUIRED = ("solver", "precision", "size", "compute_ranks", "ranks", "nodes")
OPTIONAL = ("tolerance", "faults", "placement", "condition", "block", "checkpoint_every")
#: Settings that the model does not allow for, so that it is trained on jobs that agree in them.
NOT_FEATURES = (
    *("blas_threads", "disk_checkpoints", "grid", "random_faults", "fault_mode", "mtbf_seconds"),
    *("cpu_frequency_mhz", "power_cap_watts", "environment"),
)
# Unless these were swept, they only repeat the others, and a user could not be asked for them.
_ONLY_IF_SWEPT = ("block", "checkpoint_every")
_TEST_SHARE = 0.3


@dataclass(frozen=True)
class Features:
    """For each feature, the values that training saw, the commonest first."""

    seen: dict[str, list[Any]]

    @classmethod
    def of(cls, jobs: pl.DataFrame) -> "Features":
        others = [name for name in (*REQUIRED, *OPTIONAL) if name not in _ONLY_IF_SWEPT]
        distinct = jobs.n_unique(others)
        swept = [name for name in _ONLY_IF_SWEPT if jobs.n_unique([*others, name]) > distinct]
        counts = (jobs[name].value_counts() for name in others + swept)
        counts = (each.sort("count", each.columns[0], descending=[True, False]) for each in counts)
        return cls({frame.columns[0]: frame.to_series().to_list() for frame in counts})

    def matrix(self, jobs: pl.DataFrame) -> np.ndarray:
        """Text becomes one column for each value. What is absent is -1, below every real value."""
        columns = []
        for name, values in self.seen.items():
            if any(isinstance(value, str) for value in values):
                columns += [jobs[name].eq_missing(value) for value in values]
            elif values != [None]:
                columns.append(jobs[name].cast(pl.Float64).fill_null(-1))
        return np.column_stack(columns).astype(float)


def configuration_numbers(jobs: pl.DataFrame) -> np.ndarray:
    """Repetitions, and twins that differ only in condition number, share a number."""
    keys = [name for name in (*REQUIRED, *OPTIONAL) if name != "condition"]
    return jobs.select(pl.struct(keys).rank("dense") - 1).to_series().to_numpy()


def held_out(jobs: pl.DataFrame, split: str, seed: int) -> np.ndarray:
    """Which jobs are for the test."""
    if split in ("size", "ranks"):
        values = jobs["size" if split == "size" else "compute_ranks"].to_numpy()
        is_test = values == values.max()
    else:
        groups = configuration_numbers(jobs) if split == "config" else np.arange(len(jobs))
        places = np.random.RandomState(seed).permutation(groups.max() + 1)
        is_test = places[groups] < _TEST_SHARE * len(places)
    if (~is_test).sum() < 2:
        raise InputError(f"--split {split} leaves too few jobs to train on; choose another")
    return is_test
