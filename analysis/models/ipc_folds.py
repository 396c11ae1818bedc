"""Ways to hold bursts out whole. Neighbours are near copies, so none splits rows at random."""

from collections.abc import Iterator

import numpy as np
import polars as pl

FOLDS = 4
#: The bursts to train on, and those to test on.
Split = tuple[pl.DataFrame, pl.DataFrame]


def by_column(bursts: pl.DataFrame, column: str, most: int) -> np.ndarray:
    """A fold for each trace or application. Beyond `most`, they share folds."""
    return (bursts[column].rank("dense").to_numpy() - 1) % most


def within_applications(bursts: pl.DataFrame) -> np.ndarray:
    """Each fold has whole traces of every application, or a stretch of one with a single trace."""
    trace = pl.col("trace")
    stretch = pl.int_range(pl.len()) * FOLDS // pl.len()
    part = pl.when(trace.n_unique() > 1).then(trace.rank("dense")).otherwise(stretch)
    fold = (part.over("application") + pl.col("application").rank("dense")) % FOLDS
    return bursts.select(fold).to_series().to_numpy()


def splits(bursts: pl.DataFrame, folds: np.ndarray) -> Iterator[Split]:
    """The bursts to train on and those to test on, for each fold that leaves both."""
    for fold in np.unique(folds):
        if not (is_test := folds == fold).all():
            yield bursts.filter(~is_test), bursts.filter(is_test)
