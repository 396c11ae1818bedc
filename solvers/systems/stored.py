"""Systems that the user supplies as arrays or as files."""

import hashlib
import os
import tarfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.arrays import (
    ArraySource,
    NpySource,
    NpzSource,
    Source,
    SparseSource,
    is_sparse,
)
from solvemeter.solvers.systems.base import Block, System, seeded_solution, visit_blocks
from solvemeter.solvers.systems.hdf5 import open_hdf5
from solvemeter.solvers.systems.matrix_market import MatrixMarketSource


class StoredSystem(System):
    """A system whose matrix and right-hand sides are arrays or files.

    Every rank passes the same arrays or paths. A file's format is recognised from its contents:
    Matrix Market (plain, or compressed with gzip, bzip2 or xz), `.npy`, a sparse `.npz` from
    `scipy.sparse.save_npz`, or HDF5. HDF5 includes MATLAB's `save -v7.3`, Octave's `save -hdf5`,
    and Julia's JLD2 and JLD.

    Name an HDF5 dataset as `FILE:DATASET`. `FILE` alone is enough if the file has one dataset, or
    one named `A` (`b` for the right-hand sides). A plain HDF5 dataset is read by rows, as C and
    h5py write it.

    Parameters
    ----------
    matrix : array_like, sparse matrix, str or pathlib.Path
        The real square matrix A, as an array, one of SciPy's sparse matrices, or a file's path. A
        sparse matrix is made dense only block by block.
    rhs : array_like, sparse matrix, str or pathlib.Path, optional
        The right-hand sides b, as a vector or with one column for each. By default b is made from a
        known random solution.
    nrhs : int, default 1
        The number of right-hand sides to make. It is ignored if `rhs` is given.
    seed : int, default 0
        The seed of the known solution, if `rhs` is not given.

    Attributes
    ----------
    size : int
        The order n of the matrix.
    nrhs : int
        The number of right-hand sides.

    Raises
    ------
    InputError
        If a file cannot be opened, if the matrix is not real and square, or if `rhs` has the wrong
        number of rows. Errors in the entries are reported later, when a solve reads them.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> from solvemeter import StoredSystem, solve
    >>> system = StoredSystem([[2, 1], [1, 3]], [4, 7])
    >>> solve(system, MPI.COMM_SELF).x.round(6).tolist()
    [[1.0], [2.0]]
    """

    def __init__(
        self,
        matrix: ArrayLike | str | Path,
        rhs: ArrayLike | str | Path | None = None,
        *,
        nrhs: int = 1,
        seed: int = 0,
    ) -> None:
        self._matrix = _open(matrix, "the matrix", ("a", "matrix"))
        rows, columns = self._matrix.shape
        if rows != columns:
            raise InputError(f"{self._matrix.name} is {rows} x {columns}; it must be square")
        require_count(f"size of {self._matrix.name}", rows)
        require_count("seed", seed)
        self.size, self.nrhs, self._seed = rows, nrhs, seed
        self.is_in_file, self.held_bytes = isinstance(matrix, str | Path), self._matrix.held_bytes
        self.replicated_bytes = self._matrix.replicated_bytes
        self.is_sparse = self._matrix.stored_entries is not None
        #: The most non-zeros that the matrix can have, as far as its header shows.
        self.max_nonzeros = self._matrix.stored_entries or (0 if self.is_sparse else rows * rows)

        self._rhs = None if rhs is None else _open(rhs, "the right-hand side", ("b", "rhs"))
        if self._rhs:
            length, self.nrhs = self._rhs.shape
            if (length, self.nrhs) == (1, self.size):
                length, self.nrhs = self.size, 1
            if length != self.size:
                raise InputError(
                    f"the right-hand side has {length} rows, but the matrix has {self.size}"
                )
        require_count("number of right-hand sides", self.nrhs)

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """Read the block of the matrix at the given global rows and columns, as a dense array."""
        if len(rows) == 0 or len(columns) == 0:
            return np.empty((len(rows), len(columns)))
        return self._matrix.block(rows, columns)

    def rhs(self, rows: Indices) -> Doubles | None:
        """Return the given rows of b, or None if b is made from the known solution."""
        return None if self._whole_rhs is None else self._whole_rhs[rows]

    def known_solution(self) -> Doubles | None:
        """Return the seeded solution from which b is made, or None if `rhs` was given."""
        return self.known_rows(np.arange(self.size))

    def known_rows(self, rows: Indices) -> Doubles | None:
        """Return the given rows of the seeded solution, or None if `rhs` was given."""
        return None if self._rhs else seeded_solution(rows, self.nrhs, self._seed)

    def sparse_rows(self, comm: Comm) -> Any:
        """Return the matrix's `own_rows` as a `scipy.sparse.csr_array`. The call is collective.

        A sparse matrix is never made dense for this, and a rank reads only its share of a file.
        """
        return self._matrix.sparse_rows(comm) if self.is_sparse else super().sparse_rows(comm)

    def divide(self, comm: Comm) -> list[Block]:
        """Return the blocks of consecutive rows or columns that this rank reads. Collective.

        Each block is a pair of global row indices and global column indices.
        """
        self._matrix.hold_own_rows(comm)
        blocks = super().divide(comm)
        return [block[::-1] for block in blocks] if self._matrix.is_by_columns else blocks

    def identity(self) -> str:
        """Return a hash of the matrix and the right-hand sides, computed by this rank alone.

        It differs from the hash that `fingerprint` returns.
        """
        everything = np.arange(self.size)
        blocks = (self.entries(everything[s], everything) for s in strips(self.size, self.size))
        return f"sha256 {_sha256(chain(blocks, [self._vectors()])).hex()}"

    def fingerprint(self, comm: Comm) -> str:
        """Return a hash of the matrix and the right-hand sides, to identify checkpoints.

        The call is collective.
        """
        return self._hash_with(comm, collectively(comm, self._vectors))

    def matrix_hash(self, comm: Comm) -> str:
        """Return the hash of the matrix's entries that `solvemeter run` records in its result.

        The call is collective. An iterative solve records a hash of the non-zeros instead.
        """
        return self._hash_with(comm)

    def _hash_with(self, comm: Comm, *vectors: Doubles) -> str:
        """Hash each row or column on the rank that reads it, and then the hashes and `vectors`."""
        digests, is_by_columns = np.zeros((self.size, 32), np.uint8), self._matrix.is_by_columns

        def hash_lines(rows: Indices, columns: Indices, a: Doubles) -> None:
            numbers, lines = (columns, a.T) if is_by_columns else (rows, a)
            digests[numbers] = [np.frombuffer(_sha256([line]), np.uint8) for line in lines]

        visit_blocks(self, comm, hash_lines)
        messages.reduce_to_all(comm, digests, MPI.BOR)
        digest = _sha256([digests, *vectors])
        return f"sha256 by {'columns' if is_by_columns else 'rows'} {digest.hex()}"

    def _vectors(self) -> Doubles:
        """Return b, or the known solution x if b is computed as A·x."""
        return np.asarray(self.known_solution() if self._rhs is None else self._whole_rhs)

    @cached_property
    def _whole_rhs(self) -> Doubles | None:
        if self._rhs is None:
            return None
        rows, columns = map(np.arange, self._rhs.shape)
        return self._rhs.block(rows, columns).reshape(self.size, self.nrhs)


def _sha256(arrays: Iterable[NDArray[Any]]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.astype(array.dtype.newbyteorder("<")).tobytes())
    return digest.digest()


def split_file_name(given: str | Path) -> tuple[Path, str | None]:
    """Split `FILE:DATASET` into the path and the dataset's name, which is None if absent.

    The name of an existing file is never split, even if it contains a colon.
    """
    if os.path.exists(given) or ":" not in str(given):  # noqa: PTH110, as Path.exists may raise.
        return Path(given), None
    file_name, _, dataset = str(given).rpartition(":")
    return Path(file_name), dataset


def _open(given: ArrayLike | str | Path, role: str, dataset_names: tuple[str, ...]) -> Source:
    """Return the reader for an array or a file, recognising a file's format by its first bytes.

    `role` names the input in messages, and `dataset_names` are its usual names in an HDF5 file.
    Raises `InputError` if the input cannot be read as a real matrix or vector.
    """
    if not isinstance(given, str | Path):
        if is_sparse(given):
            return SparseSource(given, role)
        return ArraySource(np.asarray(given), role)
    path, dataset = split_file_name(given)
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise InputError(f"cannot read {role} from {path}: {error.strerror}") from None
    if dataset or h5py.is_hdf5(path):
        return open_hdf5(path, dataset, dataset_names)
    if start.startswith(b"\x93NUMPY"):
        return NpySource(path)
    if start.startswith(b"PK"):
        return NpzSource(path, role)
    if start.startswith(b"MATLAB"):
        raise InputError(f"{path} is a MATLAB file in an old format; save {role} with save -v7.3")
    if start.startswith((b"Octave-1-", b"# Created by Octave")):
        raise InputError(f"{path} is in one of Octave's own formats; save {role} with save -hdf5")
    if _is_tar(path):
        raise InputError(
            f"{path} is a tar archive; unpack it with tar -xf, and give {role}'s own file "
            "(from the SuiteSparse collection NAME/NAME.mtx, and for b NAME/NAME_b.mtx)"
        )
    return MatrixMarketSource(path)


def _is_tar(path: Path) -> bool:
    # Ignore damage here, since the Matrix Market reader reports a damaged compressed file.
    with suppress(tarfile.TarError, EOFError, OSError, zlib.error), tarfile.open(path) as archive:
        return archive.next() is not None
    return False
