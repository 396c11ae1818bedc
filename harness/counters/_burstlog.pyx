"""The innermost loop of the measurement: two readings a burst, into blocks of memory."""

from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from posix.time cimport (
    CLOCK_MONOTONIC,
    CLOCK_PROCESS_CPUTIME_ID,
    CLOCK_THREAD_CPUTIME_ID,
    clock_gettime,
    timespec,
)
from posix.types cimport clockid_t
from posix.unistd cimport read

import numpy as np

cdef enum:
    MOST_EVENTS = 64
    BLOCK_ROWS = 32768
    MISSING = -1

cdef enum:
    START_NS, END_NS, CPU_NS, CALL_NS, CALL_BYTES, PHASE, CALL, FIRST_COUNTER

FIELDS = ("start_ns", "end_ns", "cpu_ns", "call_ns", "call_bytes", "phase", "call")

# The signature of PAPI_read: 0 on success. After the values, a reader may put the time for which
# they were not counted. On a hybrid CPU, a group counts only on its own kind of core.
ctypedef int (*Reader)(int handle, long long *values) noexcept nogil

cdef struct GroupReading:
    uint64_t events, enabled_ns, running_ns
    uint64_t values[MOST_EVENTS]


cdef int read_perf_group(int descriptor, long long *values) noexcept nogil:
    cdef GroupReading reading
    if read(descriptor, &reading, sizeof(reading)) < <Py_ssize_t> (3 * sizeof(uint64_t)):
        return -1
    memcpy(values, reading.values, reading.events * sizeof(uint64_t))
    values[reading.events] = reading.enabled_ns - reading.running_ns
    return 0


PERF_GROUP_READER = <uintptr_t> read_perf_group


cdef inline int64_t nanoseconds(clockid_t clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec * <int64_t> 1_000_000_000 + now.tv_nsec


cdef class BurstLog:
    """The bursts of the thread that made it: rows of FIELDS, then one column for each event.

    A count that is unknown or partial is -1. `reader` is the address of a function like PAPI_read.
    """

    cdef Reader reader
    cdef int handle, events, depth
    cdef clockid_t cpu_clock
    cdef unsigned long thread
    cdef list full_blocks
    cdef int64_t[:, ::1] block
    cdef Py_ssize_t rows
    cdef int64_t start_ns, start_cpu_ns
    cdef long long start_counts[MOST_EVENTS + 1]
    cdef bint has_start_counts
    cdef public int phase

    def __init__(self, uintptr_t reader, int handle, int events, bint whole_process):
        if not 0 <= events <= MOST_EVENTS:
            raise ValueError("too many events")
        self.reader, self.handle, self.events = <Reader> reader, handle, events
        self.cpu_clock = CLOCK_PROCESS_CPUTIME_ID if whole_process else CLOCK_THREAD_CPUTIME_ID
        self.thread = PyThread_get_thread_ident()
        self.full_blocks = []
        self.block = np.empty((BLOCK_ROWS, FIRST_COUNTER + events), np.int64)
        self.depth = 1  # As if inside a call: nothing is recorded until the first `leave_call`.

    def enter_call(self, int call):
        """End the burst."""
        cdef long long counts[MOST_EVENTS + 1]
        cdef int event
        if <unsigned long> PyThread_get_thread_ident() != self.thread:
            return
        self.depth += 1
        if self.depth > 1:
            return
        counts[self.events] = 0
        cdef bint counted = self.has_start_counts and self.reader(self.handle, counts) == 0
        counted &= counts[self.events] == self.start_counts[self.events]
        cdef int64_t cpu_ns = nanoseconds(self.cpu_clock), end_ns = nanoseconds(CLOCK_MONOTONIC)
        if self.rows == BLOCK_ROWS:
            self.full_blocks.append(np.asarray(self.block))
            self.block, self.rows = np.empty_like(self.block), 0
        cdef int64_t *row = &self.block[self.rows, 0]
        self.rows += 1
        row[START_NS], row[END_NS], row[CPU_NS] = self.start_ns, end_ns, cpu_ns - self.start_cpu_ns
        row[CALL_NS], row[CALL_BYTES], row[PHASE], row[CALL] = 0, 0, self.phase, call
        for event in range(self.events):
            row[FIRST_COUNTER + event] = (
                counts[event] - self.start_counts[event] if counted else MISSING
            )

    def leave_call(self, int64_t call_bytes):
        """Begin the next burst."""
        if <unsigned long> PyThread_get_thread_ident() != self.thread:
            return
        self.depth -= 1
        if self.depth:
            return
        self.start_ns = nanoseconds(CLOCK_MONOTONIC)
        if self.rows:
            self.block[self.rows - 1, CALL_NS] = self.start_ns - self.block[self.rows - 1, END_NS]
            self.block[self.rows - 1, CALL_BYTES] = call_bytes
        self.start_cpu_ns = nanoseconds(self.cpu_clock)
        self.has_start_counts = self.events and self.reader(self.handle, self.start_counts) == 0

    def blocks(self):
        return [*self.full_blocks, np.asarray(self.block)[:self.rows]]
