"""Matrix Market files, as people save them.

SciPy's reader is not used: it takes "1,5" for 1, and does not say which line is at fault.
"""

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.

from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.errors import InputError

_LINES_BEFORE_BANNER = 50
_LINES_PER_BATCH = 100_000
_LONGEST_LINE = 10_000
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER = re.compile(r"[\s\"]*%+\s*MatrixMarket", re.IGNORECASE)
_FORTRAN_EXPONENT = str.maketrans("dD\N{MINUS SIGN}", "ee-")

_Lines = Iterator[tuple[int, str]]


class MatrixMarketSource:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        with self._lines() as lines:
            self._read_header(lines)
        rows, columns = self.shape
        self.resident_bytes = 80 * self._count if self._is_sparse else 16 * rows * columns

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        if isinstance(self._matrix, np.ndarray):
            return self._matrix[np.ix_(rows, columns)]
        return np.asarray(self._matrix[rows][:, columns].toarray())

    @contextmanager
    def _lines(self) -> Iterator[_Lines]:
        try:
            with self._path.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                text = io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace")
                yield enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is truncated or damaged ({error})") from None

    def _read_header(self, lines: _Lines) -> None:
        start = islice(lines, _LINES_BEFORE_BANNER)
        banner = next((line for _, line in start if _BANNER.match(line)), None)
        if banner is None:
            raise InputError(
                f"{self.name} is not .npy or HDF5, and has no %%MatrixMarket line at its top"
            )
        words = re.findall(r"[a-z-]+", banner.lower())[1:]
        if "complex" in words:
            raise InputError(f"{self.name} is complex; only real systems are supported")
        _, layout, field, symmetry = [*words, "general", "", "", ""][:4]
        if (
            layout not in ("coordinate", "array")
            or field not in ("real", "double", "integer", "pattern")
            or symmetry not in _MIRROR_SIGNS
        ):
            raise InputError(f"{self.name}: cannot read a file of the kind {' '.join(words)!r}")
        self._is_sparse, self._mirror_sign = layout == "coordinate", _MIRROR_SIGNS[symmetry]
        self._fields = 1 if not self._is_sparse else 2 if field == "pattern" else 3

        number, line = next((pair for pair in lines if _is_data(pair[1])), (0, ""))
        # Sizes are whole numbers, so a comma between them shows that commas separate fields.
        self._separators = str.maketrans(dict.fromkeys(';",' if "," in line else ';"', " "))
        sizes = line.translate(self._separators).split()
        if len(sizes) != 2 + self._is_sparse or not all(map(str.isdecimal, sizes)):
            wanted = "rows, columns and entries" if self._is_sparse else "rows and columns"
            place = f"line {number} is {line.strip()[:60]!r}" if number else "the file ends"
            raise InputError(f"{self.name}: expected the numbers of {wanted}, but {place}")
        rows, columns = self.shape = int(sizes[0]), int(sizes[1])
        if self._mirror_sign and rows != columns:
            raise InputError(f"{self.name} is {symmetry}, so it must be square")
        dense_count = (
            rows * (rows + self._mirror_sign) // 2 if self._mirror_sign else rows * columns
        )
        self._count = int(sizes[2]) if self._is_sparse else dense_count

    @cached_property
    def _matrix(self) -> "Doubles | scipy.sparse.csr_array":
        batches = [np.empty((0, self._fields))]
        with self._lines() as lines:
            self._read_header(lines)
            data = (pair for pair in lines if _is_data(pair[1]))
            # One line past the declared count is enough to refuse the file.
            data_lines = islice(data, min(self._count + 1, 2**62))
            while batch := list(islice(data_lines, _LINES_PER_BATCH)):
                batches.append(self._parse(batch))
        numbers = np.concatenate(batches)
        del batches
        if len(numbers) < self._count:
            raise InputError(
                f"{self.name} is truncated: it has {len(numbers)} of its {self._count} entries"
            )
        if len(numbers) > self._count:
            raise InputError(f"{self.name} has more entries than the {self._count} it declares")
        return self._sparse(numbers) if self._is_sparse else self._dense(numbers[:, 0])

    def _parse(self, batch: list[tuple[int, str]]) -> Doubles:
        text = "".join(line for _, line in batch)
        text = text.translate(self._separators).translate(_FORTRAN_EXPONENT)
        try:
            with warnings.catch_warnings(action="ignore"):
                numbers = np.loadtxt(io.StringIO(text), comments="%", ndmin=2)
            if numbers.shape == (len(batch), self._fields) and self._are_inside(numbers):
                return numbers
        except ValueError:
            pass
        if len(batch) > 1:
            middle = len(batch) // 2
            return np.concatenate([self._parse(batch[:middle]), self._parse(batch[middle:])])
        number, line = batch[0]
        wanted = ("one number", "a row and a column", "a row, a column and a number")
        inside = " inside the {} x {} matrix, counted from 1".format(*self.shape) * self._is_sparse
        hint = "; write decimals with a point" if "," in text else ""
        if not line.endswith("\n"):
            hint = "; the file looks truncated"
        raise InputError(
            f"{self.name}, line {number}: expected {wanted[self._fields - 1]}{inside}, "
            f"but found {line.strip()[:60]!r}{hint}"
        )

    def _are_inside(self, numbers: Doubles) -> bool:
        if not self._is_sparse:
            return True
        places = numbers[:, :2]
        return bool(((places >= 1) & (places <= self.shape) & (places == places.round())).all())

    def _sparse(self, numbers: Doubles) -> "scipy.sparse.csr_array":
        """Repeated entries add up, as in the format's other readers."""
        rows, columns = numbers[:, :2].T.astype(np.int64) - 1
        values = numbers[:, 2] if self._fields == 3 else np.ones(len(numbers))
        matrix = scipy.sparse.csr_array((values, (rows, columns)), self.shape)
        if not self._mirror_sign:
            return matrix
        lower, upper = scipy.sparse.tril(matrix, -1), scipy.sparse.triu(matrix, 1)
        if lower.astype(bool).multiply(upper.T.astype(bool)).count_nonzero():
            raise InputError(
                f"{self.name} is marked symmetric but lists both triangles; mark it general"
            )
        return scipy.sparse.csr_array(matrix + self._mirror_sign * (lower + upper).T)

    def _dense(self, values: Doubles) -> Doubles:
        if not self._mirror_sign:
            return values.reshape(self.shape, order="F")
        matrix, used = np.zeros(self.shape), 0
        for column in range(len(matrix)):
            first = column + (self._mirror_sign < 0)
            part = values[used : (used := used + len(matrix) - first)]
            matrix[column, first:], matrix[first:, column] = self._mirror_sign * part, part
        return matrix


def _is_data(line: str) -> bool:
    return line.lstrip(' \t\n;,"')[:1] not in ("", "%", "#")
