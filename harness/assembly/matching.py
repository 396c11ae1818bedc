"""Matching each receive with its send, and the ranks' shares in each collective operation.

MPI delivers the messages that have the same source, target, communicator and tag in the order of
their sending, and all members of a communicator start its collective operations in the same order.
"""

from collections.abc import Iterator, Mapping
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.communicators import Contexts
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.assembly.transfers import COLLECTIVE, RECEIVE, SEND, RankTransfers
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of

# The logs are read side by side, in rounds of this many rows in all, or on average for each rank.
_ROUND_ROWS, _ROUND_ROWS_PER_RANK = 2**17, 2**10


class Matching:
    """The transfers of all of a run's ranks.

    `is_possible` is false if the logs lack some transfers or communicators. `operations` is the
    number of collective operations.
    """

    def __init__(self, ranks: Mapping[int, ProcessLogs]) -> None:
        self.contexts, first_burst = Contexts(ranks), 0
        self._ranks: list[RankTransfers] = []
        for rank, logs in ranks.items():
            self._ranks.append(RankTransfers(rank, logs, self.contexts, first_burst))
            first_burst += sum(len(log.rows) for log in logs.bursts.values())
        self.is_possible = self.contexts.is_one_world and all(r.is_whole for r in self._ranks)
        round_rows = max(_ROUND_ROWS, _ROUND_ROWS_PER_RANK * len(ranks))
        self._rounds = 1 + sum(each.rows for each in self._ranks) // round_rows
        counts = np.zeros(self.contexts.count, np.int64)
        for each in self._ranks if self.is_possible else ():
            np.maximum(counts, each.count_collectives(self._rounds), out=counts)
        self._first_operations, self.operations = counts.cumsum() - counts, int(counts.sum())

    def rounds(self) -> Iterator[tuple[Table, Table]]:
        """Yield the messages and the shares in collective operations, some of each at a time.

        The messages have the columns of the run's table. The shares have those of
        `RankTransfers.read`, and `operation`.
        """
        readers = [self._numbered(each) for each in self._ranks if each.rows]
        unmatched: list[Table] = []
        for pieces in zip_longest(*readers):
            new = joined([piece for piece in pieces if piece])
            is_share = new["kind"] == COLLECTIVE
            ends = joined([*unmatched, rows_of(new, ~is_share)])
            sends, receives = _pair(ends)
            is_left = np.ones(len(ends["rank"]), bool)
            is_left[sends] = is_left[receives] = False
            unmatched = [rows_of(ends, is_left)]
            shares = rows_of(new, is_share & (np.maximum(new["burst"], new["done_burst"]) >= 0))
            yield _messages(rows_of(ends, sends), rows_of(ends, receives)), shares
        for ends in unmatched:
            yield _half_messages(ends), rows_of(ends, slice(0))

    def _numbered(self, transfers: RankTransfers) -> Iterator[Table]:
        """Yield a rank's transfers, with a column `operation` that is valid for collective ones."""
        next_operations = self._first_operations.copy()
        for piece in transfers.read(self._rounds):
            shares = np.flatnonzero(piece["kind"] == COLLECTIVE)
            shares = shares[np.argsort(piece["context"][shares], kind="stable")]
            contexts = piece["context"][shares]
            earlier_in_piece = np.arange(len(shares)) - np.searchsorted(contexts, contexts)
            piece["operation"] = np.full(len(piece["kind"]), -1)
            piece["operation"][shares] = next_operations[contexts] + earlier_in_piece
            np.add.at(next_operations, contexts, 1)
            yield piece


def _pair(ends: Table) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows of sends, and the rows of the receives that got their messages.

    Each rank's sends and receives must be in the order in which they started.
    """
    is_receive, rank, peer = ends["kind"] == RECEIVE, ends["rank"], ends["peer"]
    route = np.where(is_receive, peer, rank).astype(np.int64) << 32 | np.where(
        is_receive, rank, peer
    )
    envelope = ends["context"].astype(np.int64) << 32 | ends["tag"].astype(np.uint32)
    order = np.lexsort((is_receive, envelope, route))

    # Each channel now has its sends and then its receives. The nth of each belong together.
    starts_channel = np.diff(route[order], prepend=-1) | np.diff(envelope[order], prepend=-1) != 0
    channel, firsts = starts_channel.cumsum() - 1, np.flatnonzero(starts_channel)
    sends_in_channel = np.bincount(channel, ~is_receive[order]).astype(np.intp)
    sends = np.arange(len(order)) - sends_in_channel[channel]
    is_paired = is_receive[order] & (sends - firsts[channel] < sends_in_channel[channel])
    return order[sends[is_paired]], order[is_paired]


def _messages(sends: Table, receives: Table) -> Table:
    """Return the rows of the table of messages, without those that lie wholly outside the run."""
    messages = {
        "source": sends["rank"],
        "target": sends["peer"].astype(np.int32),
        "tag": sends["tag"],
        "communicator": sends["communicator"],
        "bytes": sends["bytes"],
        "send_seconds": sends["start_seconds"],
        "receive_seconds": receives["done_seconds"],
        "send_burst": sends["burst"],
        "send_done_burst": sends["done_burst"],
        "receive_burst": receives["burst"],
        "receive_done_burst": receives["done_burst"],
        "synchronous": sends["synchronous"],
        "packed": sends["packed"] | receives["packed"],
    }
    return rows_of(messages, np.maximum(sends["burst"], receives["done_burst"]) >= 0)


def _half_messages(ends: Table) -> Table:
    """Return the messages of sends and receives whose other end was not recorded."""

    def seen_from(kind: int) -> Table:
        is_own = ends["kind"] == kind
        unknown = {"burst": -1, "done_burst": -1, "start_seconds": np.nan, "done_seconds": np.nan}
        swapped = {"rank": ends["peer"], "peer": ends["rank"]}
        others = (unknown | swapped).items()
        return ends | {name: np.where(is_own, ends[name], other) for name, other in others}

    return _messages(seen_from(SEND), seen_from(RECEIVE))
