"""The records of a run's MPI calls and of their dependencies, which the trace kernels share.

analysis/traces/calls.py has the same layouts as NumPy types. A lane is one thread of one rank. The
calls of a lane are consecutive rows, and `lanes` has each lane's first row and then the row count.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t


cdef struct Call:
    double entered, left
    float work  # the length of the burst that ends at `entered`
    float waited  # the first part of the call, in which it waited for another rank
    int32_t cause  # the call on another lane whose start this call awaited last, or -1
    int32_t first_dependency  # -1 if it has none
    int32_t site
    uint8_t role, wait_kind
    uint8_t meets_all  # whether the call needed all members of a collective operation
    uint8_t padding


cdef enum:  # These are the roles of a call.
    ORDINARY
    WAIT  # MPI_Wait and its variants
    POLL  # a single MPI_Test, MPI_Iprobe or the like
    WATCH  # MPI_Probe or a series of polls, which blocks until another rank acts
    FILE_IO
    NO_CALL  # A change of phase or of state ended the burst.
    UNFINISHED  # The rank was killed in the call.
    STARTING  # MPI_Init and its variants


cdef enum:  # These are the kinds of wait.
    LATE_SENDER
    LATE_RECEIVER
    COLLECTIVE


# A transfer that must end before a call can return. It starts once the calls `origin` and `posted`
# have both been entered, and takes `steps` latencies and the time for its bytes.
cdef struct Dependency:
    int32_t row  # the call that completes the transfer
    int32_t next  # that call's next dependency, or -1
    int32_t origin  # a row, or ~n for all members of collective operation n
    int32_t posted
    float size
    uint8_t steps, wait_kind, flags, padding


cdef enum:  # These are the flags of a dependency.
    ON_NETWORK = 1
    PACKED = 2  # MPI spent time packing or unpacking the data.
    DOUBTFUL = 4  # MPI may or may not block here, so only a clear wait proves the dependency.
    DROPPED = 8
    ACKNOWLEDGED = 16  # The sender waits for the receiver's answer, as in MPI_Ssend.


# The stretches of each lane's time that an analysis covers. `edges` has the starts and ends of all
# lanes' stretches, `firsts` each lane's first edge, and `covered` the lane's time up to each edge.
cdef struct Span:
    const int64_t *firsts
    const double *edges
    const double *covered


cdef inline Span span_of(const int64_t[::1] firsts, const double[::1] edges,
                         const double[::1] covered) noexcept:
    return Span(&firsts[0], &edges[0], &covered[0])


cdef inline double covered_until(const Span *span, Py_ssize_t lane, double time) noexcept nogil:
    """Return how much of a lane's time before `time` lies in the span."""
    cdef int64_t first = span.firsts[lane], low = first, high = span.firsts[lane + 1], middle
    while low < high:
        middle = (low + high) // 2
        if span.edges[middle] <= time:
            low = middle + 1
        else:
            high = middle
    if low == first:
        return 0
    return span.covered[low - 1] + (time - span.edges[low - 1] if (low - first) & 1 else 0)


cdef inline double in_span(const Span *span, Py_ssize_t lane, double start,
                           double end) noexcept nogil:
    """Return how many seconds of an interval on a lane lie in the span."""
    cdef const double *edges = span.edges + span.firsts[lane]
    if span.firsts[lane + 1] - span.firsts[lane] == 2:
        return max(min(end, edges[1]) - max(start, edges[0]), 0.0)
    return covered_until(span, lane, end) - covered_until(span, lane, start)


cdef inline Py_ssize_t lane_of(const int64_t *lanes, Py_ssize_t count,
                               int64_t row) noexcept nogil:
    """Return which of `count` lanes has a row."""
    cdef Py_ssize_t low = 0, high = count, middle
    while high - low > 1:
        middle = (low + high) // 2
        if lanes[middle] <= row:
            low = middle
        else:
            high = middle
    return low
