"""A stored matrix, of which blocks can be read."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.errors import InputError


class Source(Protocol):
    """Opening one reads its header alone, so that an impossible size is refused at once."""

    name: str
    shape: tuple[int, int]
    resident_bytes: int

    def block(self, rows: Indices, columns: Indices) -> Doubles: ...


class ArraySource:
    resident_bytes = 0

    def __init__(self, array: NDArray[Any], name: str) -> None:
        self.name, self.shape = name, real_matrix_shape(name, array.shape, array.dtype)
        self._array = array.reshape(self.shape)

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        return np.asarray(self._array[np.ix_(rows, columns)], np.float64)


def open_npy(path: Path) -> ArraySource:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        if "object" in str(error).lower():
            raise InputError(f"{path} holds Python objects; save an array of numbers") from None
        raise InputError(f"{path} is truncated or damaged ({error}); save it again") from None
    return ArraySource(array, str(path))


def real_matrix_shape(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int]:
    """The shape as a matrix; a vector is one column."""
    if dtype.kind == "c":
        raise InputError(f"{name} is complex; only real systems are supported")
    if dtype.kind not in "fiub":
        raise InputError(f"{name} holds {dtype}, not real numbers")
    if len(shape) not in (1, 2):
        raise InputError(f"{name} has {len(shape)} dimensions; it must be a matrix or a vector")
    return shape[0], shape[1] if len(shape) == 2 else 1
