"""Data frames to and from the tables of a dataset. Null in a frame is NaN or "" on disk."""

from collections.abc import Collection

import h5py
import numpy as np
import polars as pl

from solvemeter.harness.storage.hdf5 import NewFile, Table, label_units, read_column

_TYPES = {"text": pl.String, "count": pl.Int64, "real": pl.Float64, "flag": pl.Boolean}
_SLICE_ROWS, _CHUNK_ROWS = 500_000, 20_000
# Up to this length, text is stored at a fixed width, which is many times quicker.
_LONGEST_FIXED_BYTES = 64


def write_frame(parent: NewFile, name: str, frame: pl.DataFrame) -> None:
    """A column that is missing everywhere is left out."""
    group = parent.create_group(name, track_order=True)
    for column in frame.iter_columns():
        if column.null_count() == len(column):
            continue
        kind = _kind_of(column.dtype)
        dtype = _stored_type(column, kind)
        checked = {"chunks": (min(len(column), _CHUNK_ROWS),), "fletcher32": True}
        dataset = group.create_dataset(
            column.name, (len(column),), dtype, **({} if dtype.kind == "O" else checked)
        )
        dataset.attrs["kind"] = kind
        label_units(dataset, column.name)
        for start in range(0, len(column), _SLICE_ROWS):
            part = column.slice(start, _SLICE_ROWS)
            is_text = kind == "text"
            values = _encoded(part, dataset.dtype) if is_text else part.cast(float).to_numpy()
            dataset[start : start + len(part)] = values.astype(dataset.dtype)
            parent.sink.require_sound()


def read_frame(group: h5py.Group, columns: Collection[str] | None = None) -> pl.DataFrame:
    names = (name for name in group if columns is None or name in columns)
    return pl.DataFrame({name: _read_series(group[name]) for name in names})


def frame_of(table: Table) -> pl.DataFrame:
    """Turn a table of a run's file into a data frame."""
    return pl.DataFrame({column: series_of(values) for column, values in table.items()})


def series_of(values: np.ndarray) -> pl.Series:
    if values.dtype == object:
        return pl.Series(values.tolist(), dtype=pl.String).replace("", None)
    return pl.Series(values, nan_to_null=True)


def _read_series(dataset: h5py.Dataset) -> pl.Series:
    if dataset.dtype.kind == "S":
        starts = range(0, len(dataset), _SLICE_ROWS)
        parts = (pl.Series(dataset[i : i + _SLICE_ROWS].tolist(), dtype=pl.Binary) for i in starts)
        return pl.concat([part.cast(pl.String).replace("", None) for part in parts])
    series = series_of(read_column(dataset.id))
    return series.cast(_TYPES[dataset.attrs["kind"]]) if "kind" in dataset.attrs else series


def _encoded(column: pl.Series, dtype: np.dtype[np.generic]) -> np.ndarray:
    if _is_coded(column):  # Each name is encoded once.
        names = column.drop_nulls().unique()
        encoded = _encoded(names.cast(pl.String).extend_constant(None, 1), dtype).astype(dtype)
        codes = names.to_physical().to_numpy()
        places = np.full(int(codes.max(initial=0)) + 2, len(names))
        places[codes] = np.arange(len(names))
        return encoded[places[column.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()]]
    text = column.cast(pl.String).fill_null("").str.replace_all("\0", "", literal=True)
    if dtype.kind == "S":
        packed = text.str.pad_end(dtype.itemsize, "\0").str.join().cast(pl.Binary).item()
        if len(packed) == len(text) * dtype.itemsize:
            return np.frombuffer(packed, dtype)  # All ASCII: no Python object for each row.
    return text.cast(pl.Binary).to_numpy()


def _is_coded(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.Categorical | pl.Enum)


def _kind_of(dtype: pl.DataType) -> str:
    if dtype == pl.Boolean:
        return "flag"
    return "count" if dtype.is_integer() else "real" if dtype.is_float() else "text"


def _stored_type(column: pl.Series, kind: str) -> np.dtype[np.generic]:
    if kind == "text":
        names = column.unique() if _is_coded(column) else column
        longest = names.cast(pl.String).str.len_bytes().clip(1).to_frame().max().item()
        return h5py.string_dtype(length=longest if longest <= _LONGEST_FIXED_BYTES else None)
    if kind == "real" or column.has_nulls():
        return np.dtype(np.float64)
    is_wide = kind == "count" and column.abs().gt(2**31 - 1).any()
    return np.dtype(np.int8 if kind == "flag" else np.int64 if is_wide else np.int32)
