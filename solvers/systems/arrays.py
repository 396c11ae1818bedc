"""The interface of a stored matrix, and its readers for NumPy's and SciPy's arrays and files.

Of a sparse matrix, only the block that is asked for is made dense.
"""

import math
import os
import sys
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.sparse_rows import Entries, own_range, rows_from_entries

#: NumPy raises any of these for a damaged .npy file, whose header it parses as Python.
_NPY_ERRORS = (
    *(ValueError, OSError, EOFError, OverflowError, TypeError),
    *(SyntaxError, TokenError, RecursionError, MemoryError),
)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, AttributeError, RuntimeError)
_MAX_NPY_HEADER_BYTES = 10_000  # This is NumPy's own limit.
_MAX_SHAPE_BYTES = 2**16


class Source(ABC):
    """A matrix in memory or in a file, from which any block can be read.

    Opening a file reads only its header, so that an impossible size is refused immediately.
    """

    name: str
    shape: tuple[int, int]
    #: Whether the file stores the matrix by columns instead of by rows.
    is_by_columns = False
    #: The memory that the reader needs over all ranks, in addition to the solver's local matrices.
    held_bytes = 0
    #: The memory that each rank needs for its own copy of the whole matrix.
    replicated_bytes = 0
    #: The number of entries that a sparse format stores, or None for a dense one.
    stored_entries: int | None = None

    @abstractmethod
    def block(self, rows: Indices, columns: Indices) -> Doubles: ...

    def hold_own_rows(self, comm: Comm) -> None:  # noqa: B027
        """Load this rank's range of rows into memory, for a format without random access.

        The call is collective. By default it does nothing.
        """

    def sparse_rows(self, comm: Comm) -> Any:
        """Return this rank's range of a sparse square matrix's rows in CSR form. Collective."""
        share = collectively(comm, lambda: self.sparse_share(comm.rank, comm.size))
        return rows_from_entries([share], self.shape[0], comm)

    def sparse_share(self, rank: int, ranks: int) -> Entries:
        """Read the entries of a sparse matrix that fall to one of several readers.

        The shares have every entry once, and may be any that are cheap to read.
        """
        raise NotImplementedError


class ArraySource(Source):
    """A matrix or vector in a NumPy array that every rank has."""

    def __init__(self, array: NDArray[Any], name: str) -> None:
        self.name, self.shape = name, real_matrix_shape(name, array.shape, array.dtype)
        self._array = array.reshape(self.shape)

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return np.asarray(self._array[np.ix_(rows, columns)], np.float64)


class SparseSource(Source):
    """A sparse matrix or vector, in any of SciPy's formats, that every rank has."""

    def __init__(self, matrix: Any, name: str) -> None:
        self.name, self.shape = name, real_matrix_shape(name, matrix.shape, matrix.dtype)
        self._matrix, self.stored_entries = matrix, matrix.nnz

    def sparse_share(self, rank: int, ranks: int) -> Entries:
        own = own_range(self.shape[0], rank, ranks)
        share = self._by_rows[own.start : own.stop].tocoo()
        return share.row.astype(np.int64) + own.start, share.col, share.data

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return np.asarray(self._by_rows[rows][:, columns].toarray(), np.float64)

    @cached_property
    def _by_rows(self) -> Any:
        matrix = self._matrix
        if matrix.ndim == 1:
            matrix = matrix.tocoo().reshape(self.shape)
        return matrix.tocsr()


class NpySource(Source):
    """A matrix or vector in a .npy file.

    The file is mapped anew for each block, so that its pages do not accumulate in a rank's memory.
    """

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path.absolute()
        with self._path.open("rb") as file:
            _require_short_npy_header(file, self.name)
        array = self._map()
        self.shape = real_matrix_shape(self.name, array.shape, array.dtype)
        self.is_by_columns = not array.flags.c_contiguous

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return ArraySource(self._map(), self.name).block(rows, columns)

    def _map(self) -> NDArray[Any]:
        try:
            return np.load(self._path, mmap_mode="r", allow_pickle=False)
        except _NPY_ERRORS as error:
            cause = f"is truncated or damaged ({_describe_npy_error(error)}); save it again"
            if "python objects" in str(error).lower():
                cause = "holds Python objects; save an array of numbers"
            raise InputError(f"{self.name} {cause}") from None


class NpzSource(Source):
    """A sparse matrix in a file from `scipy.sparse.save_npz`.

    The format has no random access, so for dense blocks each rank loads the whole file. For sparse
    rows, a rank keeps only its share of the arrays that it decompresses.
    """

    def __init__(self, path: Path, role: str) -> None:
        self.name, self._path = str(path), path.absolute()
        with self._reporting_damage(), zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
            if not members.keys() >= {"format.npy", "shape.npy", "data.npy"}:
                raise InputError(
                    f"{path} is a zip or .npz archive that holds no sparse matrix; save {role} "
                    "alone, with numpy.save or scipy.sparse.save_npz"
                )
            for member in members.values():
                with archive.open(member) as file:
                    _require_short_npy_header(file, self.name)
            if members["shape.npy"].file_size > _MAX_SHAPE_BYTES:
                raise ValueError("its shape is too long")
            with archive.open("shape.npy") as file:
                shape = tuple(map(int, np.lib.format.read_array(file, allow_pickle=False)))
        self.shape = real_matrix_shape(self.name, shape, np.dtype(float))
        # The conversion to rows needs a second copy.
        self.replicated_bytes = 2 * sum(member.file_size for member in members.values())
        self.stored_entries = members["data.npy"].file_size // 8

    def sparse_share(self, rank: int, ranks: int) -> Entries:
        with self._reporting_damage(), zipfile.ZipFile(self._path) as archive:
            layout = _read_npy_range(archive, "format", slice(None)).tobytes().decode()
            if (layout := layout.replace("\0", "")) not in ("csr", "csc", "coo"):
                return self._loaded.sparse_share(rank, ranks)
            if layout == "coo" and "row.npy" in archive.namelist():
                own = own_range(_npy_length(archive, "data"), rank, ranks)
                names, entries = ("row", "col", "data"), slice(own.start, own.stop)
                rows, columns, values = (_read_npy_range(archive, n, entries) for n in names)
            elif layout == "coo":
                return self._loaded.sparse_share(rank, ranks)
            else:
                own = own_range(self.shape[0], rank, ranks)
                starts = _read_npy_range(archive, "indptr", slice(own.start, own.stop + 1))
                if len(starts) != len(own) + 1 or (np.diff(starts) < 0).any():
                    raise ValueError("its index pointers decrease, or are too few")
                entries = slice(int(starts[0]), int(starts[-1]))
                columns, values = (
                    _read_npy_range(archive, n, entries) for n in ("indices", "data")
                )
                if not len(columns) == len(values) == starts[-1] - starts[0]:
                    raise ValueError("its entries are missing")
                rows = np.repeat(np.arange(own.start, own.stop), np.diff(starts))
                rows, columns = (rows, columns) if layout == "csr" else (columns, rows)
            real_matrix_shape(self.name, self.shape, values.dtype)
            # SciPy refuses indices that are outside the matrix.
            share = scipy.sparse.coo_array((values, (rows, columns)), self.shape)
        return share.row, share.col, share.data

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return self._loaded.block(rows, columns)

    @cached_property
    def _loaded(self) -> SparseSource:
        with self._reporting_damage():
            matrix = scipy.sparse.load_npz(self._path)  # It loads no pickle.
            if hasattr(matrix, "indptr"):
                require_valid_indices(matrix)
        return SparseSource(matrix, self.name)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*_NPY_ERRORS, *_ZIP_ERRORS) as error:
            cause = f"is truncated or damaged ({_describe_npy_error(error)})"
            if "allow_pickle" in str(error):
                cause = "holds Python objects"
            raise InputError(f"{self.name} {cause}; save it again") from None


def real_matrix_shape(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return an array's rows and columns, or raise `InputError` unless it is a real matrix.

    A vector counts as a matrix with one column.
    """
    # MATLAB, Octave and Julia store a complex number as a record of two fields.
    if dtype.kind == "c" or dtype.names in (("real", "imag"), ("re", "im")):
        raise InputError(f"{name} is complex; only real systems are supported")
    if dtype.kind not in "fiub":
        raise InputError(f"{name} holds {dtype}, not real numbers")
    if len(shape) not in (1, 2):
        raise InputError(f"{name} has {len(shape)} dimensions; it must be a matrix or a vector")
    return shape[0], shape[1] if len(shape) == 2 else 1


def is_sparse(given: object) -> bool:
    """Return whether an object is a SciPy sparse matrix or array, without loading scipy.sparse."""
    return "scipy.sparse" in sys.modules and scipy.sparse.issparse(given)


def as_dense_array(given: Any) -> NDArray[Any]:
    """Convert an array-like object or a SciPy sparse matrix to a dense NumPy array."""
    return np.asarray(given.toarray() if is_sparse(given) else given)


def require_valid_indices(matrix: Any) -> None:
    """Raise `ValueError` if a compressed sparse matrix's indices point outside its arrays."""
    if (np.diff(matrix.indptr) < 0).any():
        raise ValueError("its index pointers decrease")
    matrix.check_format(full_check=True)


@contextmanager
def _opening_npy(archive: zipfile.ZipFile, name: str) -> Iterator[tuple[IO[bytes], int, Any]]:
    """Open an array of an .npz archive at its first entry, and yield it with its size and type."""
    with archive.open(f"{name}.npy") as file:
        is_short = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
        if dtype.hasobject:
            raise ValueError("it needs allow_pickle")
        yield file, math.prod(shape), dtype


def _npy_length(archive: zipfile.ZipFile, name: str) -> int:
    with _opening_npy(archive, name) as (_, length, _):
        return length


def _read_npy_range(archive: zipfile.ZipFile, name: str, wanted: slice) -> NDArray[Any]:
    """Read a range of a flat array in an .npz archive, without holding the rest in memory."""
    with _opening_npy(archive, name) as (file, length, dtype):
        start, stop, _ = wanted.indices(length)
        file.seek(start * dtype.itemsize, os.SEEK_CUR)
        count = max(0, stop - start)
        return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


def _describe_npy_error(error: Exception) -> str:
    """Return the start of NumPy's message, which may quote a whole header."""
    return str(error)[:200] or "its header cannot be parsed"


def _require_short_npy_header(file: IO[bytes], name: str) -> None:
    """Raise `InputError` if a .npy header is too long, before NumPy reads it all into memory.

    `file` must be at its start, and is not rewound.
    """
    start = file.read(12)  # The signature, two bytes of version, and the header's length.
    length = int.from_bytes(start[8:10] if start[6:7] == b"\x01" else start[8:12], "little")
    if length > _MAX_NPY_HEADER_BYTES:
        raise InputError(
            f"{name} is damaged: it declares a header of {length:,} bytes, and an .npy file's "
            f"has at most {_MAX_NPY_HEADER_BYTES:,}; save it again"
        )
