"""Export of a run as a Perfetto trace, with a process per rank and a track per power curve."""

import math
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from solvemeter.analysis.formats.viewers.spans import Edge, RunTimeline, Thread, nanoseconds
from solvemeter.analysis.traces.power import PowerCurve

_BATCH_PACKETS = 10_000


def write(run: RunTimeline, output: Path) -> None:
    """Write a run's timeline and power curves to `output` as a Perfetto protobuf trace."""
    with output.open("wb") as file:
        writer = _Writer(file.write)
        for rank, node in run.nodes.items():
            writer.add_rank(rank, node)
        for curve in run.power():
            writer.add_power(curve)
        for edge in run.edges():
            writer.add_edge(edge)
        writer.flush()


class _Writer:
    """A writer of Perfetto trace packets, which keeps only one batch of them in memory.

    Concatenated Perfetto traces form one valid trace, so each batch is serialised on its own.
    """

    def __init__(self, write_bytes: Callable[[bytes], object]) -> None:
        self._write_bytes, self._trace = write_bytes, Trace()
        self._uuids = count(1)
        self._threads: dict[Thread, int] = {}

    def add_rank(self, rank: int, node: str) -> None:
        process = self._track().process
        process.pid, process.process_name = _pid(rank), f"rank {rank} on {node}"

    def add_power(self, curve: PowerCurve) -> None:
        track = self._track()
        track.name = f"Power: {' '.join(filter(None, [curve.node, curve.component]))}"
        track.counter.unit_name, uuid = "W", track.uuid
        # Repeat the last value at the end of the curve, so that its interval has an end.
        for seconds, watts in zip(
            curve.edges_seconds, [*curve.watts, curve.watts[-1]], strict=True
        ):
            if math.isfinite(watts):
                event = self._event(uuid, nanoseconds(seconds), TrackEvent.TYPE_COUNTER)
                event.double_counter_value = watts

    def add_edge(self, edge: Edge) -> None:
        kind = TrackEvent.TYPE_SLICE_BEGIN if edge.begins else TrackEvent.TYPE_SLICE_END
        if edge.kind == "fault" and not edge.begins:
            return
        kind = TrackEvent.TYPE_INSTANT if edge.kind == "fault" else kind
        event = self._event(self._track_of(edge.thread), edge.time_ns, kind)
        if edge.begins:
            event.name = edge.name
            event.categories.append(edge.kind)
        for name, value in edge.details.items():
            event.debug_annotations.add(name=name, int_value=value)

    def flush(self) -> None:
        self._write_bytes(self._trace.SerializeToString())
        self._trace = Trace()

    def _track_of(self, thread: Thread) -> int:
        if thread not in self._threads:
            track = self._track()
            track.thread.pid = _pid(thread.rank)
            # Thread ids must be unique in a trace, and a main thread's id is its process id.
            track.thread.tid = 2**30 + track.uuid if thread.number else track.thread.pid
            track.thread.thread_name = f"thread {thread.number}" if thread.number else "main"
            self._threads[thread] = track.uuid
        return self._threads[thread]

    def _track(self) -> Any:
        track = self._packet().track_descriptor
        track.uuid = next(self._uuids)
        return track

    def _event(self, track_uuid: int, time_ns: int, kind: int) -> Any:
        packet = self._packet()
        packet.timestamp = time_ns
        packet.track_event.track_uuid, packet.track_event.type = track_uuid, kind
        return packet.track_event

    def _packet(self) -> Any:
        if len(self._trace.packet) == _BATCH_PACKETS:
            self.flush()
        return self._trace.packet.add(trusted_packet_sequence_id=1)


def _pid(rank: int) -> int:
    return rank + 1  # Perfetto reserves 0 for the kernel's idle task.
