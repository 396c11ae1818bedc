"""Reading one rank's transfers: its sends, its receives and its shares in collective operations.

interception/native/transfers.h describes the logs.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.communicators import Contexts
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of

SEND, RECEIVE, COLLECTIVE = 2, 3, 4
_STARTS, _FINISHES, _SYNCHRONOUS, _PACKED, _CANCELLED = 1, 2, 4, 8, 16
_OWN_ROOT = -2
_FIELDS = [
    *(("serial", "i8"), ("burst", "i8"), ("bytes", "i8"), ("own_bytes", "i8")),
    *(("context", "i4"), ("peer", "i4"), ("tag", "i4"), ("kind", "i2"), ("flags", "i2")),
]


class RankTransfers:
    """The logs of one rank's transfers, which are read in pieces so that memory stays small.

    `first_burst` is the row at which the rank's bursts start in the run's table. `rows` is the
    length of the logs, and `is_whole` says whether they have every transfer up to their end.
    """

    def __init__(self, rank: int, logs: ProcessLogs, contexts: Contexts, first_burst: int) -> None:
        self._rank, self._logs, self._contexts = rank, logs, contexts
        opened, self.is_whole = logs.open("transfers", _FIELDS)
        self.is_whole &= bool(opened) and not any(log.head.is_cut_short for log in opened.values())
        self._threads = {n: log for n, log in opened.items() if log.rows and n in logs.bursts}
        self.rows = sum(len(log.rows) for log in self._threads.values())
        lengths = np.array([len(log.rows) for log in logs.bursts.values()], np.int64)
        firsts = first_burst + lengths.cumsum() - lengths
        self._first_bursts = dict(zip(logs.bursts, firsts.tolist(), strict=True))

    def count_collectives(self, pieces: int) -> NDArray[np.int64]:
        """Return how many collective operations the rank started in each of the run's contexts."""
        counts = np.zeros(self._contexts.count, np.int64)
        for piece in self._pieces(pieces):
            is_start = (piece["kind"] == COLLECTIVE) & (piece["flags"] & _STARTS > 0)
            contexts = self._contexts.look_up(self._rank, piece["context"][is_start])
            np.add.at(counts, contexts["number"][contexts["size"] > 1], 1)
        return counts

    def read(self, pieces: int) -> Iterator[Table]:
        """Yield the transfers in the order in which they started, in at most `pieces` tables.

        The columns are `rank`, `kind`, `context`, `communicator`, `peer` (a rank of the run, or
        -1), `tag`, `bytes`, `own_bytes`, `synchronous` and `packed`.
        `burst` and `done_burst` are the rows of
        the calls that started and finished a transfer, or -1 if those are not in the run.
        `start_seconds` is when the first began, and `done_seconds` when the second returned.
        Cancelled transfers are left out, and so are the collective operations of a single rank.
        """
        distant = joined([_without_own_start(piece) for piece in self._pieces(pieces)])
        for piece in self._pieces(pieces):
            starts = rows_of(piece, piece["flags"] & _STARTS > 0)
            starts = rows_of(starts, np.argsort(starts["serial"], kind="stable"))
            finishes = joined([rows_of(piece, piece["flags"] & _FINISHES > 0), distant])
            yield self._describe(starts, finishes)

    def _pieces(self, count: int) -> Iterator[Table]:
        """Yield the logs' rows in pieces, with a column `thread`.

        The transfers of several threads are in order only when taken together, so they are one
        piece.
        """
        count = 1 if len(self._threads) > 1 else count
        for piece in range(count if self._threads else 0):
            tables = []
            for thread, log in self._threads.items():
                first, end = (len(log.rows) * edge // count for edge in (piece, piece + 1))
                rows = log.read(log.rows[first:end])
                table = {name: rows[name] for name, _ in _FIELDS}
                tables.append(table | {"thread": np.full(len(rows), thread, np.int16)})
            yield joined(tables)

    def _describe(self, starts: Table, finishes: Table) -> Table:
        """Join the starts of transfers with their finishes, as the table that `read` describes."""
        places = np.searchsorted(starts["serial"], finishes["serial"])
        has_start = np.append(starts["serial"], -1)[places] == finishes["serial"]
        ends = {name: column.copy() for name, column in starts.items()}
        ends["burst"][:] = -1
        for name, column in ends.items():
            column[places[has_start]] = finishes[name][has_start]

        contexts = self._contexts.look_up(self._rank, starts["context"])
        peers = self._contexts.ranks_of(contexts, ends["peer"])
        is_collective = starts["kind"] == COLLECTIVE
        burst, start_seconds, _ = self._calls(starts)
        done_burst, _, done_seconds = self._calls(ends)
        table = {
            "rank": np.full(len(peers), self._rank, np.int32),
            "kind": starts["kind"],
            "context": contexts["number"],
            "communicator": contexts["communicator"],
            "peer": np.where(is_collective & (ends["peer"] == _OWN_ROOT), self._rank, peers),
            "tag": ends["tag"],
            "bytes": ends["bytes"],
            "own_bytes": np.where(ends["own_bytes"] < 0, np.nan, ends["own_bytes"]),
            "synchronous": starts["flags"] & _SYNCHRONOUS > 0,
            "packed": starts["flags"] & _PACKED > 0,
            "burst": burst,
            "done_burst": done_burst,
            "start_seconds": start_seconds,
            "done_seconds": done_seconds,
        }
        has_partner = np.where(is_collective, contexts["size"] > 1, peers >= 0)
        return rows_of(table, has_partner & (ends["flags"] & _CANCELLED == 0))

    def _calls(self, transfers: Table) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the row in the run's bursts of each transfer's call, and when it began and ended.

        These are -1 and NaN for a call that is not in the run.
        """
        rows, seconds = np.full(len(transfers["burst"]), -1), self._logs.process.seconds
        began, ended = np.full((2, len(rows)), np.nan)
        for thread in self._threads:
            log, own_rows = self._logs.bursts[thread], transfers["burst"]
            is_in_run = (own_rows >= log.rows.start) & (own_rows < log.rows.stop)
            places = np.flatnonzero(is_in_run & (transfers["thread"] == thread))
            rows[places] = self._first_bursts[thread] + own_rows[places] - log.rows.start
            end_ns, call_ns = log.take(own_rows[places], ("end_ns", "call_ns"))
            began[places] = seconds(end_ns)
            ended[places] = np.where(call_ns < 0, np.nan, seconds(end_ns + call_ns))
        return rows, began, ended


def _without_own_start(piece: Table) -> Table:
    """Return the finishes in a piece of the logs whose transfers started in an earlier piece."""
    first_serial = piece["serial"][piece["flags"] & _STARTS > 0].min(initial=np.iinfo(np.int64).max)
    return rows_of(piece, piece["serial"] < first_serial)
