"""Writing a run's timeline to a new OTF2 archive, through the library of OTF2's Python bindings."""

import math
import re
import resource
from ctypes import CFUNCTYPE, POINTER, c_bool, c_uint8, c_uint64, c_void_p, cast
from functools import cache
from pathlib import Path
from typing import Any

import _otf2
import numpy as np
import otf2
from numpy.typing import NDArray

from solvemeter.analysis.formats.transfers import read_members
from solvemeter.analysis.formats.viewers.spans import (
    COMPUTING,
    Lane,
    Region,
    RunTimeline,
    Stretch,
    nanoseconds,
)
from solvemeter.analysis.traces.places import Place
from solvemeter.analysis.traces.power import PowerCurve
from solvemeter.harness.interception.calls import CALL_NAMES
from solvemeter.kernels._otf2 import EventEncoder

_CREATES_COMMUNICATOR = re.compile(
    r"MPIX?_(Comm_(dup|split|create|shrink)|Cart_|Intercomm_|.*raph_)"
)
# The memory callbacks take user data, a type of file, a location and a pointer of the buffer's own.
# The bindings declare them without the first.
_ALLOCATE = CFUNCTYPE(c_void_p, c_void_p, c_uint8, c_uint64, POINTER(c_void_p), c_uint64)
_FREE_ALL = CFUNCTYPE(None, c_void_p, c_uint8, c_uint64, POINTER(c_void_p), c_bool)
_PARADIGMS = {"call": otf2.Paradigm.MPI, "openmp": otf2.Paradigm.OPENMP}


def write_archive(run: RunTimeline, folder: str, name: str) -> None:
    """Write the archive `name` in `folder`. This is meant to run in a process of its own."""
    # If the ranks' bursts are interleaved, each rank has a file open until the end.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    chunks = _SingleChunks()
    options = {"timer_resolution": 10**9, "memory_callbacks": chunks.callbacks}
    with otf2.writer.open(folder, name, **options) as archive:
        writer = _Writer(archive, run)
        for stretch in run.stretches(Path(folder), _operation_codes()):
            writer.add_stretch(stretch)
        writer.close_lanes()
        for curve in run.power():
            writer.add_power(curve)


def _operation_codes() -> dict[str, int]:
    """Return OTF2's code for each collective MPI function for which it has one."""
    codes = {}
    for call in CALL_NAMES:
        name = "CREATE_HANDLE" if _CREATES_COMMUNICATOR.match(call) else call[4:].upper()
        if (operation := getattr(otf2.CollectiveOp, name, None)) is not None:
            codes[call] = operation.value
    return codes


class _SingleChunks:
    """Memory callbacks that give each of OTF2's buffers one chunk, so that it is flushed when full.

    Left to itself, the library keeps up to 128 MB for each thread.
    """

    def __init__(self) -> None:
        self._chunks: dict[int, NDArray[np.uint8]] = {}
        self._functions = _ALLOCATE(self._allocate), _FREE_ALL(self._free_all)
        declared = (kind for _, kind in _otf2.MemoryCallbacks._fields_)
        self.callbacks = _otf2.MemoryCallbacks(*map(cast, self._functions, declared))

    def _allocate(self, _data: Any, _type: Any, _location: Any, own: Any, size: int) -> int | None:
        if own[0]:
            return None
        chunk = np.empty(size, np.uint8)
        own[0] = chunk.ctypes.data
        self._chunks[own[0]] = chunk
        return own[0]

    def _free_all(self, _data: Any, _type: Any, _location: Any, own: Any, _is_final: bool) -> None:
        self._chunks.pop(own[0], None)
        own[0] = None


class _Communicators:
    """The definitions of a run's communicators, and of one of all ranks for an unknown one."""

    def __init__(self, define: Any, locations: dict[int, Any], members: list[list[int]]) -> None:
        mpi = {"paradigm": otf2.Paradigm.MPI}
        every = tuple(locations.values())
        define.group("MPI ranks", group_type=otf2.GroupType.COMM_LOCATIONS, members=every, **mpi)
        self._stride = max(locations) + 1
        numbers: dict[tuple[int, ...], int] = {}
        groups: list[Any] = []
        keys, places, group_numbers, references = [], [], [], []
        names = [*(f"communicator {row}" for row in range(len(members))), "all ranks"]
        for name, ranks in zip(names, [*members, list(locations)], strict=True):
            number = numbers.setdefault(tuple(ranks), len(numbers))
            if number == len(groups):
                own = {"members": tuple(map(locations.get, ranks)), **mpi}
                groups.append(define.groups.create("", group_type=otf2.GroupType.COMM_GROUP, **own))
                keys.append(number * self._stride + np.array(ranks, np.int64))
                places.append(np.arange(len(ranks)))
            group_numbers.append(number)
            references.append(define.comm(name, group=groups[number])._ref)
        self._groups, self._references = np.array(group_numbers), np.array(references)
        order = np.argsort(np.concatenate(keys))
        self._keys, self._places = np.concatenate(keys)[order], np.concatenate(places)[order]

    def translate(self, transfers: NDArray[np.void]) -> None:
        """Replace, in place, the communicators by OTF2's, and the peers by their ranks in those.

        The communicator -1 becomes that of all ranks. The peer -1 is OTF2's code for no root too.
        """
        rows, peers = transfers["communicator"], transfers["peer"]
        found = np.searchsorted(self._keys, self._groups[rows] * self._stride + peers)
        transfers["peer"] = np.where(peers < 0, -1, self._places.take(found, mode="clip"))
        transfers["communicator"] = self._references[rows]


class _Writer:
    """A writer of a run's definitions, timeline and power curves to an open OTF2 archive.

    The bindings cannot close one location before the others, nor count events that they did not
    write. So this class closes the lanes itself, and updates the bindings' totals.
    """

    def __init__(self, archive: Any, run: RunTimeline) -> None:
        self._archive, self._define = archive, archive.definitions
        self._job = self._define.system_tree_node("job", class_name="machine")
        self._node, self._keys = cache(self._define_node), len(run.keys)
        self._unfinished = {lane: self._define_lane(lane, run.nodes) for lane in run.lanes}
        self._totals: dict[Lane, NDArray[np.int64]] = {}
        main_threads = {rank: self._unfinished[Lane(rank, 0)] for rank in run.nodes}
        self._communicators = _Communicators(self._define, main_threads, read_members(run.path))
        keys = [self._define_key(name, key in run.counters) for key, name in enumerate(run.keys)]
        site_attributes = (
            self._define.attribute("caller", type=otf2.Type.STRING)._ref,
            self._define.attribute("call site", type=otf2.Type.SOURCE_CODE_LOCATION)._ref,
        )
        regions, sites = map(self._define_region, run.regions), map(self._define_site, run.places)
        tables = (np.array([*each], np.int32) for each in (regions, keys, sites, site_attributes))
        self._encoder = EventEncoder(_otf2.Config.conf.lib, _otf2.AttributeList_New(), *tables)

    def add_stretch(self, stretch: Stretch) -> None:
        lane, edges, values, transfers, is_last = stretch
        location = self._unfinished[lane]
        events = self._archive.event_writer_from_location(location).handle
        totals = self._totals.setdefault(lane, np.zeros(self._keys, np.int64))
        self._communicators.translate(transfers)
        count = self._encoder.write(events, edges, values, transfers, totals)
        location._number_of_events_written += count
        for time_ns in edges["time_ns"][[0, -1]].tolist() if len(edges) else ():
            self._archive._update_timestamps(time_ns)
        if is_last:
            self._close(lane)

    def close_lanes(self) -> None:
        """Write the files of the lanes that had no events."""
        for lane in list(self._unfinished):
            self._close(lane)

    def add_power(self, curve: PowerCurve) -> None:
        name = f"Power: {curve.component}"
        group = self._define.location_group(
            f"meters of {curve.node or 'the job'}", system_tree_parent=self._node(curve.node)
        )
        events = self._archive.event_writer(name, type=otf2.LocationType.METRIC, group=group)
        metric = self._define.metric(name, unit="W", metric_mode=otf2.MetricMode.ABSOLUTE_NEXT)
        times_ns = nanoseconds(curve.edges_seconds).tolist()
        for time_ns, watts in zip(times_ns, curve.watts, strict=False):
            if math.isfinite(watts):
                events.metric(time_ns, metric, float(watts))

    def _close(self, lane: Lane) -> None:
        events = self._archive.event_writer_from_location(self._unfinished.pop(lane))
        events.close()
        events.close = lambda: None  # Closing the archive closes every writer that it has made.

    def _define_node(self, name: str | None) -> Any:
        if name is None:
            return self._job
        return self._define.system_tree_node(name, class_name="node", parent=self._job)

    def _define_lane(self, lane: Lane, nodes: dict[int, str]) -> Any:
        node = self._node(nodes[lane.rank])
        group = self._define.location_group(f"MPI Rank {lane.rank}", system_tree_parent=node)
        return self._define.location(lane.name, group=group)

    def _define_region(self, region: Region) -> int:
        if region == COMPUTING:
            return -1  # Viewers show time outside MPI as the enclosing phase.
        paradigm = _PARADIGMS.get(region.category, otf2.Paradigm.USER)
        return self._define.region(region.name, paradigm=paradigm)._ref

    def _define_key(self, name: str, is_counter: bool) -> int:
        if not is_counter:
            return self._define.attribute(name, type=otf2.Type.INT64)._ref
        mode, kind = otf2.MetricMode.ACCUMULATED_START, otf2.Type.INT64
        return self._define.metric(name, unit="#", metric_mode=mode, value_type=kind)._ref

    def _define_site(self, place: Place) -> tuple[int, int]:
        """Define a site's function and its file and line, and return their references, or -1."""
        function = self._define.strings.get_ref(place.function) if place.function else -1
        source = place.file and self._define.source_code_location(place.file, place.line or 0)
        return function, source._ref if source else -1
