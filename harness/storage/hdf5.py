"""The building blocks of solvemeter's HDF5 files: groups of attributes, and tables.

A table is a group with one dataset for each column.
"""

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
from solvemeter.harness.records.result import DatasetInfo, ImportCounts
from solvemeter.harness.storage import checksums
from solvemeter.harness.storage.checksums import Sink
from solvemeter.harness.storage.output import spools_of
from solvemeter.hdf5_files import open_for_reading, reopen_if_open_here
from solvemeter.locks import is_locked

RUN_FORMAT, DATASET_FORMAT = "solvemeter-run", "solvemeter-dataset"
FORMAT_VERSIONS = {RUN_FORMAT: 1, DATASET_FORMAT: 1}
#: The approximate size of the smallest file of each kind.
MIN_DATASET_BYTES, MIN_MEASUREMENT_BYTES, MIN_SOLVE_BYTES = 24_000, 96_000, 192_000

Table = dict[str, NDArray[Any]]

_UNITS = {"seconds": "s", "joules": "J", "watts": "W", "bytes": "B", "gflops": "Gflop/s"}
_UNITS |= {"celsius": "degC", "rpm": "rpm", "cfm": "ft3/min"}
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 16, 16384
_BLOCK_ROWS = 2**18
# The size of each column's chunk cache. Rows are only appended, so one chunk would be enough.
_CACHE_BYTES = 2**19
# Files use the structures of HDF5 1.8, which are the oldest that have checksums.
_LIBRARY_VERSIONS = "v108", "v108"
# The errors that h5py and msgspec raise on a damaged file that has no checksum trailer.
_DAMAGE_ERRORS = (
    OSError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    msgspec.ValidationError,
)


class NewFile(h5py.File):  # type: ignore[misc]
    """An HDF5 file that is being written through a `Sink`, which collects its I/O errors."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(
            sink, "w", libver=_LIBRARY_VERSIONS, track_order=True, rdcc_nbytes=_CACHE_BYTES
        )
        self.sink = sink


@contextmanager
def create_file(path: Path, file_format: str) -> Iterator[NewFile]:
    """Create an HDF5 file to write within the block, and append its checksums afterwards.

    `path` should be the temporary file of an `Output`. A write error is raised only when the block
    ends. On any error the file is deleted.
    """
    with Sink(path) as sink, ExitStack() as on_error:
        on_error.callback(path.unlink, missing_ok=True)
        with NewFile(sink) as file:
            file.attrs.update(format=file_format, format_version=FORMAT_VERSIONS[file_format])
            yield file
        sink.append_checksums()
        on_error.pop_all()


@contextmanager
def open_file(path: Path, *file_formats: str) -> Iterator[h5py.File]:
    """Open a solvemeter HDF5 file for reading, after checking its checksums and its format.

    Raise `HarnessError` if the file is missing, damaged or in none of `file_formats`, and also for
    damage that is found within the block.
    """
    if path.is_dir():
        raise HarnessError(f"{path} is a directory; name the files in it")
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
    except _DAMAGE_ERRORS as error:
        raise HarnessError(f"{path} is damaged: {error}") from None


def _require_intact(path: Path) -> None:
    """Raise `HarnessError` if the file fails its checksums.

    A file that this process has open for editing passes, since an edit overwrites the trailer.
    """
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
    """Write `values` as the attributes of the group `name`, creating the group if needed.

    None and NaN become empty attributes, and a nested mapping becomes a subgroup.
    """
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
    """Return a group's attributes as plain Python values, with subgroups as nested dictionaries."""

    def plain(value: Any) -> Any:
        if isinstance(value, h5py.Empty):
            return None
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    attributes = {key: plain(value) for key, value in group.attrs.items()}
    return attributes | {name: read_attributes(child) for name, child in group.items()}


def is_dataset(path: Path) -> bool:
    """Return whether a solvemeter file holds a dataset of many jobs, and not a single run.

    Raise `HarnessError` if the file is missing, damaged or not solvemeter's.
    """
    with open_file(path, RUN_FORMAT, DATASET_FORMAT) as file:
        return bool(file.attrs["format"] == DATASET_FORMAT)


def read_about(path: Path) -> tuple[DatasetInfo, list[str]]:
    """Return a dataset file's description (its group `about`) and the names of its tables."""
    with open_file(path, DATASET_FORMAT) as file:
        tables = [name for name in file if name != "about"]
        return msgspec.convert(read_attributes(file["about"]), DatasetInfo), tables


def write_account(file: h5py.File, account: ImportCounts) -> None:
    """Store in a file how many input records an import read, kept, merged and dropped."""
    write_attributes(file, "about", {"input": asdict(account)})


def read_account(path: Path) -> ImportCounts | None:
    """Return how many input records the import of a file read, kept, merged and dropped.

    Return None for a solvemeter file without such counts. Raise `HarnessError` if the file is
    missing, damaged or not solvemeter's.
    """
    with open_file(path, RUN_FORMAT, DATASET_FORMAT) as file:
        if "about/input" not in file:
            return None
        return msgspec.convert(read_attributes(file["about/input"]), ImportCounts)


class TableWriter:
    """A writer that appends rows to a table, an HDF5 group with one dataset for each column.

    A column that some rows lack must hold floats, and is NaN in those rows.
    """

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
            chunks=(min(max(len(values), _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS),),
            fillvalue=np.nan if values.dtype.kind == "f" else None,
            fletcher32=values.dtype.kind != "O",
        )
        label_units(dataset, name)
        return dataset


def label_units(dataset: h5py.Dataset, name: str) -> None:
    """Set a column's attribute `units` from its name, such as "s" for `solve_seconds`.

    A name that implies no unit gets no attribute.
    """
    if unit := "count" if name.startswith("counters/") else _UNITS.get(name.rpartition("_")[2]):
        dataset.attrs["units"] = unit


def named_codes(codes: NDArray[Any], names: Sequence[str]) -> NDArray[Any]:
    """Convert integer codes into an HDF5 enumeration in which code i has the name `names[i]`.

    An enumeration takes two bytes a row, and h5dump prints its names.
    """
    members = {storable(name): code for code, name in enumerate(names)}
    return codes.astype(h5py.enum_dtype(members, np.int16))


def read_table(group: h5py.Group) -> Table:
    """Read a table into a dictionary of column arrays, with text and enumerations as `str`.

    The columns of a subgroup are included under their own names, without the subgroup's.
    """
    table: Table = {}
    for name in group:
        # For a small column, making h5py's Dataset would take longer than reading it.
        item = h5py.h5o.open(group.id, name.encode())
        is_column = isinstance(item, h5py.h5d.DatasetID)
        table |= {name: read_column(item)} if is_column else read_table(group[name])
    return table


def columns_of(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Return a table's HDF5 datasets by column name.

    A dataset in a subgroup is included under its own name, without the subgroup's.
    """
    columns: dict[str, h5py.Dataset] = {}
    for name, item in group.items():
        columns |= {name: item} if isinstance(item, h5py.Dataset) else columns_of(item)
    return columns


def read_blocks(group: h5py.Group, names: Collection[str] | None = None) -> Iterator[Table]:
    """Yield a table's rows in blocks, to save memory, with all columns or only those in `names`.

    Unlike in `read_table`, enumerations stay integer codes and text stays `bytes`.
    """
    columns = {n: each for n, each in columns_of(group).items() if names is None or n in names}
    for first in range(0, len(next(iter(columns.values()), ())), _BLOCK_ROWS):
        yield {name: column[first : first + _BLOCK_ROWS] for name, column in columns.items()}


def rows_of(table: Table, rows: NDArray[Any] | slice) -> Table:
    """Return some rows of a table, given by their numbers, by a mask or as a slice."""
    return {name: column[rows] for name, column in table.items()}


def joined(tables: Sequence[Table]) -> Table:
    """Return the rows of one or more tables with the same columns as one table."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def enum_names(codes: NDArray[Any]) -> list[str]:
    """Return the names of an HDF5 enumeration array's type, in the order of their codes."""
    members = h5py.check_enum_dtype(codes.dtype)
    return sorted(members, key=members.get)


def read_column(column: h5py.h5d.DatasetID) -> NDArray[Any]:
    """Read a whole column into an array, with text and enumerations as `str`."""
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
    """Return text that HDF5 can store, by escaping NULs and bytes that are not valid UTF-8.

    Such bytes may occur in file names.
    """
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
