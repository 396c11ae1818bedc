"""SciPy's sparse matrices, in memory or in a file. Only the block asked for is made dense."""

import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.
from numpy.typing import NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.systems.arrays import (
    NPY_ERRORS,
    Source,
    describe_npy_error,
    real_matrix_shape,
    require_short_npy_header,
)

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, AttributeError, RuntimeError)
_MOST_SHAPE_BYTES = 2**16


def is_sparse(given: object) -> bool:
    """Return whether this is a sparse matrix or array of SciPy's, without loading that module."""
    return "scipy.sparse" in sys.modules and scipy.sparse.issparse(given)


def as_dense_array(given: Any) -> NDArray[Any]:
    """Return a NumPy array, also for right-hand sides that are given as a sparse matrix."""
    return np.asarray(given.toarray() if is_sparse(given) else given)


class SparseSource(Source):
    """A sparse matrix or vector, in any of SciPy's formats, that every rank has."""

    def __init__(self, matrix: Any, name: str) -> None:
        self.name, self.shape = name, real_matrix_shape(name, matrix.shape, matrix.dtype)
        self._matrix = matrix

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return np.asarray(self._by_rows[rows][:, columns].toarray(), np.float64)

    @cached_property
    def _by_rows(self) -> Any:
        matrix = self._matrix
        if matrix.ndim == 1:
            matrix = matrix.tocoo().reshape(self.shape)
        return matrix.tocsr()


class NpzSource(Source):
    """A file from `scipy.sparse.save_npz`. It has no random access, so each rank loads it whole."""

    def __init__(self, path: Path, role: str) -> None:
        self.name, self._path = str(path), path.absolute()
        with self._naming_damage(), zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
            if not members.keys() >= {"format.npy", "shape.npy", "data.npy"}:
                raise InputError(
                    f"{path} is a zip or .npz archive that holds no sparse matrix; save {role} "
                    "alone, with numpy.save or scipy.sparse.save_npz"
                )
            for member in members.values():
                with archive.open(member) as file:
                    require_short_npy_header(file, self.name)
            if members["shape.npy"].file_size > _MOST_SHAPE_BYTES:
                raise ValueError("its shape is too long")
            with archive.open("shape.npy") as file:
                shape = tuple(map(int, np.lib.format.read_array(file, allow_pickle=False)))
        self.shape = real_matrix_shape(self.name, shape, np.dtype(float))
        # The conversion to rows needs a second copy.
        self.replicated_bytes = 2 * sum(member.file_size for member in members.values())

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return self._loaded.block(rows, columns)

    @cached_property
    def _loaded(self) -> SparseSource:
        with self._naming_damage():
            matrix = scipy.sparse.load_npz(self._path)  # It loads no pickle.
            if hasattr(matrix, "indptr"):
                require_sound_indices(matrix)
        return SparseSource(matrix, self.name)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*NPY_ERRORS, *_ZIP_ERRORS) as error:
            cause = f"is truncated or damaged ({describe_npy_error(error)})"
            if "allow_pickle" in str(error):
                cause = "holds Python objects"
            raise InputError(f"{self.name} {cause}; save it again") from None


def require_sound_indices(matrix: Any) -> None:
    """Raise `ValueError` if a compressed matrix's indices would lead SciPy outside its arrays."""
    if (np.diff(matrix.indptr) < 0).any():
        raise ValueError("its index pointers fall")
    matrix.check_format(full_check=True)
