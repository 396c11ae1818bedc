"""The reader of matrices in HDF5 files: plain datasets, and variables of MATLAB, Octave or Julia.

Those three programs store a matrix by columns, so HDF5 shows its transpose. Each is recognised by
the attributes or the signature that it writes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy

from solvemeter.errors import InputError
from solvemeter.hdf5_files import open_for_reading
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.systems.arrays import Source, real_matrix_shape, require_valid_indices
from solvemeter.solvers.systems.sparse_rows import Entries, own_range

_CHUNK_CACHE_BYTES = 2**26
_LISTED_NAMES = 10
#: The first bytes of the files of Julia's JLD2, and of JLD and early JLD2.
_JULIA_SIGNATURES = (b"HDF5-based Julia Data Format", b"Julia data file (HDF5)")
#: MATLAB and Julia keep their own records in these groups.
_INTERNAL_GROUPS = ("#refs#", "#subsystem#", "_creator", "_refs", "_require", "_types")
_OCTAVE_MATRIX = re.compile(r"(sparse )?(float |bool |u?int\d+ )?(complex )?matrix")
_OCTAVE_CONTAINERS = ("scalar struct", "struct", "cell")
_MATLAB_NUMBER = re.compile(r"double|single|logical|u?int\d+")


def open_hdf5(path: Path, wanted: str | None, usual_names: tuple[str, ...]) -> Source:
    """Open the matrix in the HDF5 variable `wanted`, or raise `InputError`.

    Without `wanted`, the choice is the file's only variable, or the only one in `usual_names`.
    """
    try:
        file = open_for_reading(path, _CHUNK_CACHE_BYTES)
    except OSError as error:
        raise InputError(f"{path} is truncated, damaged or not HDF5 ({error})") from None
    with _reporting_damage(str(path)):
        chosen = _choose_variable(file, path, wanted, usual_names)
        name, node = f"{path}:/{chosen}", file[chosen]
        node = node.file[node.ref]  # Follow links: the target's location shows its format.
        if _is_octave_variable(node):
            return _open_octave(node, name)
        if _is_octave_variable(node.parent) and node.name.endswith("/value"):
            return _open_octave(node.parent, name)
        if "MATLAB_class" in node.attrs:
            return _open_matlab(node, name)
        if not isinstance(node, h5py.Dataset):
            raise InputError(f"{name} is a group; name one of {_listed(_variables_in(file))}")
        if _is_from_julia(node.file):
            return _open_julia(node, name)
        return _DenseSource(node, name, is_by_columns=False)


class _DenseSource(Source):
    def __init__(self, dataset: h5py.Dataset, name: str, is_by_columns: bool) -> None:
        self.name, self._dataset = name, dataset
        self.shape = real_matrix_shape(name, dataset.shape or (), dataset.dtype)
        self.is_by_columns = is_by_columns and dataset.ndim == 2
        if self.is_by_columns:
            self.shape = self.shape[1], self.shape[0]

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        if self.is_by_columns:
            return self._stored_block(columns, rows).T
        return self._stored_block(rows, columns)

    def _stored_block(self, lines: Indices, places: Indices) -> Doubles:
        with _reporting_damage(self.name):
            parts = (
                self._dataset[start:stop].reshape(stop - start, -1) for start, stop in _runs(lines)
            )
            return np.vstack([part[:, places] for part in parts], dtype=np.float64)


class _SparseColumnsSource(Source):
    """A sparse matrix in compressed columns, of which a rank reads only the columns it needs."""

    is_by_columns = True

    def __init__(
        self,
        name: str,
        rows: int,
        column_starts: h5py.Dataset,
        row_numbers: h5py.Dataset | None,
        values: h5py.Dataset | None,
    ) -> None:
        dtype = np.dtype(float) if values is None else values.dtype
        self.name, self.shape = name, real_matrix_shape(name, (rows, column_starts.size - 1), dtype)
        self._column_starts, self._row_numbers, self._values = column_starts, row_numbers, values
        self.stored_entries = 0 if values is None else values.size

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        with _reporting_damage(self.name):
            return np.hstack([self._read_columns(*run)[rows].toarray() for run in _runs(columns)])

    def sparse_share(self, rank: int, ranks: int) -> Entries:
        own = own_range(self.shape[1], rank, ranks)
        with _reporting_damage(self.name):
            share = self._read_columns(own.start, own.stop).tocoo()
        return share.row, share.col.astype(np.int64) + own.start, share.data

    def _read_columns(self, start: int, stop: int) -> Any:
        starts = self._column_starts[start : stop + 1].ravel().astype(np.int64)
        shape = self.shape[0], stop - start
        if starts.min() < 0 or (start == 0 and starts[0] != 0):
            raise ValueError("its columns are not counted from 0")
        if not starts.any():
            return scipy.sparse.csc_array(shape)
        if self._row_numbers is None or self._values is None:
            raise ValueError("its entries are missing")
        stretch = slice(starts[0], starts[-1])
        values = self._values[stretch].ravel().astype(np.float64)
        row_numbers = self._row_numbers[stretch].ravel().astype(np.int64)
        matrix = scipy.sparse.csc_array((values, row_numbers, starts - starts[0]), shape)
        require_valid_indices(matrix)
        return matrix


def _open_octave(variable: h5py.Group, name: str) -> Source:
    kind, value = _octave_type(variable), variable["value"]
    if not _OCTAVE_MATRIX.fullmatch(kind):
        remedy = "save it as a column, with b = b(:)" if "range" in kind else "name a matrix"
        raise InputError(f"{name} is of Octave's type {kind!r}, not a matrix; {remedy}")
    if "OCTAVE_EMPTY_MATRIX" in variable.attrs:  # `value` then holds the dimensions.
        raise InputError(f"{name} is empty")
    if kind.startswith("sparse"):
        rows = int(value["nr"][()])
        return _SparseColumnsSource(name, rows, value["cidx"], value["ridx"], value["data"])
    return _DenseSource(value, name, is_by_columns=True)


def _open_matlab(node: h5py.Dataset | h5py.Group, name: str) -> Source:
    kind = _as_text(node.attrs["MATLAB_class"])
    if not _MATLAB_NUMBER.fullmatch(kind):
        raise InputError(f"{name} is of MATLAB's class {kind!r}, not a matrix; name a matrix")
    if node.attrs.get("MATLAB_empty"):  # The dataset then holds the dimensions.
        raise InputError(f"{name} is empty")
    if "MATLAB_sparse" in node.attrs:
        rows = int(np.asarray(node.attrs["MATLAB_sparse"]).item())
        # A matrix of zeros has neither row numbers nor values.
        return _SparseColumnsSource(name, rows, node["jc"], node.get("ir"), node.get("data"))
    return _DenseSource(node, name, is_by_columns=True)


def _open_julia(dataset: h5py.Dataset, name: str) -> Source:
    if dataset.dtype.names and not dataset.shape:
        raise InputError(
            f"{name} is a Julia struct, such as a sparse, diagonal or transposed matrix; "
            "save Matrix(A), or use Matrix Market"
        )
    return _DenseSource(dataset, name, is_by_columns=True)


def _choose_variable(
    file: h5py.File, path: Path, wanted: str | None, usual_names: tuple[str, ...]
) -> str:
    if wanted and wanted in file:
        return wanted.strip("/") or "."
    names = _variables_in(file)
    matches = [name for name in names if name.rpartition("/")[2].lower() in usual_names]
    if not wanted and (len(names) == 1 or len(matches) == 1):
        return (matches or names)[0]
    problem = f"has no dataset {wanted}" if wanted else "does not say which dataset to use"
    raise InputError(f"{path} {problem}; name one as {path}:DATASET (it has: {_listed(names)})")


def _variables_in(file: h5py.File) -> list[str]:
    """List the file's variables: plain datasets, and groups that hold one variable each.

    The datasets inside such a group are left out.
    """
    names: list[str] = []

    def collect(name: str) -> None:
        if name.partition("/")[0] in _INTERNAL_GROUPS:
            return
        node = file[name]
        if _is_octave_variable(node):
            is_variable = _octave_type(node) not in _OCTAVE_CONTAINERS
        elif isinstance(node, h5py.Group):
            is_variable = "MATLAB_sparse" in node.attrs
        else:
            is_variable = isinstance(node, h5py.Dataset) and not _is_part_of_variable(node)
        if is_variable:
            names.append(name)

    file.visit(collect)
    return names


def _is_part_of_variable(dataset: h5py.Dataset) -> bool:
    group = dataset.parent
    return "MATLAB_sparse" in group.attrs or any(map(_is_octave_variable, (group, group.parent)))


def _is_octave_variable(node: h5py.HLObject) -> bool:
    return isinstance(node, h5py.Group) and "OCTAVE_NEW_FORMAT" in node.attrs


def _octave_type(variable: h5py.Group) -> str:
    return _as_text(variable["type"][()])


def _is_from_julia(file: h5py.File) -> bool:
    with Path(file.filename).open("rb") as stream:
        return stream.read(64).startswith(_JULIA_SIGNATURES)


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_LISTED_NAMES]) or "none"


def _runs(indices: Indices) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of consecutive indices.

    These are values, not positions: [4, 5, 9] gives (4, 6) and (9, 10). `indices` must not be
    empty.
    """
    for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
        yield int(run[0]), int(run[-1]) + 1


@contextmanager
def _reporting_damage(name: str) -> Iterator[None]:
    """Turn the errors of reading a damaged HDF5 file into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{name} is damaged, or HDF5 cannot read it ({error})") from None
