"""Recognising which of the processes' communicators, files and windows are one and the same.

Each process numbers its own contexts; see interception/native/contexts.h.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.records.rank_lists import describe_ranks

#: A group of processes, as runs of ranks in the world. Each run is (first, stride, count).
Group = tuple[tuple[int, int, int], ...]


class _Context(NamedTuple):
    """A context as one process sees it.

    `number` is the same on all its members. `communicator` is a row of the table of communicators.
    The ranks of the process's peers start at `first_peer` in the list of all groups' members.
    """

    number: int
    communicator: int
    size: int
    first_peer: int
    peers: int


_UNDEFINED = _Context(-1, -1, 0, 0, 0)


class Contexts:
    """The contexts of a run's ranks, numbered alike on all of them.

    `is_one_world` is false if the ranks did not all start in one MPI_COMM_WORLD, and nothing else
    is then valid. `count` is the number of distinct contexts.
    """

    def __init__(self, ranks: Mapping[int, ProcessLogs]) -> None:
        self._rank_of = {
            world_rank: rank
            for rank, logs in ranks.items()
            for (world_rank,) in logs.definitions("world rank")
        }
        self.is_one_world = len(self._rank_of) == len(ranks)
        self._numbers: dict[Hashable, int] = {}
        self._communicators: dict[int, tuple[int, list[Group]]] = {}
        self._groups: dict[Group, range] = {}
        self._members = [-1]
        self._by_rank = {rank: self._read(logs) for rank, logs in ranks.items()}
        self._member_array, self.count = np.array(self._members, np.int32), len(self._numbers)

    def look_up(self, rank: int, own_numbers: NDArray[np.int32]) -> dict[str, NDArray[np.int32]]:
        """Return the `number`, `communicator` and `size` of each of some contexts of one rank."""
        contexts = self._by_rank[rank].take(own_numbers, axis=0, mode="clip")
        return dict(zip(_Context._fields, contexts.T, strict=True))

    def ranks_of(
        self, contexts: Mapping[str, NDArray[np.int32]], peers: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        """Return the run's rank for a peer in each context, or -1 if it is not one of the run's.

        `contexts` is a result of `look_up`.
        """
        is_valid = (peers >= 0) & (peers < contexts["peers"])
        return self._member_array[np.where(is_valid, contexts["first_peer"] + peers, 0)]

    def table(self) -> dict[str, list[Any]]:
        """Return the columns of the table of communicators."""
        texts = {group: describe_ranks(self._ranks_in(group)) for group in self._groups}
        groups = [groups for _, groups in self._communicators.values()]
        return {
            "size": [sum(len(self._groups[group]) for group in each) for each in groups],
            "members": ["|".join(texts[group] for group in each) for each in groups],
        }

    def _read(self, logs: ProcessLogs) -> NDArray[np.int32]:
        """Return a row of `_Context` for each of a process's own numbers, and an undefined one."""
        own: dict[int, _Context] = {}
        seen = Counter[Hashable]()

        def number_of(key: Hashable, is_new: bool) -> int:
            seen[key] += is_new
            return self._numbers.setdefault((key, seen[key]), len(self._numbers))

        for kind, own_number, *fields in logs.all_definitions:
            if kind == "communicator":
                origin, *lists = fields
                groups = [tuple(map(tuple, runs)) for runs in lists]
                number = number_of((origin, *sorted(groups)), is_new=origin == "created")
                size, peers = sum(len(self._place(g)) for g in groups), self._place(groups[-1])
                row = self._row_of(number, sorted(groups))
                own[own_number] = _Context(number, row, size, peers.start, len(peers))
            elif kind == "derived" and (parent := own.get(fields[1])):
                number = number_of((fields[0], parent.number), is_new=True)
                own[own_number] = parent._replace(number=number)
                if fields[0] == "duplicate":
                    row = self._row_of(number, self._communicators[parent.number][1])
                    own[own_number] = parent._replace(number=number, communicator=row)
        return np.array([own.get(n, _UNDEFINED) for n in range(max(own, default=0) + 2)], np.int32)

    def _row_of(self, number: int, groups: list[Group]) -> int:
        """Return a communicator's row in the table, adding the row if need be."""
        return self._communicators.setdefault(number, (len(self._communicators), groups))[0]

    def _place(self, group: Group) -> range:
        """Return where a group is in the list of all members, adding the group if need be."""
        if group not in self._groups:
            first = len(self._members)
            for start, stride, count in group:
                self._members += (self._rank_of.get(start + n * stride, -1) for n in range(count))
            self._groups[group] = range(first, len(self._members))
        return self._groups[group]

    def _ranks_in(self, group: Group) -> list[int]:
        return self._members[self._groups[group].start : self._groups[group].stop]
