# The records and kinds that edges.py describes.

from libc.stdint cimport int32_t, int64_t


cdef enum:
    BEGIN, END, INSTANT
    SEND, NONBLOCKING_SEND, SEND_DONE
    RECEIVE_POSTED, RECEIVE, NONBLOCKING_RECEIVE
    COLLECTIVE_BEGIN, COLLECTIVE_END, COLLECTIVE_POSTED, COLLECTIVE_DONE


cdef struct Edge:
    int64_t time_ns
    int32_t kind, region, site, row, first_key, end_key


cdef struct Transfer:
    int64_t number, send_ns, sent_bytes, received_bytes
    int32_t peer, communicator
    int64_t tag
