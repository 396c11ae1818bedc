"""Loading a run's bursts and MPI calls into the compact records that the trace kernels use.

A lane is one thread of one rank. A call site is an MPI function at one place in the program.
"""

from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from solvemeter.analysis.traces.places import Place, read_places
from solvemeter.analysis.traces.span import (
    SPAN_COLUMNS,
    Selection,
    find_span,
    return_times,
    runs_of,
)
from solvemeter.errors import HarnessError
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import CALLS, FILE_CALLS, PART_END, STARTING_CALLS
from solvemeter.harness.storage.hdf5 import Table, enum_names
from solvemeter.harness.storage.run_file import count_rows, read_bursts_in_blocks, read_run
from solvemeter.kernels import _dependencies

#: The layout of `Call` in kernels/_calls.pxd.
CALL = np.dtype(
    [
        *(("entered", "f8"), ("left", "f8"), ("work", "f4"), ("waited", "f4")),
        *(("cause", "i4"), ("first_dependency", "i4"), ("site", "i4")),
        *(("role", "u1"), ("wait_kind", "u1"), ("meets_all", "u1"), ("padding", "u1")),
    ]
)
_MAX_BURSTS, _BYTES_PER_BURST = 500_000_000, 90
# A thread that spends less than this fraction of the time in MPI changes no figure noticeably.
_NEGLIGIBLE_FRACTION = 0.01
_POLLS = {call.name for call in CALLS if call.found}


class Role(IntEnum):
    """The roles of a call, which kernels/_calls.pxd explains."""

    ORDINARY = 0
    WAIT = 1
    POLL = 2
    WATCH = 3
    FILE_IO = 4
    NO_CALL = 5
    UNFINISHED = 6
    STARTING = 7


class TooManyBursts(HarnessError):
    """A run has more bursts than can be analysed in this machine's memory."""


class Calls:
    """All of a run's bursts, each with the MPI call that ends it, and the span to be analysed.

    `records` has them lane by lane, and `lanes` has each lane's first row and then the row count.
    `ranks` and `threads` describe the lanes. `names` and `places` describe the call sites, to which
    the field `site` refers, and `all_places` is the file's table of sites. `series` has the
    rows that stand for several polls, and their numbers.
    """

    def __init__(self, path: Path, selection: Selection, until_cut: bool = False) -> None:
        self.selection = selection
        self.path, self.run = path, read_run(path, ["phases", "ranks"])
        count = count_rows(path, "bursts")
        _require_memory(path, count)
        self.records: NDArray[Any] = np.empty(count, CALL)
        self.all_places = read_places(path) or [Place()]
        self.names: list[str] = []
        self.places: list[Place] = []
        self._site_numbers = np.empty(0, np.int32)
        self._runs: list[tuple[int, int]] = []
        self._series = [np.empty((2, 0), np.int64)]
        self._new_rows: NDArray[np.intp] | None = None
        self.span = find_span(path, selection, self._read(), until_cut)
        self.series = np.concatenate(self._series, axis=1)
        self._find_lanes()

    def rows_of_bursts(self, bursts: NDArray[Any]) -> NDArray[np.int64]:
        """Return the row in `records` of each row of the file's bursts, and -1 for -1."""
        if self._new_rows is None:
            return bursts.astype(np.int64, copy=False)
        return np.where(bursts < 0, -1, self._new_rows[bursts])

    def lanes_of(self, rows: NDArray[Any]) -> NDArray[np.intp]:
        return np.searchsorted(self.lanes, rows, "right") - 1

    def rows_at(
        self, ranks: NDArray[Any], threads: NDArray[Any], times: Floats
    ) -> NDArray[np.int64]:
        """Return the row of the burst or the call that some threads were in at a time, or -1."""
        keys, own_keys = ranks.astype(np.int64) << 16 | threads, self.ranks << 16 | self.threads
        lanes = np.searchsorted(own_keys, keys).clip(max=len(own_keys) - 1)
        lanes[own_keys[lanes] != keys] = -1
        return _dependencies.next_returns(self.records, self.lanes, lanes, times)

    def has_several_mpi_threads(self) -> bool:
        """Return whether threads other than those that started MPI spent much time in it."""
        seconds = np.zeros(self.ranks.max() + 1)
        for lane in np.flatnonzero(self.threads):
            own, rank = self.records[slice(*self.lanes[lane : lane + 2])], self.ranks[lane]
            in_span = self.span.overlap(np.full(len(own), rank), own["entered"], own["left"])
            seconds[rank] += in_span.sum()
        return bool(seconds.max() > _NEGLIGIBLE_FRACTION * self.span.seconds)

    @cached_property
    def main_lanes(self) -> NDArray[np.intp]:
        """The lanes of the threads that started MPI, on the ranks of the span."""
        return np.flatnonzero((self.threads == 0) & np.isin(self.ranks, list(self.span.edges)))

    @cached_property
    def span_arrays(self) -> tuple[NDArray[Any], ...]:
        """The span on each lane, as the three arrays of `Span` in kernels/_calls.pxd."""
        edges = [self.span.edges.get(rank, np.empty(0)) for rank in self.ranks.tolist()]
        steps = (np.diff(each, prepend=0) * (np.arange(len(each)) % 2) for each in edges)
        firsts = np.cumsum([0, *map(len, edges)])
        return firsts, np.concatenate(edges), np.concatenate([each.cumsum() for each in steps])

    def _read(self) -> Iterator[Table]:
        """Fill in the records, and yield each block of the file's bursts on the way."""
        first = 0
        for block in read_bursts_in_blocks(self.path, (*SPAN_COLUMNS, "calls", "site", "part")):
            records = self.records[first : first + len(block["rank"])]
            roles = np.array([*map(_role_of, enum_names(block["call"]))], np.uint8)
            roles = roles.take(block["call"])
            if "phase" in block:
                left, is_final = return_times(block, self.run)
                roles[np.isnan(block["call_seconds"]) & ~is_final] = Role.UNFINISHED
            else:
                left = block["end_seconds"] + np.nan_to_num(block.get("call_seconds", 0))
            if "calls" in block:
                series = np.flatnonzero(block["calls"] > 1)
                roles[series] = Role.WATCH
                self._series.append(np.array([first + series, block["calls"][series]]))
            times = block["start_seconds"], block["end_seconds"], left
            _dependencies.fill_calls(records, *times, self._sites_of(block), roles)
            lanes = block["rank"].astype(np.int64) << 16 | block.get("thread", 0)
            self._runs += ((lane, rows.stop - rows.start) for lane, rows in runs_of(lanes))
            first += len(records)
            yield block

    def _sites_of(self, block: Table) -> NDArray[np.int32]:
        """Return the call site of each burst of a block, and add the new ones to the lists.

        A burst that ends with its part, and not in a call, has that part as its site.
        """
        names, places = enum_names(block["call"]), self.all_places
        parts = enum_names(block["part"]) if "part" in block else []
        if not len(self._site_numbers):
            self._site_numbers = np.full(len(places) * len(names) + len(parts), -1, np.int32)
        keys = len(parts) + block.get("site", 0) * np.int64(len(names)) + block["call"]
        if parts and PART_END in names:
            keys = np.where(block["call"] == names.index(PART_END), block["part"], keys)
        sites = self._site_numbers.take(keys)
        if sites.min() >= 0:
            return sites
        for key in np.unique(keys[sites < 0]).tolist():
            self._site_numbers[key] = len(self.names)
            place, call = divmod(key - len(parts), len(names))
            self.places.append(places[place] if place >= 0 else Place())
            self.names.append(names[call] if place >= 0 else f"the end of the part {parts[key]}")
        return self._site_numbers[keys]

    def _find_lanes(self) -> None:
        """Put the records in the order of their lanes, if the file has them in that of time."""
        keys, lengths = np.array(self._runs).T
        if (np.diff(keys) < 0).any():
            order = np.argsort(np.repeat(keys, lengths), kind="stable")
            self.records, self._new_rows = self.records[order], np.argsort(order)
            self.series[0] = self._new_rows[self.series[0]]
        distinct, lane = np.unique(keys, return_inverse=True)
        self.lanes = np.append(0, np.bincount(lane, lengths).cumsum()).astype(np.int64)
        self.ranks, self.threads = distinct >> 16, distinct & 0xFFFF
        if self.run.kind == "trace":  # In an imported trace, a call lasts until the next burst.
            records, lasts = self.records, self.lanes[1:-1] - 1
            starts = records["entered"][1:] - records["work"][1:]
            starts[lasts] = records["left"][lasts]
            records["left"][:-1] = np.maximum(starts, records["entered"][:-1])


def _role_of(name: str) -> Role:
    if not name.startswith("MPI"):
        return Role.NO_CALL
    if name in STARTING_CALLS:
        return Role.STARTING
    if name.startswith(FILE_CALLS):
        return Role.FILE_IO
    if name in ("MPI_Probe", "MPI_Mprobe"):
        return Role.WATCH
    if name.startswith("MPI_Wait"):
        return Role.WAIT
    return Role.POLL if name in _POLLS else Role.ORDINARY


def _require_memory(path: Path, bursts: int) -> None:
    """Raise `TooManyBursts` if the analysis of a run would not fit into the free memory."""
    needed, free = bursts * _BYTES_PER_BURST, psutil.virtual_memory().available
    if bursts > _MAX_BURSTS:
        raise TooManyBursts(f"{path} has {bursts:,} bursts, and {_MAX_BURSTS:,} can be analysed")
    if needed > free:
        raise TooManyBursts(
            f"analysing the {bursts:,} bursts of {path} needs {needed / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB are free"
        )
