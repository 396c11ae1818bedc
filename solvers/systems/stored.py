"""Systems that the user brings, as arrays or as files."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.plan import LARGEST_NRHS, LARGEST_SIZE, require_count
from solvemeter.solvers.distribution.table import strips
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.systems.arrays import ArraySource, Source, open_npy
from solvemeter.solvers.systems.base import System, seeded_solution
from solvemeter.solvers.systems.hdf5 import Hdf5Source
from solvemeter.solvers.systems.matrix_market import MatrixMarketSource


class StoredSystem(System):
    """A matrix and right-hand sides, each an array that every rank has, or a file's path.

    Files are Matrix Market (also gzipped), .npy, or HDF5 (`FILE` or `FILE:DATASET`). Without `rhs`,
    `nrhs` right-hand sides are made from a known solution drawn from `seed`.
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
        require_count(f"the size of {self._matrix.name}", rows, 1, LARGEST_SIZE)
        require_count("the seed", seed, 0, 2**63 - 1)
        self.size, self.nrhs, self._seed = rows, nrhs, seed

        self._rhs = None if rhs is None else _open(rhs, "the right-hand side", ("b", "rhs"))
        if self._rhs:
            length, self.nrhs = self._rhs.shape
            if (length, self.nrhs) == (1, self.size):
                length, self.nrhs = self.size, 1
            if length != self.size:
                raise InputError(
                    f"the right-hand side has {length} rows, but the matrix has {self.size}"
                )
        require_count("the number of right-hand sides", self.nrhs, 1, LARGEST_NRHS)

    @property
    def resident_bytes(self) -> int:
        """What each rank holds of the files, beside its share of the matrix."""
        return self._matrix.resident_bytes

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        if len(rows) == 0 or len(columns) == 0:
            return np.empty((len(rows), len(columns)))
        return self._matrix.block(rows, columns)

    def rhs(self, rows: Indices) -> Doubles | None:
        return None if self._whole_rhs is None else self._whole_rhs[rows]

    def known_solution(self) -> Doubles | None:
        return None if self._rhs else seeded_solution(self.size, self.nrhs, self._seed)

    def identity(self) -> str:
        return self._digest

    @cached_property
    def _whole_rhs(self) -> Doubles | None:
        if self._rhs is None:
            return None
        rows, columns = map(np.arange, self._rhs.shape)
        return self._rhs.block(rows, columns).reshape(self.size, self.nrhs)

    @cached_property
    def _digest(self) -> str:
        everything, digest = np.arange(self.size), hashlib.sha256()
        for strip in strips(self.size, self.size):
            digest.update(self.entries(everything[strip], everything).astype("<f8").tobytes())
        vectors = self.known_solution() if self._whole_rhs is None else self._whole_rhs
        digest.update(np.asarray(vectors, "<f8").tobytes())
        return f"sha256 {digest.hexdigest()}"


def _open(given: ArrayLike | str | Path, role: str, dataset_names: tuple[str, ...]) -> Source:
    """A file's kind is told by its first bytes, not by its name."""
    if not isinstance(given, str | Path):
        return ArraySource(np.asarray(given), role)
    path, dataset = Path(given), None
    if not path.exists() and ":" in str(given):
        file_name, _, dataset = str(given).rpartition(":")
        path = Path(file_name)
    try:
        with path.open("rb") as file:
            signature = file.read(6)
    except OSError as error:
        raise InputError(f"cannot read {role} from {path}: {error.strerror}") from None
    if dataset or Hdf5Source.recognises(path):
        return Hdf5Source(path, dataset, dataset_names)
    if signature == b"\x93NUMPY":
        return open_npy(path)
    if signature.startswith(b"PK"):
        raise InputError(f"{path} is a zip or .npz archive; save {role} alone, with numpy.save")
    return MatrixMarketSource(path)
