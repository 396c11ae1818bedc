"""Benchmark systems that are generated from a seed."""

from functools import cached_property

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.base import System, seeded_solution, uniform

_MAX_CONDITION = 1e15
_MATRIX_STREAM, _CIRCULANT_STREAM = 0, 2


class GeneratedSystem(System):
    """A dense random system with a known solution, generated from a seed.

    For one seed the system is the same on every process grid, and each rank generates only the
    entries that it needs. The system is a benchmark, so only the backward errors decide whether its
    x passes.

    Parameters
    ----------
    size : int
        The order n of the matrix, up to 10⁸.
    seed : int, default 0
        The seed of the matrix and of the solution, from 0 to 2⁶³ - 1.
    condition : float, optional
        The condition number in the 2-norm, from 1 to 10¹⁵. The matrix is then a shuffled circulant
        whose singular values fall geometrically from 1 to `1 / condition`. By default the entries
        are uniform in (-1, 1).
    nrhs : int, default 1
        The number of right-hand sides, up to 100,000.

    Attributes
    ----------
    size, nrhs, seed : int
        The arguments of the same names.
    condition : float or None
        The argument of the same name.

    Raises
    ------
    InputError
        If an argument is outside its range.

    Examples
    --------
    >>> import numpy as np
    >>> from solvemeter import GeneratedSystem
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
        if condition is not None and not 1 <= condition <= _MAX_CONDITION:
            raise InputError(f"the condition number must be from 1 to 1e15, not {condition:g}")
        if size == 1 and condition not in (None, 1):
            raise InputError("a matrix of size 1 has the condition number 1, and no other")
        self.size, self.nrhs, self.seed, self.condition = size, nrhs, seed, condition

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """Generate the block of the matrix at the given global rows and columns."""
        if self._circulant:
            return self._circulant.entries(rows, columns)
        return uniform(rows, columns, self.seed, _MATRIX_STREAM)

    def rhs(self, rows: Indices) -> Doubles | None:
        """Return the given rows of b, or None without a `condition`.

        None means that b is A times `known_solution()`.
        """
        return self._circulant.times(self.known_solution())[rows] if self._circulant else None

    def known_solution(self) -> Doubles:
        """Return the exact solution x, with shape `(size, nrhs)`."""
        return seeded_solution(np.arange(self.size), self.nrhs, self.seed)

    def identity(self) -> str:
        """Return the seed and the condition number as text, which identifies checkpoints."""
        condition = "" if self.condition is None else f", condition {float(self.condition)!r}"
        return f"seed {self.seed}{condition}"

    @cached_property
    def _circulant(self) -> "_ShuffledCirculant | None":
        if self.condition is None:
            return None
        return _ShuffledCirculant(self.size, self.seed, self.condition)


class _ShuffledCirculant:
    """A random dense matrix with a chosen condition number, whose entries cost one look-up each.

    A circulant's singular values are the magnitudes of its Fourier coefficients. Random phases make
    it dense with no dominant entries. Shuffling and negating rows and columns hides its structure
    and changes no singular value.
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
        """Return A·x, computed with the FFT."""
        shuffled = np.empty_like(x)
        shuffled[self._column_places] = x * self._column_signs[:, None]
        transformed = np.fft.rfft(shuffled, axis=0) * self._spectrum[:, None]
        product: Doubles = np.fft.irfft(transformed, len(x), axis=0)[self._row_places]
        return product * self._row_signs[:, None]
