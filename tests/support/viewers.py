"""Reading exported timelines with each format's own reader."""

import shutil
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from support.commands import execute


def read_perfetto(path):
    """Return a trace's slices, which must nest on each track, its instants and its counters."""
    first, *packets = Trace.FromString(Path(path).read_bytes()).packet
    assert first.sequence_flags == TracePacket.SEQ_INCREMENTAL_STATE_CLEARED
    interned = {
        field.name: {entry.iid: entry for entry in entries}
        for field, entries in first.interned_data.ListFields()
    }
    tracks, open_slices = {}, defaultdict(list)
    slices, instants, counters = [], [], defaultdict(list)
    for packet in packets:
        assert packet.trusted_packet_sequence_id == first.trusted_packet_sequence_id > 0
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
            continue
        event = packet.track_event
        track, stack = tracks[event.track_uuid], open_slices[event.track_uuid]
        keys = interned["debug_annotation_names"]
        facts = {keys[each.name_iid].name: each.int_value for each in event.debug_annotations}
        if event.type == TrackEvent.TYPE_COUNTER:
            counters[track.name].append((packet.timestamp / 1e9, event.double_counter_value))
            continue
        if event.type == TrackEvent.TYPE_SLICE_END:
            slices.append(stack.pop() | facts | {"end": packet.timestamp})
            continue
        facts |= {
            "rank": track.thread.pid - 1,
            "thread": track.thread.thread_name,
            "start": packet.timestamp,
            "name": interned["event_names"][event.name_iid].name,
            "kind": interned["event_categories"][event.category_iids[0]].name,
            "inside": stack[-1]["name"] if stack else None,
            "flow": next(iter(event.flow_ids), None),
            "ended_flow": next(iter(event.terminating_flow_ids), None),
        }
        if event.source_location_iid:
            site = interned["source_locations"][event.source_location_iid]
            facts["site"] = f"{site.function_name} {site.file_name}:{site.line_number}"
        (stack if event.type == TrackEvent.TYPE_SLICE_BEGIN else instants).append(facts)
    assert not any(open_slices.values())
    return *(pl.DataFrame(rows, infer_schema_length=None) for rows in (slices, instants)), counters


def otf2_print(*arguments):
    if not shutil.which("otf2-print"):
        pytest.skip("otf2-print is not installed")
    done = execute("otf2-print", "--warnings-as-errors", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
