"""Replaying a run's MPI calls on another network.

Each lane runs through its bursts and calls, and stops at a call that depends on one whose time is
not yet known. The lane that has that call runs next. A call returns when its transfers have ended,
plus the part of its recorded time that the recorded network does not explain.
"""

from ._calls cimport (
    ACKNOWLEDGED, DROPPED, FILE_IO, LATE_RECEIVER, LATE_SENDER, NO_CALL, ON_NETWORK, PACKED, POLL,
    STARTING, WAIT, WATCH, Call, Dependency, lane_of,
)
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t

import numpy as np


cdef extern from *:
    int __builtin_popcount(unsigned int bits) noexcept nogil

# What becomes of the time in a call that is neither waiting nor explained by the network.
cdef enum:
    KEEP_OVERHEAD
    DROP_OVERHEAD  # POP's ideal network has none.
    DROP_PREEMPTION  # It is kept only if the call cannot have lost its core.

# A call has lost its core if it waited, or if it took this much longer than its transfers. One that
# only receives waiting, contiguous messages needs no other rank, and may also take so many times
# their time.
cdef double PREEMPTED_SECONDS = 10e-6, PREEMPTED_FACTOR = 4
# In a call with more bytes than this, the bandwidth matters.
cdef double LARGE_BYTES = 8192


cdef struct Network:
    double latency, seconds_per_byte
    double eager_bytes  # A larger message starts with a handshake.


# A lane's incoming and outgoing link, which each carry one byte at a time.
cdef struct Links:
    double free[2]


cdef struct Lane:
    int64_t row  # the call that the lane has entered, or the end of its rows
    double owed  # when the transfers end that polls have completed, if the lane has not yet waited
    Links recorded, replayed
    bint is_running


cdef struct Transfers:
    double end  # when a call's transfers end, and not before the call's entry
    double cost  # the time of all of them together on the network
    double size
    bint needs_others  # whether another rank had to run during the call


cdef inline bint is_butterfly(const Dependency *dependency, Network network) noexcept nogil:
    """Return whether a transfer needs the data of all members, which they send without waiting."""
    return (dependency.origin < 0 and dependency.flags & ON_NETWORK
            and dependency.size <= network.eager_bytes)


cdef inline double data_start(const Dependency *dependency, double origin, double posted,
                              Network network) noexcept nogil:
    """Return when a transfer's data starts to move, given when its two calls were entered.

    Before a large message, the sender's request and the receiver's answer each take a latency. In a
    small collective operation, the others' data is already on its way when a late member enters.
    """
    cdef bint is_eager = dependency.size <= network.eager_bytes
    if is_butterfly(dependency, network):
        return origin
    if not dependency.flags & ON_NETWORK or is_eager and not dependency.flags & ACKNOWLEDGED:
        return max(origin, posted)
    if dependency.wait_kind == LATE_SENDER:
        return max(origin + network.latency, posted) + network.latency
    if dependency.wait_kind == LATE_RECEIVER:  # The sender is free one latency before the receiver.
        return max(origin, posted + network.latency)
    return max(origin, posted) + 2 * dependency.steps * network.latency


cdef class Replay:
    """A replay of a run's calls, which `run` carries out.

    `members` has the calls that start each collective operation in the order of their arrival,
    from the place in `first_members` on. `stations` has the number of each lane's place on the
    network. `work` has the bursts' lengths, or is None for the recorded ones. `are_probes` marks
    the call sites at which the replay may find a message earlier than the run did, or is None.
    The replay then moves time between the bursts in `work`.
    """

    cdef const Call[::1] calls
    cdef const Dependency[::1] dependencies
    cdef const int64_t[::1] first_rows
    cdef const int32_t[::1] first_members, members, stations
    cdef float[::1] work
    cdef const uint8_t[::1] are_probes
    cdef double[::1] entered
    cdef int32_t[:, ::1] latest  # the last two members to have entered each operation, or -1
    cdef int32_t[::1] arrived
    cdef Lane *lanes
    cdef Network recorded, network
    cdef int overhead
    cdef bint is_fitted
    cdef double common_start

    def __init__(self, calls, lanes, dependencies, first_members, members, stations, work,
                 are_probes):
        self.calls, self.first_rows, self.dependencies = calls, lanes, dependencies
        self.first_members, self.members = first_members, members
        self.stations, self.work, self.are_probes = stations, work, are_probes

    def run(self, recorded, network, overhead, is_fitted):
        """Return the time at which each call is entered in the replay, and at which each lane ends.

        `recorded` and `network` are the run's own network and the new one, each as its latency,
        its seconds per byte and its eager limit. `is_fitted` says that no part of `recorded` is a
        guess, so that a call that was quicker than that network stays so.
        """
        cdef Py_ssize_t count = self.first_rows.shape[0] - 1, lane
        cdef uint8_t[::1] room = np.zeros(count * sizeof(Lane), np.uint8)
        cdef int64_t[:, ::1] stack = np.empty((count, 2), np.int64)
        cdef double[::1] ends = np.empty(count)
        cdef double left
        self.recorded = Network(recorded[0], recorded[1], recorded[2])
        self.network, self.overhead = Network(network[0], network[1], network[2]), overhead
        self.lanes, self.is_fitted = <Lane *> &room[0], is_fitted
        self.entered = np.full(self.calls.shape[0], np.nan)
        self.latest = np.full((self.first_members.shape[0], 2), -1, np.int32)
        self.arrived = np.array(self.first_members)
        with nogil:
            self.common_start = 0
            for lane in range(count if self.overhead == DROP_PREEMPTION else 0):
                if self.calls[self.first_rows[lane]].role == STARTING:  # It too waits for a core.
                    left = self.calls[self.first_rows[lane]].left
                    self.common_start = max(self.common_start, left)
            for lane in range(count):
                self.lanes[lane].row = self.first_rows[lane]
                self.enter(self.first_rows[lane], self.start_of(self.first_rows[lane]))
            for lane in range(count):
                self.finish(lane, stack, &ends[0])
        return np.asarray(self.entered), np.asarray(ends)

    def recorded_starts(self, const Dependency[::1] dependencies, network):
        """Return when some transfers' data started to move in the run, if it had this network."""
        cdef Network costs = Network(network[0], network[1], network[2])
        cdef double[::1] starts = np.empty(dependencies.shape[0])
        cdef const Dependency *dependency
        cdef Py_ssize_t row
        for row in range(starts.shape[0]):
            dependency = &dependencies[row]
            starts[row] = data_start(dependency, self.origin_entry(dependency, True, costs),
                                     self.entry(dependency.posted, True), costs)
        return np.asarray(starts)

    cdef inline double start_of(self, int64_t row) noexcept nogil:
        return self.calls[row].entered - self.calls[row].work

    cdef inline void enter(self, int64_t row, double start) noexcept nogil:
        self.entered[row] = start + (self.calls[row].work if self.work is None else self.work[row])

    cdef void finish(self, Py_ssize_t first_lane, int64_t[:, ::1] stack,
                     double *ends) noexcept nogil:
        """Run a lane to its end, and each other lane as far as that needs.

        The stack has the lanes that are waiting, each with the row that it must reach.
        """
        cdef Py_ssize_t depth = 1, lane, other
        cdef int64_t awaited
        cdef bint is_forced = False
        stack[0, 0], stack[0, 1] = first_lane, self.first_rows[first_lane + 1]
        while depth:
            lane = stack[depth - 1, 0]
            self.lanes[lane].is_running = True
            awaited = self.advance(lane, is_forced, ends)
            is_forced = False
            if self.lanes[lane].row >= stack[depth - 1, 1]:
                self.lanes[lane].is_running = False
                depth -= 1
                continue
            other = lane_of(&self.first_rows[0], self.first_rows.shape[0] - 1, awaited)
            if self.lanes[other].is_running:
                is_forced = True  # Only an error in the clocks or the matching can make a cycle.
            else:
                stack[depth, 0], stack[depth, 1] = other, awaited
                depth += 1

    cdef int64_t advance(self, Py_ssize_t number, bint is_forced, double *ends) noexcept nogil:
        """Run a lane until it ends, or until it needs a call that has not been entered.

        Return that call's row. With `is_forced`, the first call does without such calls.
        """
        cdef Lane *lane = &self.lanes[number]
        cdef int64_t end = self.first_rows[number + 1], awaited
        cdef double left
        while lane.row < end:
            awaited = self.first_unknown(lane.row)
            if awaited >= 0 and not is_forced:
                return awaited
            is_forced = False
            if self.finds_message_early(lane.row):
                self.defer_work(lane.row, end - 1)
            left = self.leave(lane, lane.row + 1 == end)
            lane.row += 1
            if lane.row < end:
                self.enter(lane.row, left)
            else:
                ends[number] = left
        return -1

    cdef inline bint is_known(self, int64_t row) noexcept nogil:
        return self.entered[row] == self.entered[row]

    cdef inline bint ends_watch(self, const Call *call) noexcept nogil:
        """Return whether a probe or a series of polls ended because its cause arrived."""
        return (call.role == WATCH and call.first_dependency < 0 and call.waited > 0
                and self.calls[call.cause].entered <= call.left)

    cdef inline bint is_probe(self, int64_t row) noexcept nogil:
        """Return whether a call is a probe that leads up to the receive of a message."""
        cdef const Call *call = &self.calls[row]
        return (self.are_probes is not None and self.are_probes[call.site] and call.cause >= 0
                and call.wait_kind == LATE_SENDER and call.first_dependency < 0)

    cdef inline bint is_failed_probe(self, int64_t row) noexcept nogil:
        """Return whether a probe came before its message, so that work and a probe followed."""
        cdef const Call *call = &self.calls[row]
        return (self.is_probe(row) and call.entered < self.calls[call.cause].entered
                and self.is_probe(row + 1) and self.work[row + 1] > 0)

    cdef inline bint finds_message_early(self, int64_t row) noexcept nogil:
        """Return whether a probe that failed in the run succeeds in the replay."""
        return self.is_failed_probe(row) and (
            self.entered[self.calls[row].cause] + self.network.latency <= self.entered[row])

    cdef inline void defer_work(self, int64_t row, int64_t last) noexcept nogil:
        """Put off the work after a probe, and after the failed ones that follow it.

        It is done once the message has been received and passed on. `last` is the lane's last row.
        """
        cdef float deferred = 0
        while self.is_probe(row):
            if self.is_failed_probe(row):
                deferred += self.work[row + 1]
                self.work[row + 1] = 0
            row += 1
        cdef int64_t receive = row
        row = min(row + 1, last)
        while row < last and self.passes_on(row, receive):
            row += 1
        self.work[row] += deferred

    cdef inline bint passes_on(self, int64_t row, int64_t receive) noexcept nogil:
        """Return whether a call sends a message of the size that a receive got."""
        cdef int32_t sent = self.calls[row].first_dependency
        cdef int32_t received = self.calls[receive].first_dependency
        return (sent >= 0 and received >= 0 and self.dependencies[sent].wait_kind == LATE_RECEIVER
                and self.dependencies[sent].size == self.dependencies[received].size)

    cdef inline int64_t first_unknown(self, int64_t row) noexcept nogil:
        """Return a call on which a call depends, and which has not been entered, or else -1."""
        cdef const Call *call = &self.calls[row]
        cdef int32_t link = call.first_dependency, operation, member
        cdef const Dependency *dependency
        cdef int32_t *latest
        if (self.ends_watch(call) or self.is_failed_probe(row)) and not self.is_known(call.cause):
            return call.cause
        while link >= 0:
            dependency = &self.dependencies[link]
            link = dependency.next
            if dependency.flags & DROPPED:
                continue
            if not self.is_known(dependency.posted):
                return dependency.posted
            if dependency.origin >= 0:
                if not self.is_known(dependency.origin):
                    return dependency.origin
                continue
            operation = ~dependency.origin
            latest = &self.latest[operation, 0]
            while self.arrived[operation] < self.first_members[operation + 1]:
                member = self.members[self.arrived[operation]]
                if not self.is_known(member):
                    return member
                if self.entered[member] > self.entry(latest[0], False):
                    latest[0], latest[1] = member, latest[0]
                elif self.entered[member] > self.entry(latest[1], False):
                    latest[1] = member
                self.arrived[operation] += 1
        return -1

    cdef inline double entry(self, int64_t row, bint as_recorded) noexcept nogil:
        """Return when a call was entered, or NaN if not yet. The row -1 precedes all others."""
        if row < 0:
            return -INFINITY
        return self.calls[row].entered if as_recorded else self.entered[row]

    cdef inline int32_t station_of(self, int64_t row) noexcept nogil:
        return self.stations[lane_of(&self.first_rows[0], self.stations.shape[0], row)]

    cdef inline double origin_entry(self, const Dependency *dependency, bint as_recorded,
                                    Network network) noexcept nogil:
        """Return when a transfer's origin was entered, or the last member of its operation.

        In recursive doubling, data takes one step for each bit in which two stations differ. So
        the last member counts as earlier by the steps that it saves. The others take every step.
        """
        cdef int32_t operation = ~dependency.origin, end, last, previous, steps
        cdef double saved
        if dependency.origin >= 0:
            return self.entry(dependency.origin, as_recorded)
        if as_recorded:
            end = self.first_members[operation + 1]
            last = self.members[end - 1]
            previous = self.members[end - 2] if end - 2 >= self.first_members[operation] else -1
        else:
            last, previous = self.latest[operation, 0], self.latest[operation, 1]
        if not is_butterfly(dependency, network):
            return self.entry(last, as_recorded)
        steps = __builtin_popcount(self.station_of(last) ^ self.station_of(dependency.posted))
        saved = max(dependency.steps - steps, 0) * network.latency
        return max(self.entry(last, as_recorded) - saved, self.entry(previous, as_recorded))

    cdef inline Transfers transfer(self, Lane *lane, bint as_recorded) noexcept nogil:
        """Carry out the transfers of a lane's call, in the recorded run or in the replay."""
        cdef Network network = self.recorded if as_recorded else self.network
        cdef Links *links = &lane.recorded if as_recorded else &lane.replayed
        cdef Transfers result = Transfers(self.entry(lane.row, as_recorded), 0, 0, False)
        cdef int32_t link = self.calls[lane.row].first_dependency
        cdef double ready, start, other, cost
        cdef double[2] first_start = [INFINITY, INFINITY], busy = [0, 0]
        cdef const Dependency *dependency
        cdef int side
        while link >= 0:
            dependency = &self.dependencies[link]
            link = dependency.next
            start = self.entry(dependency.posted, as_recorded)
            other = self.origin_entry(dependency, as_recorded, network)
            if dependency.flags & DROPPED or start != start or other != other:
                continue
            ready = max(start, other)
            start, cost = data_start(dependency, other, start, network), 0
            if dependency.flags & ON_NETWORK:
                cost = dependency.steps * network.latency
                cost += dependency.size * network.seconds_per_byte
                if dependency.wait_kind <= LATE_RECEIVER:
                    side = dependency.wait_kind
                    first_start[side] = min(first_start[side], start)
                    busy[side] += dependency.size * network.seconds_per_byte
            result.end = max(result.end, start + cost)
            result.cost += max(start - ready, 0.0) + cost
            result.size += dependency.size
            result.needs_others |= dependency.wait_kind != LATE_SENDER
            result.needs_others |= dependency.flags & PACKED != 0  # The sender packs it in pieces.
            result.needs_others |= other > self.entry(lane.row, as_recorded)
        for side in range(2):
            if busy[side]:
                links.free[side] = max(links.free[side], first_start[side]) + busy[side]
                result.end = max(result.end, links.free[side] + network.latency)
        return result

    cdef inline bint is_explained(self, const Call *call, Transfers recorded) noexcept nogil:
        """Return whether a call neither packed data, nor moved much at an unknown bandwidth."""
        cdef int32_t link = call.first_dependency
        if recorded.size > LARGE_BYTES and not self.recorded.seconds_per_byte:
            return False
        while link >= 0 and not self.dependencies[link].flags & PACKED:
            link = self.dependencies[link].next
        return link < 0

    cdef inline double leave(self, Lane *lane, bint is_last) noexcept nogil:
        """Return when a lane's call returns in the replay."""
        cdef const Call *call = &self.calls[lane.row]
        cdef double ready = self.entered[lane.row]
        cdef double overhead = max(call.left - call.entered - call.waited, 0.0)
        cdef Transfers before = Transfers(0, 0, 0, False), after = Transfers(ready, 0, 0, False)
        if call.role == STARTING:  # The launch is no part of the replay.
            return max(ready, call.left, self.common_start)
        if call.first_dependency >= 0:
            after = self.transfer(lane, False)
            if self.overhead != DROP_OVERHEAD:
                before = self.transfer(lane, True)
                overhead = max(call.left - before.end, -before.cost if self.is_fitted else 0.0)
        elif self.ends_watch(call) and self.is_known(call.cause):
            after.end = max(ready, self.entered[call.cause])

        cdef double copying = 0 if before.needs_others else PREEMPTED_FACTOR * before.cost
        if call.role != FILE_IO:
            if self.overhead == DROP_OVERHEAD or self.overhead == DROP_PREEMPTION and (
                    call.waited > 0 or overhead > PREEMPTED_SECONDS + copying):
                overhead = 0
            elif after.cost < before.cost and (overhead < 0 or self.is_explained(call, before)):
                overhead *= after.cost / before.cost  # A faster network also varies less.
        if overhead < 0:
            after.end, overhead = after.end + overhead, 0

        # Whether a poll succeeds depends on the timing. So a program that polls between pieces of
        # work blocks only at its last poll, or at the MPI_Wait that follows.
        lane.owed = max(lane.owed, after.end)
        if is_last or call.role not in (POLL, NO_CALL) or (
                call[1].role not in (POLL, WATCH, NO_CALL, WAIT)):
            ready = max(ready, lane.owed)
        return ready + overhead
