"""Passing a thread's timeline to the OTF2 library, without a Python call for each event.

The library is not linked. Its functions are taken from the copy that its Python bindings loaded.
"""

import ctypes

from libc.math cimport isnan
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t

from ._edges cimport (
    BEGIN, COLLECTIVE_BEGIN, COLLECTIVE_DONE, COLLECTIVE_END, COLLECTIVE_POSTED, END, INSTANT,
    NONBLOCKING_RECEIVE, NONBLOCKING_SEND, RECEIVE, RECEIVE_POSTED, SEND, SEND_DONE, Edge, Transfer
)

# An event's function takes the writer, a list of attributes and the time, and then its own fields.
ctypedef int (*Plain)(void *, void *, uint64_t) noexcept
ctypedef int (*OfRegion)(void *, void *, uint64_t, uint32_t) noexcept
ctypedef int (*OfRequest)(void *, void *, uint64_t, uint64_t) noexcept
ctypedef int (*OfMetric)(void *, void *, uint64_t, uint32_t, uint8_t, uint8_t *, int64_t *) noexcept
ctypedef int (*OfMessage)(void *, void *, uint64_t, uint32_t, uint32_t, uint32_t, uint64_t) noexcept
ctypedef int (*OfMessageRequest)(
    void *, void *, uint64_t, uint32_t, uint32_t, uint32_t, uint64_t, uint64_t
) noexcept
ctypedef int (*OfCollective)(
    void *, void *, uint64_t, uint8_t, uint32_t, uint32_t, uint64_t, uint64_t
) noexcept
ctypedef int (*OfCollectiveRequest)(
    void *, void *, uint64_t, uint8_t, uint32_t, uint32_t, uint64_t, uint64_t, uint64_t
) noexcept
ctypedef int (*AddInteger)(void *, uint32_t, int64_t) noexcept
ctypedef int (*AddReference)(void *, uint32_t, uint32_t) noexcept

cdef uint8_t TYPE_INT64 = 8

_FUNCTION_OF_KIND = {
    BEGIN: "Enter",
    END: "Leave",
    SEND: "MpiSend",
    NONBLOCKING_SEND: "MpiIsend",
    SEND_DONE: "MpiIsendComplete",
    RECEIVE_POSTED: "MpiIrecvRequest",
    RECEIVE: "MpiRecv",
    NONBLOCKING_RECEIVE: "MpiIrecv",
    COLLECTIVE_BEGIN: "MpiCollectiveBegin",
    COLLECTIVE_END: "MpiCollectiveEnd",
    COLLECTIVE_POSTED: "NonBlockingCollectiveRequest",
    COLLECTIVE_DONE: "NonBlockingCollectiveComplete",
}


cdef void *address_of(pointer) except NULL:
    return <void *> <uintptr_t> ctypes.cast(pointer, ctypes.c_void_p).value


cdef class EventEncoder:
    """A writer of edges as OTF2 events. Errors reach only the library's error callback.

    `library` is the ctypes handle of OTF2, and `attribute_list` points to an empty list. The arrays
    have references to definitions. `regions` has -1 for a region to leave out. `keys` has an
    attribute for each detail of a span's beginning, and a metric for each of its end. `sites` has a
    string and a source code location for each site, or -1, and `site_attributes` the two attributes
    that they go into.
    """

    cdef void *functions[COLLECTIVE_DONE + 1]
    cdef OfMetric metric
    cdef AddInteger add_integer
    cdef AddReference add_reference[2]
    cdef void *attributes
    cdef const int32_t[::1] regions, keys, site_attributes
    cdef const int32_t[:, ::1] sites

    def __init__(self, library, attribute_list, regions, keys, sites, site_attributes):
        for kind, name in _FUNCTION_OF_KIND.items():
            self.functions[<int> kind] = address_of(library[f"OTF2_EvtWriter_{name}"])
        self.metric = <OfMetric> address_of(library.OTF2_EvtWriter_Metric)
        self.add_integer = <AddInteger> address_of(library.OTF2_AttributeList_AddInt64)
        for place, name in enumerate(("AddStringRef", "AddSourceCodeLocationRef")):
            function = library[f"OTF2_AttributeList_{name}"]
            self.add_reference[<int> place] = <AddReference> address_of(function)
        self.attributes = address_of(attribute_list)
        self.regions, self.keys = regions, keys
        self.sites, self.site_attributes = sites, site_attributes

    def write(
        self,
        event_writer,
        const Edge[::1] edges,
        const double[:, ::1] values,
        const Transfer[::1] transfers,
        int64_t[::1] totals,
    ):
        """Write the edges of one location, and return the number of events written.

        `totals` has the running total of each metric on that location, by key, and is updated. The
        transfers must have OTF2's own communicators, ranks in them and codes of operations.
        """
        cdef void *writer = address_of(event_writer)
        cdef Py_ssize_t index, events = 0
        cdef Edge edge
        cdef int key, region
        for index in range(edges.shape[0]):
            edge = edges[index]
            if edge.kind > INSTANT:
                self.write_transfer(writer, edge.kind, edge.time_ns, transfers[edge.row])
                events += 1
                continue
            region = self.regions[edge.region]
            for key in range(edge.first_key, edge.end_key):
                if isnan(values[edge.row, key]):
                    continue
                if edge.kind == END:
                    totals[key] += <int64_t> values[edge.row, key]
                    self.metric(
                        writer, NULL, edge.time_ns, self.keys[key], 1, &TYPE_INT64, &totals[key]
                    )
                    events += 1
                elif region >= 0:
                    self.add_integer(
                        self.attributes, self.keys[key], <int64_t> values[edge.row, key]
                    )
            if region >= 0 and edge.kind != END:
                self.add_site(edge.site)
                # Writing an event empties its list of attributes.
                (<OfRegion> self.functions[BEGIN])(writer, self.attributes, edge.time_ns, region)
                events += 1
            if region >= 0 and edge.kind != BEGIN:
                (<OfRegion> self.functions[END])(writer, NULL, edge.time_ns, region)
                events += 1
        return events

    cdef void add_site(self, int site) noexcept:
        cdef int part
        for part in range(2):
            if self.sites[site, part] >= 0:
                self.add_reference[part](
                    self.attributes, self.site_attributes[part], self.sites[site, part]
                )

    cdef void write_transfer(self, void *writer, int kind, uint64_t time, Transfer t) noexcept:
        cdef void *function = self.functions[kind]
        cdef uint64_t size = t.sent_bytes + t.received_bytes
        # A rank may send to itself, so the send and the receive need different requests.
        cdef uint64_t request = 3 * t.number + (kind >= RECEIVE_POSTED) + (kind >= COLLECTIVE_BEGIN)
        if kind == SEND or kind == RECEIVE:
            (<OfMessage> function)(writer, NULL, time, t.peer, t.communicator, t.tag, size)
        elif kind == NONBLOCKING_SEND or kind == NONBLOCKING_RECEIVE:
            (<OfMessageRequest> function)(
                writer, NULL, time, t.peer, t.communicator, t.tag, size, request
            )
        elif kind == COLLECTIVE_BEGIN:
            (<Plain> function)(writer, NULL, time)
        elif kind == COLLECTIVE_END:
            (<OfCollective> function)(
                writer, NULL, time, t.tag, t.communicator, t.peer, t.sent_bytes, t.received_bytes
            )
        elif kind == COLLECTIVE_DONE:
            (<OfCollectiveRequest> function)(
                writer, NULL, time, t.tag, t.communicator, t.peer, t.sent_bytes, t.received_bytes,
                request,
            )
        else:
            (<OfRequest> function)(writer, NULL, time, request)
