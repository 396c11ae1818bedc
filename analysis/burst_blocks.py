"""A run's bursts as data frames, a block at a time, so that memory does not grow with the run."""

from collections.abc import Collection, Iterator
from pathlib import Path

import h5py
import numpy as np
import polars as pl

from solvemeter.analysis.jobs.frames import series_of
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import read_bursts_in_blocks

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
