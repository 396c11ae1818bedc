"""A weighted sample of a run's bursts, for a run that has too many to hold.

A run's bursts in the order of time, though the file has them rank by rank.

A run's bursts as data frames, a block at a time, so that memory does not grow with the run.
"""

import io
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import h5py
import numpy as np
import polars as pl

from solvemeter.analysis.jobs.dataset import frame_of, series_of
from solvemeter.analysis.traces.bursts import has_timeline, node_concurrency, with_ratios
from solvemeter.analysis.traces.events import CYCLES
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import read_bursts_in_blocks, read_run

_TIMELINE = ("rank", "thread", "start_seconds", "end_seconds", "call", "call_seconds")


def burst_frames(path: Path, columns: Collection[str] | None = None) -> Iterator[pl.DataFrame]:
    """With those of the columns that it has. Enumerations become Polars' own."""
    for block in read_bursts_in_blocks(path, columns):
        yield pl.DataFrame({name: _series(values) for name, values in block.items()})


def timeline_frames(path: Path, further: Collection[str]) -> Iterator[pl.DataFrame]:
    """Also with `thread` and `call_seconds`, which an imported trace or an earlier release lacks.

    There, a call lasts until its rank's next burst. Each thread's bursts stay in their order.
    """
    lasts = None
    for frame in burst_frames(path, {*_TIMELINE, *further}):
        frame = frame if "thread" in frame.columns else frame.with_columns(thread=0)
        if "call_seconds" in frame.columns:
            yield frame.with_columns(pl.col("call_seconds").fill_null(0))
            continue
        frame = frame if lasts is None else pl.concat([lasts, frame])
        following = pl.col("start_seconds").shift(-1).over("rank", order_by="start_seconds")
        frame = frame.with_columns(call_seconds=following - pl.col("end_seconds"))
        lasts = frame.filter(pl.col("call_seconds").is_null()).drop("call_seconds")
        yield frame.drop_nulls("call_seconds")
    if lasts is not None:
        yield lasts.with_columns(call_seconds=0.0)


def _series(values: np.ndarray) -> pl.Series:
    if values.dtype.kind != "b" and h5py.check_enum_dtype(values.dtype):
        names = enum_names(values)
        return pl.Series(names, dtype=pl.Enum(names)).gather(values.astype(np.uint32))
    if h5py.check_string_dtype(values.dtype):
        return pl.Series(values.tolist(), dtype=pl.Binary).cast(pl.String).replace("", None)
    return series_of(values)


WINDOW_BURSTS = 100_000
_PROBES_PER_WINDOW = 100


def window_edges_seconds(path: Path) -> np.ndarray:
    """Between stretches of time in which about equally many bursts start."""
    step = max(WINDOW_BURSTS // _PROBES_PER_WINDOW, 1)
    random = np.random.default_rng(0)  # A fixed stride could keep pace with the ranks' steps.
    starts = (frame["start_seconds"].to_numpy() for frame in burst_frames(path, ["start_seconds"]))
    probes = np.concatenate([random.choice(each, -(-len(each) // step)) for each in starts])
    return np.unique(np.sort(probes)[_PROBES_PER_WINDOW::_PROBES_PER_WINDOW])


def in_windows(
    frames: Iterable[pl.DataFrame], edges_seconds: np.ndarray, folder: Path
) -> Iterator[pl.DataFrame]:
    """The bursts that start in each window, in turn. They wait in a nameless file in `folder`."""
    places: list[list[tuple[int, int]]] = [[] for _ in range(len(edges_seconds) + 1)]
    with tempfile.TemporaryFile(dir=folder) as spill:
        for frame in frames:
            windows = np.searchsorted(edges_seconds, frame["start_seconds"].to_numpy(), "right")
            parts = frame.with_columns(window=windows).partition_by("window", as_dict=True)
            for (window,), part in parts.items():
                part.drop("window").write_ipc_stream(content := io.BytesIO(), compression="lz4")
                places[window].append((spill.tell(), spill.write(content.getbuffer())))

        def read(offset: int, size: int) -> pl.DataFrame:
            spill.seek(offset)
            return pl.read_ipc_stream(spill.read(size))

        for of_window in filter(None, places):
            yield pl.concat(read(*place) for place in of_window)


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
    ranks = frame_of(read_run(path, ["ranks"]).tables["ranks"])
    concurrency = node_concurrency(sample, every_burst, ranks)
    return sample.with_columns(node_concurrency=concurrency)


def _sizes(bursts: pl.DataFrame) -> pl.DataFrame:
    times = [pl.col("end_seconds") - pl.col("start_seconds")] if has_timeline(bursts) else []
    times += [pl.col("seconds")] * ("seconds" in bursts.columns)
    times += [pl.col(CYCLES) / 1e9] * (CYCLES in bursts.columns)
    application = pl.col("application") if "application" in bursts.columns else pl.lit("")
    sized = bursts.with_columns(application=application, time=pl.coalesce(*times, 0.0), count=1.0)
    return sized["application", "time", "count"]
