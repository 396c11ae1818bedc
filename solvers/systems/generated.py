"""Systems made from a seed."""

from functools import cached_property

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.base import System, seeded_solution, uniform

LARGEST_CONDITION = 1e15
_MATRIX_STREAM, _CIRCULANT_STREAM = 0, 2


class GeneratedSystem(System):
    """A dense system with a known solution. For one seed it is the same on every grid.

    Entries are uniform in (-1, 1). With `condition`, the singular values fall geometrically from 1
    to 1/condition instead.

    >>> system = GeneratedSystem(50, condition=1000)
    >>> round(float(np.linalg.cond(system.entries(np.arange(50), np.arange(50)))))
    1000
    """

    is_benchmark = True

    def __init__(
        self, size: int, *, seed: int = 0, condition: float | None = None, nrhs: int = 1
    ) -> None:
        require_count("size", size)
        require_count("number of right-hand sides", nrhs)
        require_count("seed", seed)
        if condition is not None and not 1 <= condition <= LARGEST_CONDITION:
            raise InputError(f"the condition number must be from 1 to 1e15, not {condition:g}")
        if size == 1 and condition not in (None, 1):
            raise InputError("a matrix of size 1 has the condition number 1, and no other")
        self.size, self.nrhs, self.seed, self.condition = size, nrhs, seed, condition

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        if self._circulant:
            return self._circulant.entries(rows, columns)
        return uniform(rows, columns, self.seed, _MATRIX_STREAM)

    def rhs(self, rows: Indices) -> Doubles | None:
        return self._circulant.times(self.known_solution())[rows] if self._circulant else None

    def known_solution(self) -> Doubles:
        return seeded_solution(self.size, self.nrhs, self.seed)

    def identity(self) -> str:
        condition = "" if self.condition is None else f", condition {float(self.condition)!r}"
        return f"seed {self.seed}{condition}"

    @cached_property
    def _circulant(self) -> "_ShuffledCirculant | None":
        if self.condition is None:
            return None
        return _ShuffledCirculant(self.size, self.seed, self.condition)


class _ShuffledCirculant:
    """A circulant's singular values are the sizes of its Fourier coefficients.

    Random phases make it dense with no dominant entries. Shuffling and negating rows and columns
    hides its structure and changes no singular value. An entry then costs one look-up.
    """

    def __init__(self, size: int, seed: int, condition: float) -> None:
        draws = uniform(np.arange(6), np.arange(size), seed, _CIRCULANT_STREAM)
        self._row_places, self._column_places = draws[:2].argsort(kind="stable")
        self._row_signs, self._column_signs = np.sign(draws[2:4])
        count = size // 2 + 1
        phases = np.exp(1j * np.pi * draws[4, :count])
        phases[[0] if size % 2 else [0, -1]] = 1  # These coefficients of a real vector are real.
        sizes = np.geomspace(1, 1 / condition, count)[draws[5, :count].argsort(kind="stable")]
        self._spectrum = sizes * phases
        self._first_column = np.fft.irfft(self._spectrum, size)

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        # A negative index wraps around, as the circulant does.
        offsets = self._row_places[rows, None] - self._column_places[columns]
        block: Doubles = self._first_column[offsets]
        block *= self._row_signs[rows, None]
        block *= self._column_signs[columns]
        return block

    def times(self, x: Doubles) -> Doubles:
        shuffled = np.empty_like(x)
        shuffled[self._column_places] = x * self._column_signs[:, None]
        transformed = np.fft.rfft(shuffled, axis=0) * self._spectrum[:, None]
        product: Doubles = np.fft.irfft(transformed, len(x), axis=0)[self._row_places]
        return product * self._row_signs[:, None]
