"""Export of a run as a Perfetto trace, with a process per rank and a track per power curve.

Concatenated Perfetto traces form one valid trace. Perfetto's own classes write the definitions and
the power, and a compiled encoder writes the far more numerous events of the threads after them.
"""

import math
from pathlib import Path
from typing import Any, get_args

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from solvemeter.analysis.formats.viewers.spans import (
    Category,
    Lane,
    Region,
    RunTimeline,
    nanoseconds,
)
from solvemeter.analysis.traces.power import PowerCurve
from solvemeter.kernels._perfetto import encode

_SEQUENCE = 1
_CATEGORIES: tuple[Category, ...] = get_args(Category)
# The encoder expects these after the run's own regions and keys.
_MESSAGE_REGIONS = Region("message", "send"), Region("message", "receive")
_MESSAGE_KEYS = "peer", "tag", "bytes"


def write(run: RunTimeline, output: Path) -> None:
    """Write a run's timeline, messages and power to `output` as a Perfetto protobuf trace."""
    regions, writer = [*run.regions, *_MESSAGE_REGIONS], _Writer()
    categories = np.array([_CATEGORIES.index(region.category) for region in regions], np.int32)
    with output.open("wb") as file:
        writer.add_names(run, regions)
        for rank, node in run.nodes.items():
            writer.add_rank(rank, node)
        tracks = {lane: writer.add_lane(lane) for lane in run.lanes}
        file.write(writer.take())
        for curve in run.power():
            writer.add_power(curve)
            file.write(writer.take())
        for lane, edges, values, transfers, _ in run.stretches(output.parent, {}):
            file.write(encode(edges, values, transfers, categories, tracks[lane], _SEQUENCE).data)


class _Writer:
    """A writer of the packets that define names and tracks, and of those for power."""

    def __init__(self) -> None:
        self._trace, self._tracks = Trace(), 0

    def add_names(self, run: RunTimeline, regions: list[Region]) -> None:
        """Define the names and source locations to which the events refer by number."""
        packet = self._packet()
        packet.sequence_flags = TracePacket.SEQ_INCREMENTAL_STATE_CLEARED
        interned = packet.interned_data
        for table, names in (
            (interned.event_categories, _CATEGORIES),
            (interned.event_names, [region.name for region in regions]),
            (interned.debug_annotation_names, [*run.keys, *_MESSAGE_KEYS]),
        ):
            for number, name in enumerate(names, 1):
                table.add(iid=number, name=name)
        for site, place in enumerate(run.places[1:], 1):
            file = place.file or place.library
            interned.source_locations.add(
                iid=site, function_name=place.function, file_name=file, line_number=place.line
            )

    def add_rank(self, rank: int, node: str) -> None:
        process = self._track().process
        process.pid, process.process_name = _pid(rank), f"rank {rank} on {node}"

    def add_lane(self, lane: Lane) -> int:
        """Define a thread's track for a lane, and return the track's id."""
        track, is_main = self._track(), not (lane.thread or lane.is_openmp)
        track.thread.pid = _pid(lane.rank)
        # Thread ids must be unique in a trace, and a main thread's id is its process id.
        track.thread.tid = track.thread.pid if is_main else 2**30 + track.uuid
        track.thread.thread_name = "main" if is_main else lane.name
        return track.uuid

    def add_power(self, curve: PowerCurve) -> None:
        track = self._track()
        track.name = f"Power: {' '.join(filter(None, [curve.node, curve.component]))}"
        track.counter.unit_name = "W"
        # Repeat the last value at the end of the curve, so that its interval has an end.
        times_ns = nanoseconds(curve.edges_seconds).tolist()
        for time_ns, watts in zip(times_ns, [*curve.watts, curve.watts[-1]], strict=True):
            if math.isfinite(watts):
                packet = self._packet()
                packet.timestamp, event = time_ns, packet.track_event
                event.track_uuid, event.type = track.uuid, TrackEvent.TYPE_COUNTER
                event.double_counter_value = watts

    def take(self) -> bytes:
        """Return the packets that were added since the last call."""
        trace, self._trace = self._trace, Trace()
        return trace.SerializeToString()

    def _track(self) -> Any:
        self._tracks += 1
        track = self._packet().track_descriptor
        track.uuid = self._tracks
        return track

    def _packet(self) -> Any:
        return self._trace.packet.add(trusted_packet_sequence_id=_SEQUENCE)


def _pid(rank: int) -> int:
    return rank + 1  # Perfetto reserves 0 for the kernel's idle task.
