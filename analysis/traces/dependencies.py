"""Working out from a run's messages and collective operations which calls depended on which."""

import re
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Calls
from solvemeter.harness.interception.calls import FILE_CALLS
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.storage.hdf5 import Table, enum_names, rows_of
from solvemeter.harness.storage.run_file import RunFile, count_rows, read_in_blocks
from solvemeter.kernels import _dependencies

#: The layout of `Dependency` in kernels/_calls.pxd, and its flags.
DEPENDENCY = np.dtype(
    [
        *(("row", "i4"), ("next", "i4"), ("origin", "i4"), ("posted", "i4"), ("size", "f4")),
        *(("steps", "u1"), ("wait_kind", "u1"), ("flags", "u1"), ("padding", "u1")),
    ]
)
ON_NETWORK, PACKED = 1, 2
_ENDS = "send_burst", "send_done_burst", "receive_burst", "receive_done_burst"
# These operations pass their data through each rank twice, as in a scatter and then an all-gather.
_TWO_PASSES = ("MPI_Bcast", "MPI_Reduce", "MPI_Allreduce", "MPI_Scan", "MPI_Exscan")


class _Pattern(IntEnum):
    """Who needs whose data in a collective operation."""

    AMONG_ALL = 0
    FROM_ROOT = 1
    TO_ROOT = 2
    AMONG_NEIGHBOURS = 3


class Dependencies:
    """The dependencies of a run's calls. Making them also fills in the calls' waits.

    `members` has the calls that started each collective operation, from the place in
    `first_members` on. In a run on several nodes, only the transfers between nodes are on the
    network, unless `all_on_network` is set. `between_nodes` says whether that is so.
    """

    def __init__(self, calls: Calls, all_on_network: bool = False) -> None:
        self.calls = calls
        ranks = calls.run.tables["ranks"]
        nodes = np.unique(ranks["node"], return_inverse=True)[1]
        self.between_nodes = bool(nodes.any()) and not all_on_network
        # Two ranks use the network exactly if they are on different stations.
        self.stations = np.zeros(ranks["rank"].max() + 1, np.int32)
        self.stations[ranks["rank"]] = nodes if self.between_nodes else ranks["rank"]
        room = 2 * (count_rows(calls.path, "messages") + count_rows(calls.path, "collectives"))
        self._room: NDArray[Any] = np.empty(room, DEPENDENCY)
        self._count = 0
        self._add_messages()
        self._add_collectives()
        self.records = self._room[: self._count]
        last_members = self.members[self.first_members[1:] - 1]
        _dependencies.find_waits(calls.records, calls.lanes, self.records, last_members)

    def _add_messages(self) -> None:
        columns = "source", "target", "bytes", "synchronous", "packed", *_ENDS
        for block in read_in_blocks(self.calls.path, "messages", columns):
            is_remote = self.stations.take(block["source"]) != self.stations.take(block["target"])
            flags = (ON_NETWORK * is_remote | PACKED * block["packed"]).astype(np.uint8)
            self._count = _dependencies.add_messages(
                *(self.calls.records, self.calls.lanes, self._room, self._count),
                *(self.calls.rows_of_bursts(block[end]) for end in _ENDS),
                *(block["bytes"].astype(np.int64), block["synchronous"].astype(np.uint8), flags),
            )

    def _add_collectives(self) -> None:
        roots, parties = self._find_members()
        columns = "operation", "communicator", "call", "bytes", "packed", "burst", "done_burst"
        for block in self._shares((*columns, "own_bytes")):
            names, stations = enum_names(block["call"]), parties[block["communicator"]]
            patterns = np.array(list(map(_pattern_of, names)), np.uint8)[block["call"]]
            passes = np.where(np.isin(names, _TWO_PASSES), 2, 1)[block["call"]]
            is_of_file = np.array([name.startswith(FILE_CALLS) for name in names])[block["call"]]
            is_remote = (stations > 1) & ~is_of_file
            # The data crosses a tree of messages, and a rank's own part of it stays where it is.
            is_near = patterns == _Pattern.AMONG_NEIGHBOURS
            steps = np.where(is_near, 1, np.ceil(np.log2(parties))[block["communicator"]])
            sizes = block["bytes"] * np.where(is_near, 1, passes * (stations - 1) / stations)
            if "own_bytes" in block:  # Otherwise the ranks' parts are taken to be equal.
                sizes = np.where(np.isnan(own := block["own_bytes"]), sizes, block["bytes"] - own)
            self._count = _dependencies.add_collectives(
                *(self.calls.records, self._room, self._count),
                *(
                    self.first_members,
                    self.members,
                    self._finishers,
                    roots,
                    block["operation"].astype(np.int64),
                ),
                *(block["burst"], block["done_burst"]),
                *(patterns, sizes.astype(np.float32), steps.astype(np.uint8)),
                (ON_NETWORK * is_remote | PACKED * block["packed"]).astype(np.uint8),
            )

    def _find_members(self) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        """Fill in `members` and `first_members`.

        Return each operation's call on its root or -1, and each communicator's number of stations.
        """
        operations, rows, ends = np.empty((3, count_rows(self.calls.path, "collectives")), np.int32)
        is_root, users, count = np.empty(len(rows), bool), set[int](), 0
        for block in self._shares(
            ("operation", "communicator", "rank", "root", "burst", "done_burst")
        ):
            taken = slice(count, count := count + len(block["rank"]))
            operations[taken], rows[taken] = block["operation"], block["burst"]
            ends[taken] = np.where(block["done_burst"] < 0, block["burst"], block["done_burst"])
            is_root[taken] = block["rank"] == block["root"]
            pairs = block["communicator"].astype(np.int64) << 32 | self.stations[block["rank"]]
            users.update(np.unique(pairs[np.diff(pairs, prepend=-1) != 0]).tolist())
        operations, rows, is_root = operations[:count], rows[:count], is_root[:count]
        self.first_members = np.append(0, np.bincount(operations).cumsum()).astype(np.int32)
        self.members = self._finishers = self._grouped(operations, rows)
        if (ends[:count] != rows).any():
            self._finishers = self._grouped(operations, ends[:count])
        roots = np.full(len(self.first_members), -1, np.int32)
        roots[operations[is_root]] = rows[is_root]
        return roots, np.bincount(np.array(list(users), np.int64) >> 32).clip(1)

    def _grouped(self, operations: NDArray[np.int32], rows: NDArray[np.int32]) -> NDArray[np.int32]:
        """Return some calls sorted by their operations, and then by the time of their entry."""
        grouped = np.zeros(len(rows) + 1, np.int32)
        _dependencies.group_members(operations, rows, self.first_members.copy(), grouped)
        _dependencies.sort_members(self.calls.records, self.first_members, grouped)
        return grouped

    def _shares(self, columns: tuple[str, ...]) -> Iterator[Table]:
        """Yield blocks of the ranks' shares in collective operations whose start was recorded."""
        for block in read_in_blocks(self.calls.path, "collectives", columns):
            block |= {end: self.calls.rows_of_bursts(block[end]) for end in ("burst", "done_burst")}
            yield block if block["burst"].min() >= 0 else rows_of(block, block["burst"] >= 0)


def why_no_waits(path: Path, run: RunFile) -> str | None:
    """Return why a run's waits cannot be found, or None. Its table of ranks must have been read."""
    if not count_rows(path, "communicators"):
        if run.kind == "trace":
            return "the imported trace does not identify its collective operations"
        return (
            "the file has no record of messages, since it is from an earlier solvemeter, its "
            "ranks were not of one MPI job, or writing the record failed"
        )
    if len(run.tables["ranks"]["rank"]) < (getattr(run.result, "ranks", None) or 0):
        return "some ranks left no record"
    if getattr(run.result, "ranks_with_lost_measurements", ()) and run.result.status != INTERRUPTED:
        return "some ranks were replaced during the run"
    return None


def _pattern_of(name: str) -> _Pattern:
    if re.fullmatch("MPI_(Bcast|Scatterv?)", name):
        return _Pattern.FROM_ROOT
    if re.fullmatch("MPI_(Reduce|Gatherv?)", name):
        return _Pattern.TO_ROOT
    return _Pattern.AMONG_NEIGHBOURS if name.startswith("MPI_Neighbor") else _Pattern.AMONG_ALL
