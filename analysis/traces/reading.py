"""Reading a run's bursts with bounded memory: in blocks, in time order, or as a weighted sample.

The file stores the bursts rank by rank, and may have more of them than fit in memory.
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
from solvemeter.harness.storage.run_file import read_in_blocks, read_run

_TIMELINE_COLUMNS = ("rank", "thread", "start_seconds", "end_seconds", "call", "call_seconds")

#: The approximate number of bursts and other rows that are put in time order together.
WINDOW_BURSTS = 100_000
_PROBES_PER_WINDOW = 100
_STARTS = {"bursts": "start_seconds", "messages": "send_seconds", "thread_work": "start_seconds"}

_WEIGHT_COLUMNS = ("application", "start_seconds", "end_seconds", "seconds", CYCLES)


def burst_frames(path: Path, columns: Collection[str] | None = None) -> Iterator[pl.DataFrame]:
    """Yield a run's bursts as data frames, one block at a time, with all or only the named columns.

    A named column that the file lacks is left out. HDF5 enumerations become Polars enums.
    """
    return table_frames(path, "bursts", columns)


def table_frames(
    path: Path, table: str, columns: Collection[str] | None = None
) -> Iterator[pl.DataFrame]:
    """Yield any table of a run as data frames, as `burst_frames` does the bursts."""
    for block in read_in_blocks(path, table, columns):
        yield pl.DataFrame({name: _series(values) for name, values in block.items()})


def timeline_frames(
    path: Path, further: Collection[str], end_seconds: float = 0
) -> Iterator[pl.DataFrame]:
    """Yield a run's bursts in blocks, with the columns of a timeline and those in `further`.

    The columns `thread` and `call_seconds` are filled in if the file lacks them, as an imported
    trace may. A call is then taken to last until its rank's next burst. Each thread's bursts stay
    in order. A thread's last call lasts until `end_seconds` if it never returned.
    """
    last_bursts = None
    for frame in burst_frames(path, {*_TIMELINE_COLUMNS, *further}):
        frame = frame if "thread" in frame.columns else frame.with_columns(thread=0)
        if "call_seconds" in frame.columns:
            is_last = pl.struct("rank", "thread").is_last_distinct()
            rest = (end_seconds - pl.col("end_seconds")).clip(0) * is_last if end_seconds else 0
            yield frame.with_columns(pl.col("call_seconds").fill_null(rest))
            continue
        frame = frame if last_bursts is None else pl.concat([last_bursts, frame])
        following = pl.col("start_seconds").shift(-1).over("rank", order_by="start_seconds")
        frame = frame.with_columns(call_seconds=following - pl.col("end_seconds"))
        last_bursts = frame.filter(pl.col("call_seconds").is_null()).drop("call_seconds")
        yield frame.drop_nulls("call_seconds")
    if last_bursts is not None:
        yield last_bursts.with_columns(call_seconds=0.0)


def in_nanoseconds(seconds: pl.Expr) -> pl.Expr:
    """Convert times on a run's clock to whole nanoseconds. One before the clock's origin is 0."""
    return (seconds * 1e9).round().cast(pl.Int64).clip(0)


def window_edges_seconds(path: Path) -> np.ndarray:
    """Return the times that divide a run into windows of about `WINDOW_BURSTS` rows each.

    The rows are bursts, messages and intervals of threads' work. The run's start and end are not
    among the times, so the array is empty for a short run.
    """
    step = max(WINDOW_BURSTS // _PROBES_PER_WINDOW, 1)
    random = np.random.default_rng(0)  # A fixed stride could alias with the ranks' steps.
    blocks = ((name, read_in_blocks(path, table, [name])) for table, name in _STARTS.items())
    starts = (block[name] for name, of_table in blocks for block in of_table)
    probes = np.concatenate([random.choice(each, -(-len(each) // step)) for each in starts])
    probes = probes[np.isfinite(probes)]
    return np.unique(np.sort(probes)[_PROBES_PER_WINDOW::_PROBES_PER_WINDOW])


def in_windows(
    frames: Iterable[pl.DataFrame], column: str, edges: np.ndarray, folder: Path
) -> Iterator[pl.DataFrame | None]:
    """Regroup frames by a column, and yield each window's rows in turn, or None if it has none.

    `edges` separates the windows, and a value at an edge belongs to the later one. Within a window
    the rows keep their order. All rows are first buffered in an unnamed temporary file in `folder`.
    """
    places: list[list[tuple[int, int]]] = [[] for _ in range(len(edges) + 1)]
    with tempfile.TemporaryFile(dir=folder) as spill:
        for frame in frames:
            windows = np.searchsorted(edges, frame[column].to_numpy(), "right")
            parts = frame.with_columns(window=windows).partition_by("window", as_dict=True)
            for (window,), part in parts.items():
                part.drop("window").write_ipc_stream(content := io.BytesIO(), compression="lz4")
                places[window].append((spill.tell(), spill.write(content.getbuffer())))

        def read(offset: int, size: int) -> pl.DataFrame:
            spill.seek(offset)
            return pl.read_ipc_stream(spill.read(size))

        for of_window in places:
            yield pl.concat(read(*place) for place in of_window) if of_window else None


def sample_bursts(path: Path, max_bursts: int) -> pl.DataFrame:
    """Return a weighted random sample of a run's bursts, of about `max_bursts` at most.

    The sample has the columns that `load` gives, and `stands_for`, the number of bursts that each
    row represents. Half of it is drawn in proportion to duration, so that the few long bursts that
    dominate a run are not missed. Each application in a table of counters gets an equal part of the
    sample.
    """
    sizes = map(_sampling_weights, burst_frames(path, _WEIGHT_COLUMNS))
    totals = pl.concat(each.group_by("application").sum() for each in sizes)
    totals = totals.group_by("application").sum()
    random, drawn = np.random.default_rng(0), []
    for frame in burst_frames(path):
        both = _sampling_weights(frame).join(
            totals, "application", suffix="_total", maintain_order="left"
        )
        fractions = (both["time"] / both["time_total"]).fill_nan(0) + 1 / both["count_total"]
        chances = np.minimum(1, fractions.to_numpy() * max_bursts / (2 * len(totals)))
        is_drawn = random.random(len(frame)) < chances
        drawn.append(frame.filter(is_drawn).with_columns(stands_for=1 / chances[is_drawn]))
    sample = with_ratios(pl.concat(drawn).with_columns(pl.col(pl.Enum).cast(pl.String)))
    if not has_timeline(sample):
        return sample
    every_burst = burst_frames(path, ("rank", "start_seconds", "end_seconds"))
    ranks = frame_of(read_run(path, ["ranks"]).tables["ranks"])
    concurrency = node_concurrency(sample, every_burst, ranks)
    return sample.with_columns(node_concurrency=concurrency)


def _series(values: np.ndarray) -> pl.Series:
    if values.dtype.kind != "b" and h5py.check_enum_dtype(values.dtype):
        names = enum_names(values)
        return pl.Series(names, dtype=pl.Enum(names)).gather(values.astype(np.uint32))
    if h5py.check_string_dtype(values.dtype):
        return pl.Series(values.tolist(), dtype=pl.Binary).cast(pl.String).replace("", None)
    return series_of(values)


def _sampling_weights(bursts: pl.DataFrame) -> pl.DataFrame:
    """Return each burst's application and two sampling weights: `time`, and a `count` of 1."""
    times = [pl.col("end_seconds") - pl.col("start_seconds")] if has_timeline(bursts) else []
    times += [pl.col("seconds")] * ("seconds" in bursts.columns)
    times += [pl.col(CYCLES) / 1e9] * (CYCLES in bursts.columns)
    application = pl.col("application") if "application" in bursts.columns else pl.lit("")
    sized = bursts.with_columns(application=application, time=pl.coalesce(*times, 0.0), count=1.0)
    return sized["application", "time", "count"]
