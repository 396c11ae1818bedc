"""The reader of Matrix Market files, which accepts the variants that people commonly save.

The ranks share the parsing, and each keeps one range of rows. SciPy reads the header. Its reader of
entries is not used, because it takes "1,5" and "1d3" for 1.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # It loads scipy.io on first use, which spares most runs the time.

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.arrays import Source
from solvemeter.solvers.systems.sparse_rows import Entries, own_range, send_to_owners
from solvemeter.text import NotText, blocks_for_reader, numbered_lines

_LINES_BEFORE_BANNER = 50
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER = re.compile(r"[\s\"]*%+\s*MatrixMarket", re.IGNORECASE)
_EXPONENT_LETTERS = dict.fromkeys("dDqQ", "e")
# Fortran leaves the letter out of an exponent with three digits, as in 0.25-119.
_BARE_EXPONENT = re.compile(r"(\.\d*+)(?=[-+]\d{3}(?!\S))")
_WANTED = {1: "one number", 2: "a row and a column", 3: "a row, a column and a number"}


class MatrixMarketSource(Source):
    """A matrix in a Matrix Market file, of which each rank keeps one range of rows in memory."""

    def __init__(self, path: Path) -> None:
        self.name, self._path, self._text = str(path), path, MatrixMarketText(path)
        rows, columns = self.shape = self._text.shape
        self.held_bytes = 80 * self._text.count if self._text.is_sparse else 8 * rows * columns
        if self._text.is_sparse:
            self.stored_entries = self._text.count * (1 + abs(self._text.mirror_sign))
        self._held_rows = range(0)
        self._held: Any = None

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        if rows.min() not in self._held_rows or rows.max() not in self._held_rows:
            self.hold_own_rows(_OneProcess())  # type: ignore[arg-type]
        block = self._held[rows - self._held_rows.start][:, columns]
        return block.toarray() if self._text.is_sparse else block

    def sparse_rows(self, comm: Comm) -> Any:
        self.hold_own_rows(comm)
        own, held = own_range(self.shape[0], comm.rank, comm.size), self._held_rows
        if own == held:
            return self._held
        return self._held[own.start - held.start : own.stop - held.start] if own else self._held[:0]

    def hold_own_rows(self, comm: Comm) -> None:
        wanted = own_range(self.shape[0], comm.rank, comm.size)
        has_own = self._held is not None and wanted in (self._held_rows, range(0))
        if all(comm.allgather(has_own or len(self._held_rows) == self.shape[0])):
            return
        self._held_rows, self._held, shape = range(0), None, (len(wanted), self.shape[1])
        if self._text.is_sparse:
            received = list(self._receive(comm))
            held = collectively(comm, partial(self._sparse, received, shape))
        else:
            held = np.zeros(shape)
            for _, (rows, columns, values) in self._receive(comm):
                held[rows, columns] = values
        self._held_rows, self._held = wanted, held

    def _receive(self, comm: Comm) -> Iterator[tuple[bool, Entries]]:
        """Parse the file collectively, and yield batches of the entries in this rank's rows.

        Rows are counted from this rank's first. Each batch comes with a flag that says whether its
        entries are mirror images of listed ones.
        """
        sign = self._text.mirror_sign

        def exchange(*entries: Any) -> list[Entries]:
            return send_to_owners(entries, self.shape[0], comm)

        for rows, columns, values in self._parse_share(comm):
            yield from ((False, entries) for entries in exchange(rows, columns, values))
            if sign:
                off = rows != columns
                images = exchange(columns[off], rows[off], sign * values[off])
                yield from ((True, entries) for entries in images)

    def _parse_share(self, comm: Comm) -> Iterator[Entries]:
        """Parse this rank's blocks of the text, and yield the entries of each. Collective.

        The ranks take one block each at a time, so that each knows its block's position in the
        file. Raises `InputError` unless the file has exactly the number of entries that it
        declares.
        """
        blocks, declared = blocks_for_reader(self._path, comm.rank, comm.size), self._text.count
        lines = count = 0
        while True:
            text = collectively(comm, partial(next, blocks, ""))
            line_counts, lengths = np.array(comm.allgather((text.count("\n"), len(text)))).T
            if not lengths.any():
                break
            lines_before = lines + line_counts[: comm.rank].sum()
            numbers = collectively(comm, partial(self._text.parse, text, lines_before))
            counts = comm.allgather(len(numbers))
            if count + sum(counts) > declared:
                raise InputError(f"{self.name} has more entries than the {declared} it declares")
            yield self._text.entries(numbers, count + sum(counts[: comm.rank]))
            lines, count = lines + line_counts.sum(), count + sum(counts)
        if count < declared:
            raise InputError(f"{self.name} is truncated: it has {count} of its {declared} entries")

    def _sparse(self, received: list[tuple[bool, Entries]], shape: tuple[int, int]) -> Any:
        """Build this rank's rows as a SciPy CSR array, from the batches that `_receive` yielded.

        Repeated entries add up, as in other readers of the format. Raises `InputError` if a
        symmetric file lists both an entry and its mirror image.
        """

        def matrix(mirrored: bool) -> Any:
            parts = [entries for is_mirrored, entries in received if is_mirrored == mirrored]
            if not parts:
                return scipy.sparse.csr_array(shape)
            rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
            return scipy.sparse.csr_array((values, (rows, columns)), shape)

        listed, images = matrix(False), matrix(True)
        if listed.astype(bool).multiply(images.astype(bool)).count_nonzero():
            raise InputError(
                f"{self.name} is marked symmetric but lists both triangles; mark it general"
            )
        return listed + images


class MatrixMarketText:
    """A Matrix Market file's header, and a parser for any range of the lines that follow it."""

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
        """Parse lines of the file into an array with one row of numbers for each matrix entry.

        `lines_before` is the number of lines in the file before `text`. Header lines are skipped,
        and a line that is not a valid entry raises `InputError`.
        """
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
        """Convert parsed numbers to rows, columns and values, without mirroring symmetric entries.

        `entries_before` is the number of entries in the file before these.
        """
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
        """Parse lines into rows of numbers, or return None if a line is not a valid entry."""
        try:
            with warnings.catch_warnings(action="ignore"):  # NumPy warns if there is no data.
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


class _OneProcess:
    """A substitute for a communicator of one process, to read the whole file without MPI."""

    rank, size = 0, 1

    def allgather(self, value: Any) -> list[Any]:
        return [value]

    def alltoall(self, values: list[Any]) -> list[Any]:
        return values
