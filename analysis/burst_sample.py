"""A weighted sample of a run's bursts, for a run that has too many to hold."""

from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.burst_blocks import burst_frames
from solvemeter.analysis.bursts import has_timeline, with_ratios
from solvemeter.analysis.concurrency import node_concurrency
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
    every_burst = burst_frames(path, ("rank", "start_seconds", "end_seconds"))
    concurrency = node_concurrency(sample, every_burst, load(path, ["ranks"]).tables["ranks"])
    return sample.with_columns(node_concurrency=concurrency)


def _sizes(bursts: pl.DataFrame) -> pl.DataFrame:
    times = [pl.col("end_seconds") - pl.col("start_seconds")] if has_timeline(bursts) else []
    times += [pl.col("seconds")] * ("seconds" in bursts.columns)
    times += [pl.col(CYCLES) / 1e9] * (CYCLES in bursts.columns)
    application = pl.col("application") if "application" in bursts.columns else pl.lit("")
    sized = bursts.with_columns(application=application, time=pl.coalesce(*times, 0.0), count=1.0)
    return sized["application", "time", "count"]
