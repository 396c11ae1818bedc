"""How many of a node's ranks compute at the same time as a burst."""

from collections.abc import Iterable

import numpy as np
import polars as pl


def node_concurrency(
    bursts: pl.DataFrame, every_burst: Iterable[pl.DataFrame], ranks: pl.DataFrame
) -> pl.Series:
    """Return the mean number of bursts that are open on its node during each of `bursts`.

    A burst counts itself. `every_burst` has all bursts of the run, in blocks, so that `bursts` may
    be a sample of a run that is too large to hold.
    """
    node = pl.col("rank").replace_strict(ranks["rank"], ranks["node"].rank("dense")).alias("node")

    def by_node(some: pl.DataFrame) -> dict[tuple[object, ...], pl.DataFrame]:
        times = some.select("start_seconds", "end_seconds", node).with_row_index("row")
        return times.partition_by("node", as_dict=True)

    asked = by_node(bursts)
    busy = {name: _BusyTime(own) for name, own in asked.items()}
    for block in every_burst:
        for name, own in by_node(block).items():
            if name in busy:
                busy[name].add(own)
    concurrency = np.empty(len(bursts))
    for name, own in asked.items():
        concurrency[own["row"].to_numpy()] = busy[name].mean_during(own)
    return pl.Series(concurrency, nan_to_null=True)


class _BusyTime:
    """The time that a node's bursts cover, up to each start and end of some of them."""

    def __init__(self, asked: pl.DataFrame) -> None:
        self._moments = np.unique(asked["start_seconds", "end_seconds"].to_numpy())
        # For the gap before each moment: the change in open bursts, and the time that this adds.
        self._changes, self._added_seconds = np.zeros((2, len(self._moments)))

    def add(self, bursts: pl.DataFrame) -> None:
        for column, sign in (("start_seconds", 1), ("end_seconds", -1)):
            times = bursts[column].to_numpy()
            times = times[times <= self._moments[-1]]
            gaps, count = np.searchsorted(self._moments, times), len(self._moments)
            self._changes += sign * np.bincount(gaps, minlength=count)
            self._added_seconds += sign * np.bincount(gaps, self._moments[gaps] - times, count)

    def mean_during(self, asked: pl.DataFrame) -> np.ndarray:
        by_open = np.cumsum(self._changes)[:-1] * np.diff(self._moments)
        busy_seconds = np.append(0, np.cumsum(by_open + self._added_seconds[1:]))
        starts, ends = asked["start_seconds", "end_seconds"].to_numpy().T
        first, last = np.searchsorted(self._moments, [starts, ends])
        lengths = np.where(ends > starts, ends - starts, np.nan)
        return (busy_seconds[last] - busy_seconds[first]) / lengths
