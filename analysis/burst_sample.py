"""A weighted sample of a run's bursts, for a run that has too many to hold."""

from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.burst_blocks import burst_frames
from solvemeter.analysis.bursts import has_timeline, with_ratios
from solvemeter.analysis.events import CYCLES
from solvemeter.analysis.loading import load

_SIZES = ("application", "start_seconds", "end_seconds", "seconds", CYCLES)


def sample_bursts(path: Path, most: int) -> pl.DataFrame:
    """With the columns that `load` gives, and the number of bursts that each `stands_for`.

    Half is drawn by time, so that the few long bursts that make up a run are not missed. The
    applications of a table get equal shares.
    """
    sizes = map(_sizes, burst_frames(path, _SIZES))
    totals = pl.concat(each.group_by("application").sum() for each in sizes)
    totals = totals.group_by("application").sum()
    random, drawn = np.random.default_rng(0), []
    for frame in burst_frames(path):
        both = _sizes(frame).join(totals, "application", suffix="_total", maintain_order="left")
        shares = (both["time"] / both["time_total"]).fill_nan(0) + 1 / both["count_total"]
        chances = np.minimum(1, shares.to_numpy() * most / (2 * len(totals)))
        is_drawn = random.random(len(frame)) < chances
        drawn.append(frame.filter(is_drawn).with_columns(stands_for=1 / chances[is_drawn]))
    sample = with_ratios(pl.concat(drawn).with_columns(pl.col(pl.Enum).cast(pl.String)))
    if not has_timeline(sample):
        return sample
    concurrency = pl.Series(_node_concurrency(path, sample), nan_to_null=True)
    return sample.with_columns(node_concurrency=concurrency)


def _sizes(bursts: pl.DataFrame) -> pl.DataFrame:
    times = [pl.col("end_seconds") - pl.col("start_seconds")] if has_timeline(bursts) else []
    times += [pl.col("seconds")] * ("seconds" in bursts.columns)
    times += [pl.col(CYCLES) / 1e9] * (CYCLES in bursts.columns)
    application = pl.col("application") if "application" in bursts.columns else pl.lit("")
    sized = bursts.with_columns(application=application, time=pl.coalesce(*times, 0.0), count=1.0)
    return sized["application", "time", "count"]


def _node_concurrency(path: Path, sample: pl.DataFrame) -> np.ndarray:
    """Among all of the file's bursts, not only the sample's."""
    ranks = load(path, ["ranks"]).tables["ranks"]
    node = pl.col("rank").replace_strict(ranks["rank"], ranks["node"]).alias("node")

    def by_node(bursts: pl.DataFrame) -> dict[tuple[str, ...], pl.DataFrame]:
        times = bursts.select("start_seconds", "end_seconds", node).with_row_index("row")
        return times.partition_by("node", as_dict=True)

    drawn = by_node(sample)
    busy = {name: _BusyTime(own) for name, own in drawn.items()}
    for frame in burst_frames(path, ("rank", "start_seconds", "end_seconds")):
        for name, own in by_node(frame).items():
            if name in busy:
                busy[name].add(own)
    concurrency = np.empty(len(sample))
    for name, own in drawn.items():
        concurrency[own["row"].to_numpy()] = busy[name].mean_during(own)
    return concurrency


class _BusyTime:
    """The time that a node's bursts cover, up to each start and end of those that were drawn."""

    def __init__(self, drawn: pl.DataFrame) -> None:
        self._moments = np.unique(drawn["start_seconds", "end_seconds"].to_numpy())
        # For the gap before each moment: the change in open bursts, and the time that this adds.
        self._changes, self._added_seconds = np.zeros((2, len(self._moments)))

    def add(self, bursts: pl.DataFrame) -> None:
        for column, sign in (("start_seconds", 1), ("end_seconds", -1)):
            times = bursts[column].to_numpy()
            times = times[times <= self._moments[-1]]
            gaps, count = np.searchsorted(self._moments, times), len(self._moments)
            self._changes += sign * np.bincount(gaps, minlength=count)
            self._added_seconds += sign * np.bincount(gaps, self._moments[gaps] - times, count)

    def mean_during(self, drawn: pl.DataFrame) -> np.ndarray:
        by_open = np.cumsum(self._changes)[:-1] * np.diff(self._moments)
        busy_seconds = np.append(0, np.cumsum(by_open + self._added_seconds[1:]))
        starts, ends = drawn["start_seconds", "end_seconds"].to_numpy().T
        first, last = np.searchsorted(self._moments, [starts, ends])
        lengths = np.where(ends > starts, ends - starts, np.nan)
        return (busy_seconds[last] - busy_seconds[first]) / lengths
