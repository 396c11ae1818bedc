"""A Matrix Market file. The ranks share its parsing, and each keeps one run of rows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # It loads scipy.sparse on first use, which spares most runs the time.

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.systems.arrays import Source
from solvemeter.solvers.systems.base import own_lines
from solvemeter.solvers.systems.matrix_market_text import Entries, MatrixMarketText
from solvemeter.text import share_of_blocks


class _OneProcess:
    """A communicator for reading the whole file alone, which needs no MPI."""

    rank, size = 0, 1

    def allgather(self, value: Any) -> list[Any]:
        return [value]

    def alltoall(self, values: list[Any]) -> list[Any]:
        return values


class MatrixMarketSource(Source):
    def __init__(self, path: Path) -> None:
        self.name, self._path, self._text = str(path), path, MatrixMarketText(path)
        rows, columns = self.shape = self._text.shape
        self.held_bytes = 80 * self._text.count if self._text.is_sparse else 8 * rows * columns
        self._held_rows = range(0)
        self._held: Any = None

    def block(self, rows: Indices, columns: Indices) -> Doubles:
        if rows.min() not in self._held_rows or rows.max() not in self._held_rows:
            self.hold_own_rows(_OneProcess())  # type: ignore[arg-type]
        block = self._held[rows - self._held_rows.start][:, columns]
        return block.toarray() if self._text.is_sparse else block

    def hold_own_rows(self, comm: Comm) -> None:
        own = own_lines(self.shape[0], comm.rank, comm.size)
        wanted = range(own[0], own[-1] + 1) if len(own) else range(0)
        has_own = self._held is not None and wanted in (self._held_rows, range(0))
        if all(comm.allgather(has_own or len(self._held_rows) == self.shape[0])):
            return
        self._held_rows, self._held, shape = range(0), None, (len(own), self.shape[1])
        if self._text.is_sparse:
            received = list(self._receive(comm))
            held = collectively(comm, partial(self._sparse, received, shape))
        else:
            held = np.zeros(shape)
            for _, (rows, columns, values) in self._receive(comm):
                held[rows, columns] = values
        self._held_rows, self._held = wanted, held

    def _receive(self, comm: Comm) -> Iterator[tuple[bool, Entries]]:
        """The entries of this rank's rows, counted from its first; and if they are mirrored."""
        height, sign = -(-self.shape[0] // comm.size), self._text.mirror_sign

        def exchange(rows: Indices, columns: Indices, values: Doubles) -> list[Entries]:
            owners, own_rows = np.divmod(rows, height)
            order = np.argsort(owners, kind="stable")
            parts = np.split(order, np.searchsorted(owners[order], range(1, comm.size)))
            return comm.alltoall([(own_rows[part], columns[part], values[part]) for part in parts])

        for rows, columns, values in self._parse_share(comm):
            yield from ((False, entries) for entries in exchange(rows, columns, values))
            if sign:
                off = rows != columns
                images = exchange(columns[off], rows[off], sign * values[off])
                yield from ((True, entries) for entries in images)

    def _parse_share(self, comm: Comm) -> Iterator[Entries]:
        """One block of text on each rank at a time, so that all know its place in the file."""
        blocks, declared = share_of_blocks(self._path, comm.rank, comm.size), self._text.count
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
        """Repeated entries add up, as in the format's other readers."""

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
