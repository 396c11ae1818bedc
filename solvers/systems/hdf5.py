"""A matrix in an HDF5 dataset."""

from pathlib import Path

import h5py
import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.systems.arrays import Source, real_matrix_shape

_CHUNK_CACHE_BYTES = 2**26


class Hdf5Source(Source):
    """Without a `dataset`, it takes the only one, or the one with a usual name."""

    def __init__(self, path: Path, dataset: str | None, usual_names: tuple[str, ...]) -> None:
        try:
            file = h5py.File(path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE_BYTES)
        except OSError as error:
            raise InputError(f"{path} is truncated, damaged or not HDF5 ({error})") from None
        self._dataset = _choose_dataset(file, path, dataset, usual_names)
        self.name = f"{path}:{self._dataset.name}"
        self.shape = real_matrix_shape(self.name, self._dataset.shape or (), self._dataset.dtype)
        # MATLAB writes by columns, so its matrices appear transposed.
        self.is_by_columns = "MATLAB_class" in self._dataset.attrs and self._dataset.ndim == 2
        if self.is_by_columns:
            self.shape = self.shape[1], self.shape[0]

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        if self.is_by_columns:
            return self._stored_block(columns, rows).T
        return self._stored_block(rows, columns)

    def _stored_block(self, lines: Indices, places: Indices) -> Doubles:
        runs = np.split(lines, np.flatnonzero(np.diff(lines) != 1) + 1)
        try:
            parts = (self._dataset[run[0] : run[-1] + 1].reshape(len(run), -1) for run in runs)
            return np.vstack([part[:, places] for part in parts], dtype=np.float64)
        except OSError as error:
            raise InputError(f"{self.name} is damaged ({error})") from None


def _choose_dataset(
    file: h5py.File, path: Path, wanted: str | None, usual_names: tuple[str, ...]
) -> h5py.Dataset:
    names: list[str] = []
    file.visit(lambda name: names.append(name) if isinstance(file[name], h5py.Dataset) else None)
    if wanted:
        matches = [name for name in names if name == wanted.strip("/")]
    elif len(names) == 1:
        matches = names
    else:
        matches = [name for name in names if name.rpartition("/")[2].lower() in usual_names]
    if len(matches) != 1:
        problem = f"has no dataset {wanted}" if wanted else "does not say which dataset to use"
        listed = ", ".join(names[:10]) or "none"
        raise InputError(f"{path} {problem}; name one as {path}:DATASET (it has: {listed})")
    return file[matches[0]]
