"""The building blocks of every file: attributes, and tables with one dataset for each column."""

import math
import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import msgspec
import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from solvemeter.errors import INPUT_ERRORS, HarnessError
from solvemeter.harness.records.result import About, InputAccount
from solvemeter.harness.storage import checksums
from solvemeter.harness.storage.checksums import Sink
from solvemeter.harness.storage.output import spools_of
from solvemeter.hdf5_files import open_for_reading, reopen_if_open_here
from solvemeter.locks import is_locked

RUN_FORMAT, DATASET_FORMAT = "solvemeter-run", "solvemeter-dataset"
FORMAT_VERSIONS = {RUN_FORMAT: 1, DATASET_FORMAT: 1}
#: About what the smallest file of each kind takes.
LEAST_DATASET_BYTES, LEAST_MEASUREMENT_BYTES, LEAST_SOLVE_BYTES = 24_000, 96_000, 192_000

Table = dict[str, NDArray[Any]]

_UNITS = {"seconds": "s", "joules": "J", "watts": "W", "bytes": "B", "gflops": "Gflop/s"}
_LEAST_CHUNK_ROWS, _MOST_CHUNK_ROWS = 16, 16384
_BLOCK_ROWS = 2**18
# Each column keeps this much of its chunks in memory. Rows are only appended, so one would do.
_CACHE_BYTES = 2**19
# HDF5 1.8 reads these structures, and they are the first that have checksums.
_STRUCTURES = "v108", "v108"
# What the libraries raise on nonsense in a file that has no seal.
_SYMPTOMS = (OSError, LookupError, RuntimeError, TypeError, ValueError, msgspec.ValidationError)


class NewFile(h5py.File):  # type: ignore[misc]
    def __init__(self, sink: Sink) -> None:
        super().__init__(sink, "w", libver=_STRUCTURES, track_order=True, rdcc_nbytes=_CACHE_BYTES)
        self.sink = sink


@contextmanager
def create_file(path: Path, file_format: str) -> Iterator[NewFile]:
    """`path` is the draft of an `Output`. A failure to write is raised when the block ends."""
    with Sink(path) as sink, ExitStack() as on_error:
        on_error.callback(path.unlink, missing_ok=True)
        with NewFile(sink) as file:
            file.attrs.update(format=file_format, format_version=FORMAT_VERSIONS[file_format])
            yield file
        sink.seal()
        on_error.pop_all()


@contextmanager
def open_file(path: Path, *file_formats: str) -> Iterator[h5py.File]:
    """Open one of our files for reading. Raises `HarnessError`, also for damage found later."""
    if not path.is_file():
        remedy = f"; a job has left its spool, so run: solvemeter recover {shlex.quote(str(path))}"
        raise HarnessError(f"there is no file {path}{remedy if spools_of(path) else ''}")
    try:
        _require_intact(path)
        file = open_for_reading(path)
    except OSError as error:
        if error.errno:  # The operating system refused, so nothing is known of the content.
            raise HarnessError(f"cannot read {path}: {os.strerror(error.errno)}") from None
        raise HarnessError(_why_unreadable(path)) from None
    try:
        with file:
            _require_format(path, file, file_formats)
            yield file
    except INPUT_ERRORS:
        raise
    except _SYMPTOMS as error:
        raise HarnessError(f"{path} is damaged: {error}") from None


def _require_intact(path: Path) -> None:
    """Check the seal, unless this process is editing the file, which overwrites the seal."""
    if not checksums.is_broken(path):
        return
    if (file := reopen_if_open_here(path)) is not None:
        with file:
            if file.mode == "r+":
                return
    if is_locked(path):
        raise HarnessError(_why_unreadable(path))
    raise HarnessError(f"{path} is damaged: its checksums do not match; restore a copy")


def _why_unreadable(path: Path) -> str:
    if is_locked(path):
        return f"another program has {path} open for writing; close it there first"
    return f"{path} is damaged, or is not an HDF5 file"


def _require_format(path: Path, file: h5py.File, file_formats: Sequence[str]) -> None:
    found = str(file.attrs.get("format"))
    if found not in FORMAT_VERSIONS:
        raise HarnessError(f"{path} was not written by solvemeter")
    if found not in file_formats:
        raise HarnessError(f"{path} is a {found} file; this needs {' or '.join(file_formats)}")
    if file.attrs["format_version"] > FORMAT_VERSIONS[found]:
        raise HarnessError(f"{path} is from a newer solvemeter; upgrade to read it")


def write_attributes(parent: h5py.Group, name: str, values: Mapping[str, Any]) -> None:
    """A group of attributes. What is unknown is an empty attribute; a mapping is a subgroup."""
    group = parent[name] if name in parent else parent.create_group(name, track_order=True)
    for key, value in zip(map(storable, values), values.values(), strict=True):
        if isinstance(value, Mapping):
            write_attributes(group, key, value)
        elif value is None or (isinstance(value, float) and math.isnan(value)):
            group.attrs[key] = h5py.Empty("f8")
        elif isinstance(value, str | Path):
            group.attrs[key] = storable(str(value))
        else:
            group.attrs[key] = _as_array(value)


def read_attributes(group: h5py.Group) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, h5py.Empty):
            return None
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    attributes = {key: plain(value) for key, value in group.attrs.items()}
    return attributes | {name: read_attributes(child) for name, child in group.items()}


def is_dataset(path: Path) -> bool:
    with open_file(path, RUN_FORMAT, DATASET_FORMAT) as file:
        return bool(file.attrs["format"] == DATASET_FORMAT)


def read_about(path: Path) -> tuple[About, list[str]]:
    """What a dataset says of itself, and the names of its tables."""
    with open_file(path, DATASET_FORMAT) as file:
        tables = [name for name in file if name != "about"]
        return msgspec.convert(read_attributes(file["about"]), About), tables


def write_account(file: h5py.File, account: InputAccount) -> None:
    write_attributes(file, "about", {"input": asdict(account)})


def read_account(path: Path) -> InputAccount | None:
    """Only a file that `import` wrote has one."""
    with open_file(path, RUN_FORMAT, DATASET_FORMAT) as file:
        if "about/input" not in file:
            return None
        return msgspec.convert(read_attributes(file["about/input"]), InputAccount)


class TableWriter:
    """Appends rows. A column that some rows lack must be of floats, and reads NaN there."""

    def __init__(self, parent: h5py.Group, name: str) -> None:
        self.group = parent.create_group(name, track_order=True)
        self._datasets: dict[str, h5py.Dataset] = {}
        self.rows = 0

    def append(self, columns: Mapping[str, Any]) -> None:
        arrays = {name: _as_array(values) for name, values in columns.items()}
        count = len(next(iter(arrays.values()), ()))
        for name, values in arrays.items():
            if name not in self._datasets:
                self._datasets[name] = self._create(name, values)
        for name, dataset in self._datasets.items():
            dataset.resize((self.rows + count,))
            if name in arrays and count:
                dataset[self.rows :] = arrays[name]
        self.rows += count

    def append_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            self.append({name: [row[name] for row in rows] for name in rows[0]})

    def _create(self, name: str, values: NDArray[Any]) -> h5py.Dataset:
        dataset = self.group.create_dataset(
            name,
            shape=(self.rows,),
            maxshape=(None,),
            dtype=values.dtype,
            chunks=(min(max(len(values), _LEAST_CHUNK_ROWS), _MOST_CHUNK_ROWS),),
            fillvalue=np.nan if values.dtype.kind == "f" else None,
            fletcher32=values.dtype.kind != "O",
        )
        label_units(dataset, name)
        return dataset


def label_units(dataset: h5py.Dataset, name: str) -> None:
    if unit := "count" if name.startswith("counters/") else _UNITS.get(name.rpartition("_")[2]):
        dataset.attrs["units"] = unit


def named_codes(codes: NDArray[Any], names: Sequence[str]) -> NDArray[Any]:
    """An HDF5 enumeration: two bytes a row, which h5dump prints as names."""
    members = {storable(name): code for code, name in enumerate(names)}
    return codes.astype(h5py.enum_dtype(members, np.int16))


def read_table(group: h5py.Group) -> Table:
    """Columns by name, with text as `str`. A subgroup's columns join under their own names."""
    table: Table = {}
    for name in group:
        # For a small column, making h5py's Dataset would take longer than reading it.
        item = h5py.h5o.open(group.id, name.encode())
        is_column = isinstance(item, h5py.h5d.DatasetID)
        table |= {name: read_column(item)} if is_column else read_table(group[name])
    return table


def columns_of(group: h5py.Group) -> dict[str, h5py.Dataset]:
    columns: dict[str, h5py.Dataset] = {}
    for name, item in group.items():
        columns |= {name: item} if isinstance(item, h5py.Dataset) else columns_of(item)
    return columns


def read_blocks(group: h5py.Group, names: Collection[str] | None = None) -> Iterator[Table]:
    """Like `read_table`, in little memory. Enumerations stay as they are stored."""
    columns = {n: each for n, each in columns_of(group).items() if names is None or n in names}
    for first in range(0, len(next(iter(columns.values()), ())), _BLOCK_ROWS):
        yield {name: column[first : first + _BLOCK_ROWS] for name, column in columns.items()}


def enum_names(codes: NDArray[Any]) -> list[str]:
    """The name of each code of an enumeration, as it is stored."""
    members = h5py.check_enum_dtype(codes.dtype)
    return sorted(members, key=members.get)


def read_column(column: h5py.h5d.DatasetID) -> NDArray[Any]:
    values = np.empty(column.shape, column.dtype)
    column.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    if values.dtype.kind != "b" and h5py.check_enum_dtype(values.dtype):
        return np.array(enum_names(values), object)[values]
    if h5py.check_string_dtype(values.dtype):
        return np.array([text.decode() for text in values.tolist()], object)
    return values


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, list | tuple):
        is_text = not values or any(isinstance(value, str) for value in values)
        blank = "" if is_text else np.nan
        values = np.array([blank if v is None else v for v in values], object if is_text else None)
    array = np.asarray(values)
    if array.dtype.kind in "OU":
        return np.array([storable(text) for text in array.tolist()], h5py.string_dtype())
    return array


def storable(text: str) -> str:
    """Escape NULs and bytes that are not UTF-8, which file names may have and HDF5 text may not."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
