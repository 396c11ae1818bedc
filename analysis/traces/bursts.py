"""Columns derived from a run's bursts: ratios of counters, and the concurrency on each node."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS

_LOADS, _STORES = "PAPI_LD_INS", "PAPI_SR_INS"

#: The ratios of counters, each as its numerator and the counters whose sum is its denominator.
RATIOS = {
    "ipc": (INSTRUCTIONS, [CYCLES]),
    "load_ratio": (_LOADS, [INSTRUCTIONS]),
    "store_ratio": (_STORES, [INSTRUCTIONS]),
    "branch_ratio": ("PAPI_BR_INS", [INSTRUCTIONS]),
    "l1_misses_per_access": ("PAPI_L1_DCM", [_LOADS, _STORES]),
    "l3_misses_per_access": ("PAPI_L3_TCM", [_LOADS, _STORES]),
    "l1_misses_per_instruction": ("PAPI_L1_DCM", [INSTRUCTIONS]),
    "l3_misses_per_instruction": ("PAPI_L3_TCM", [INSTRUCTIONS]),
}


def with_derived_columns(bursts: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """Add the counter ratios, such as `ipc`, and `node_concurrency` to all of a run's bursts.

    `ranks` gives each rank's node. Bursts without start times get only the ratios.
    """
    if bursts.is_empty():
        return bursts
    bursts = with_ratios(bursts)
    if not has_timeline(bursts):
        return bursts
    return bursts.with_columns(node_concurrency=node_concurrency(bursts, [bursts], ranks))


def with_ratios(bursts: pl.DataFrame) -> pl.DataFrame:
    """Add a column for each ratio of counters, such as `ipc`. A missing counter gives null."""

    def ratio(counter: str, others: list[str]) -> pl.Expr:
        if not {counter, *others} <= set(bursts.columns):
            return pl.lit(None, pl.Float64)
        total = pl.sum_horizontal(others, ignore_nulls=False)
        return pl.when(total > 0).then(pl.col(counter) / total)

    return bursts.with_columns(**{name: ratio(*terms) for name, terms in RATIOS.items()})


def has_timeline(bursts: pl.DataFrame) -> bool:
    """Return whether the bursts have ranks and start times.

    Bursts imported from a table of counters have neither, and supply their own `node_concurrency`.
    """
    return "start_seconds" in bursts.columns


def node_concurrency(
    bursts: pl.DataFrame, every_burst: Iterable[pl.DataFrame], ranks: pl.DataFrame
) -> pl.Series:
    """Return the mean number of bursts in progress on the same node during each of `bursts`.

    A burst counts itself. `every_burst` yields all bursts of the run in blocks, so `bursts` may be
    a sample of a run that is too large for memory. `ranks` gives each rank's node. A burst of zero
    length gets null.
    """
    node = pl.col("rank").replace_strict(ranks["rank"], ranks["node"].rank("dense")).alias("node")

    def by_node(some: pl.DataFrame) -> dict[tuple[object, ...], pl.DataFrame]:
        times = some.select("start_seconds", "end_seconds", node).with_row_index("row")
        return times.partition_by("node", as_dict=True)

    queried = by_node(bursts)
    busy = {name: _BusyTime(own) for name, own in queried.items()}
    for block in every_burst:
        for name, own in by_node(block).items():
            if name in busy:
                busy[name].add(own)
    concurrency = np.empty(len(bursts))
    for name, own in queried.items():
        concurrency[own["row"].to_numpy()] = busy[name].mean_during(own)
    return pl.Series(concurrency, nan_to_null=True)


class _BusyTime:
    """An accumulator of the total time of one node's bursts, as a function of time.

    The total is kept only at the starts and ends of the `queried` bursts, so that memory stays
    small.
    """

    def __init__(self, queried: pl.DataFrame) -> None:
        self._moments = np.unique(queried["start_seconds", "end_seconds"].to_numpy())
        # For the gap before each moment: the change in open bursts, and the time that this adds.
        self._changes, self._added_seconds = np.zeros((2, len(self._moments)))

    def add(self, bursts: pl.DataFrame) -> None:
        """Add a block of the node's bursts to the totals."""
        for column, sign in (("start_seconds", 1), ("end_seconds", -1)):
            times = bursts[column].to_numpy()
            times = times[times <= self._moments[-1]]
            gaps, count = np.searchsorted(self._moments, times), len(self._moments)
            self._changes += sign * np.bincount(gaps, minlength=count)
            self._added_seconds += sign * np.bincount(gaps, self._moments[gaps] - times, count)

    def mean_during(self, queried: pl.DataFrame) -> np.ndarray:
        """Return the mean number of bursts in progress during each of the `queried` bursts.

        They must be among those given to the constructor. A burst of zero length gets NaN.
        """
        by_open = np.cumsum(self._changes)[:-1] * np.diff(self._moments)
        busy_seconds = np.append(0, np.cumsum(by_open + self._added_seconds[1:]))
        starts, ends = queried["start_seconds", "end_seconds"].to_numpy().T
        first, last = np.searchsorted(self._moments, [starts, ends])
        lengths = np.where(ends > starts, ends - starts, np.nan)
        return (busy_seconds[last] - busy_seconds[first]) / lengths
