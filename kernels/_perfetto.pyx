"""Encoding a thread's timeline as the packets of a Perfetto trace, in protobuf's wire format.

The field numbers are those of Perfetto's perfetto_trace.proto. A name is given by its interned id,
which is its number plus 1, and a source location by its site.
"""

import numpy as np

from libc.math cimport isnan
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memmove

from ._edges cimport (
    BEGIN, END, INSTANT, NONBLOCKING_RECEIVE, NONBLOCKING_SEND, RECEIVE, SEND, Edge, Transfer
)


cdef enum:
    # Protobuf's wire types.
    VARINT = 0
    FIXED64 = 1
    NESTED = 2
    # The fields of Trace and of TracePacket.
    PACKET = 1
    TIMESTAMP = 8
    SEQUENCE_ID = 10
    TRACK_EVENT = 11
    SEQUENCE_FLAGS = 13
    # The fields of TrackEvent.
    CATEGORY = 3
    ANNOTATION = 4
    TYPE = 9
    NAME = 10
    TRACK = 11
    SOURCE_LOCATION = 34
    FLOW = 47
    TERMINATING_FLOW = 48
    # The fields of DebugAnnotation.
    KEY = 1
    INTEGER = 4
    # The values of TrackEvent.Type, and a flag of TracePacket.
    SLICE_BEGIN = 1
    SLICE_END = 2
    INSTANT_EVENT = 3
    NEEDS_INCREMENTAL_STATE = 2
    # Upper bounds for a packet without its details, and for one detail.
    PACKET_BYTES = 160
    DETAIL_BYTES = 20


cdef inline uint8_t *put_varint(uint8_t *out, uint64_t value) noexcept nogil:
    while value >= 128:
        out[0] = <uint8_t> value | 128
        out += 1
        value >>= 7
    out[0] = <uint8_t> value
    return out + 1


cdef inline uint8_t *put(uint8_t *out, int field, uint64_t value) noexcept nogil:
    return put_varint(put_varint(out, field << 3 | VARINT), value)


cdef inline uint8_t *put_fixed(uint8_t *out, int field, uint64_t value) noexcept nogil:
    cdef int place
    out = put_varint(out, field << 3 | FIXED64)
    for place in range(8):
        out[place] = <uint8_t> (value >> 8 * place)
    return out + 8


cdef inline uint8_t *begin_nested(uint8_t *out, int field) noexcept nogil:
    """Begin a nested message, leaving one byte for its length. Return where its content goes."""
    return put_varint(out, field << 3 | NESTED) + 1


cdef inline uint8_t *end_nested(uint8_t *content, uint8_t *end) noexcept nogil:
    """Write a nested message's length, moving the content if that needs more than one byte."""
    cdef size_t length = end - content, further = 0
    while length >> 7 * (further + 1):
        further += 1
    if further:
        memmove(content + further, content, length)
    put_varint(content - 1, length)
    return end + further


cdef inline uint8_t *put_detail(uint8_t *out, int key, int64_t value) noexcept nogil:
    out = begin_nested(out, ANNOTATION)
    return end_nested(out, put(put(out, KEY, key + 1), INTEGER, <uint64_t> value))


def encode(
    const Edge[::1] edges,
    const double[:, ::1] values,
    const Transfer[::1] transfers,
    const int32_t[::1] categories,
    uint64_t track,
    uint64_t sequence,
):
    """Return the packets for the edges of one track, as an array of bytes.

    `categories` has the number of each region's category. Each end of a message becomes an instant,
    and a flow joins the two. The instants take their names from the last two regions, for the send
    and the receive. Their details are the peer, the tag and the bytes, under the three keys that
    follow the columns of `values`. Collective operations are left out.
    """
    cdef Py_ssize_t index, size = 1
    for index in range(edges.shape[0]):
        size += PACKET_BYTES + DETAIL_BYTES * (edges[index].end_key - edges[index].first_key)
    result = np.empty(size, np.uint8)
    cdef uint8_t[::1] buffer = result
    cdef uint8_t *out = &buffer[0]
    cdef uint8_t *packet
    cdef uint8_t *event
    cdef const Transfer *message = NULL
    cdef Edge edge
    cdef int key, keys = values.shape[1]
    cdef bint is_send, is_receive
    with nogil:
        for index in range(edges.shape[0]):
            edge = edges[index]
            is_send = edge.kind == SEND or edge.kind == NONBLOCKING_SEND
            is_receive = edge.kind == RECEIVE or edge.kind == NONBLOCKING_RECEIVE
            if is_send or is_receive:
                message = &transfers[edge.row]
                edge.kind, edge.region = INSTANT, categories.shape[0] - 1 - is_send
                if is_receive:  # Perfetto drops a flow whose end it meets before its start.
                    edge.time_ns = max(edge.time_ns, message.send_ns + 1)
            elif edge.kind > INSTANT:
                continue
            packet = begin_nested(out, PACKET)
            out = put(put(packet, TIMESTAMP, edge.time_ns), SEQUENCE_ID, sequence)
            event = begin_nested(put(out, SEQUENCE_FLAGS, NEEDS_INCREMENTAL_STATE), TRACK_EVENT)
            out = put(event, TRACK, track)
            if edge.kind == END:
                out = put(out, TYPE, SLICE_END)
            else:
                out = put(out, TYPE, SLICE_BEGIN if edge.kind == BEGIN else INSTANT_EVENT)
                out = put(put(out, NAME, edge.region + 1), CATEGORY, categories[edge.region] + 1)
            if edge.site:
                out = put(out, SOURCE_LOCATION, edge.site)
            for key in range(edge.first_key, edge.end_key):
                if not isnan(values[edge.row, key]):
                    out = put_detail(out, key, <int64_t> values[edge.row, key])
            if is_send or is_receive:
                out = put_detail(put_detail(out, keys, message.peer), keys + 1, message.tag)
                out = put_detail(out, keys + 2, message.sent_bytes + message.received_bytes)
                out = put_fixed(out, FLOW if is_send else TERMINATING_FLOW, message.number + 1)
            out = end_nested(packet, end_nested(event, out))
    return result[: out - &buffer[0]]
