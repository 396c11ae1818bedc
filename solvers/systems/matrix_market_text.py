"""The text of a Matrix Market file, as people save it.

SciPy reads the header. Its reader of entries does not serve: it takes "1,5" and "1d3" for 1.
"""

import io
import re
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import scipy  # It loads scipy.io on first use, which spares most runs the time.

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.text import NotText, numbered_lines

#: Rows and columns, counted from 0, and values.
Entries = tuple[Indices, Indices, Doubles]

_LINES_BEFORE_BANNER = 50
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER = re.compile(r"[\s\"]*%+\s*MatrixMarket", re.IGNORECASE)
_EXPONENT_LETTERS = dict.fromkeys("dDqQ", "e")
# Fortran leaves the letter out of an exponent with three digits, as in 0.25-119.
_BARE_EXPONENT = re.compile(r"(\.\d*+)(?=[-+]\d{3}(?!\S))")
_WANTED = {1: "one number", 2: "a row and a column", 3: "a row, a column and a number"}


class MatrixMarketText:
    """What the header says, and how to read any run of the lines after it."""

    def __init__(self, path: Path) -> None:
        self._path, lines = path, numbered_lines(path)
        banner = None
        with suppress(NotText):
            start = islice(lines, _LINES_BEFORE_BANNER)
            banner = next((line for _, line in start if _BANNER.match(line)), None)
        if banner is None:
            raise InputError(
                f"{path} is not .npy or HDF5, and has no %%MatrixMarket line at its top"
            )
        kind = " ".join([*re.findall(r"[a-z-]+", banner.lower())[1:], "general"][:4])
        if "complex" in kind:
            raise InputError(f"{path} is complex; only real systems are supported")
        if "unsigned" in kind and "skew" in kind:
            raise InputError(f"{path} is unsigned, so it cannot be skew-symmetric; mark it general")
        kind = kind.replace("unsigned-integer", "integer")
        data = (pair for pair in lines if pair[1].lstrip(' \t;,"')[:1] not in ("", "%", "#"))
        self._header_lines, sizes = next(data, (0, ""))
        # Sizes are whole numbers, so a comma between them shows that commas separate fields.
        separators = dict.fromkeys(';",' if "," in sizes else ';"', " ")
        self._spelling = str.maketrans(separators | _EXPONENT_LETTERS | {"\u2212": "-", "#": "%"})
        header = f"%%MatrixMarket {kind}\n{' '.join(sizes.translate(self._spelling).split())}\n"
        try:
            rows, columns, count, layout, field, symmetry = scipy.io.mminfo(io.StringIO(header))
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{path}: cannot read a {kind!r} with the sizes {sizes[:60]!r} ({error})"
            ) from None
        self.shape, self.is_sparse = (rows, columns), layout == "coordinate"
        self.mirror_sign = _MIRROR_SIGNS[symmetry]
        if self.mirror_sign and rows != columns:
            raise InputError(f"{path} is {symmetry}, so it must be square")
        self._fields = 1 if not self.is_sparse else 2 if field == "pattern" else 3
        is_triangle = self.mirror_sign and not self.is_sparse
        self.count = rows * (rows + self.mirror_sign) // 2 if is_triangle else count

    def parse(self, text: str, lines_before: int) -> Doubles:
        """One row of numbers for each entry in the text."""
        skipped = max(0, self._header_lines - lines_before)
        lines = text.translate(self._spelling).split("\n")[skipped:]
        if (numbers := self._numbers(lines)) is not None:
            return numbers
        lines = _BARE_EXPONENT.sub(r"\1e", "\n".join(lines)).split("\n")
        if (numbers := self._numbers(lines)) is not None:
            return numbers
        bad = next(i for i, line in enumerate(lines) if self._numbers([line]) is None)
        wanted, found = _WANTED[self._fields], text.split("\n")[skipped + bad].strip()
        if self.is_sparse:
            wanted += " inside the {} x {} matrix, counted from 1".format(*self.shape)
        hint = "; write decimals with a point" if "," in lines[bad] else ""
        raise InputError(
            f"{self._path}, line {lines_before + skipped + bad + 1}: expected {wanted}, but found "
            f"{found[:60]!r}{'; the file looks truncated' if bad == len(lines) - 1 else hint}"
        )

    def entries(self, numbers: Doubles, entries_before: int) -> Entries:
        """As they are listed, without their mirror images."""
        if self.is_sparse:
            rows, columns = numbers[:, :2].T.astype(np.int64) - 1
            return rows, columns, numbers[:, 2].copy() if self._fields == 3 else np.ones(len(rows))
        # An array is listed by columns, and a symmetric one from the diagonal down.
        tops = np.zeros(self.shape[1], np.int64)
        if self.mirror_sign:
            tops = np.arange(self.shape[1]) + (self.mirror_sign < 0)
        ends, places = np.cumsum(self.shape[0] - tops), entries_before + np.arange(len(numbers))
        columns = np.searchsorted(ends, places, "right")
        return self.shape[0] - (ends[columns] - places), columns, numbers[:, 0]

    def _numbers(self, lines: list[str]) -> Doubles | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of lines with no data.
                numbers = np.loadtxt(lines, comments="%", ndmin=2)
        except ValueError:
            return None
        if numbers.size == 0:
            return np.empty((0, self._fields))
        if numbers.shape[1] != self._fields:
            return None
        places = numbers[:, :2]
        is_inside = (places >= 1) & (places <= self.shape) & (places == places.round())
        return numbers if not self.is_sparse or is_inside.all() else None
