"""Finding which MPI calls of a run depended on which others, and how long each waited.

A dependency is kept only if the record agrees with it: the awaited call must have been entered
before the dependent one returned. So the dependencies of a run form no cycle.
"""

from ._calls cimport (
    ACKNOWLEDGED, COLLECTIVE, DOUBTFUL, DROPPED, LATE_RECEIVER, LATE_SENDER, POLL, WAIT, WATCH,
    Call, Dependency, lane_of,
)
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport qsort

import numpy as np

#: MPI libraries hold back the sender of a message larger than this until its receive is posted.
cdef double EAGER_BYTES = 32768
#: A call that returns this long after another began may have waited for it, and not just for MPI.
cdef double CLEAR_WAIT_SECONDS = 10e-6
#: No network has a latency and a bandwidth worse than these. A slower transfer has stalled.
cdef double STALLED_SECONDS = 1e-3, SLOWEST_BYTES_PER_SECOND = 1e8

# The patterns of collective operations, as in analysis/traces/dependencies.py.
cdef enum:
    AMONG_ALL
    FROM_ROOT
    TO_ROOT
    AMONG_NEIGHBOURS


cdef struct Arrival:
    double time
    int32_t row


def fill_calls(Call[::1] calls, const double[::1] starts, const double[::1] entries,
               const double[::1] returns, const int32_t[::1] sites, const uint8_t[::1] roles):
    """Fill in some calls, each with the start of its burst, and with no dependency yet."""
    cdef Py_ssize_t row
    with nogil:
        for row in range(calls.shape[0]):
            calls[row] = Call(entries[row], returns[row], entries[row] - starts[row], 0, -1, -1,
                              sites[row], roles[row], 0, False, 0)


cdef inline void add(Dependency *dependencies, int64_t *count, Call *calls,
                     Dependency dependency) noexcept nogil:
    dependency.next = calls[dependency.row].first_dependency
    calls[dependency.row].first_dependency = count[0]
    dependencies[count[0]] = dependency
    count[0] += 1


cdef inline int64_t first_call_after(const Call *calls, int64_t low, int64_t high,
                                     double time) noexcept nogil:
    """Return the first of the rows `low` to `high` whose call returned after `time`."""
    cdef int64_t middle
    while low < high:
        middle = (low + high) // 2
        if calls[middle].left > time:
            high = middle
        else:
            low = middle + 1
    return low


def next_returns(const Call[::1] calls, const int64_t[::1] lanes, const int64_t[::1] wanted,
                 const double[::1] times):
    """Return each wanted lane's first call to return after a time, or -1. A lane of -1 has none."""
    cdef int64_t[::1] rows = np.full(times.shape[0], -1)
    cdef int64_t place, lane, row
    with nogil:
        for place in range(times.shape[0]):
            lane = wanted[place]
            if lane < 0:
                continue
            row = first_call_after(&calls[0], lanes[lane], lanes[lane + 1] - 1, times[place])
            if times[place] < calls[row].left:
                rows[place] = row
    return np.asarray(rows)


def add_messages(Call[::1] calls, const int64_t[::1] lanes, Dependency[::1] dependencies,
                 int64_t count, const int64_t[::1] sends, const int64_t[::1] sends_done,
                 const int64_t[::1] receives, const int64_t[::1] receives_done,
                 const int64_t[::1] sizes, const uint8_t[::1] are_synchronous,
                 const uint8_t[::1] flags):
    """Append the dependencies of some messages after the first `count`, and return their new count.

    Four arrays give the calls that started and completed each message's two ends, or -1.
    """
    cdef Py_ssize_t message, count_of_lanes = lanes.shape[0] - 1
    cdef int64_t send, sent, receive, received, taker, pusher, end_of_sender
    cdef bint is_rendezvous, is_guessed
    cdef Dependency incoming, outgoing
    with nogil:
        for message in range(sends.shape[0]):
            send, sent = sends[message], sends_done[message]
            receive, received = receives[message], receives_done[message]
            if send < 0 or receive < 0:
                continue
            is_rendezvous = are_synchronous[message] or sizes[message] > EAGER_BYTES
            end_of_sender = send + 1
            if sent != send:
                end_of_sender = lanes[lane_of(&lanes[0], count_of_lanes, send) + 1]

            # Most MPI libraries move a message only while its two ranks are inside MPI.
            taker = receive
            if receive < received < lanes[lane_of(&lanes[0], count_of_lanes, receive) + 1]:
                taker = first_call_after(&calls[0], receive, received, calls[send].entered)
            is_guessed = sent < 0
            if is_guessed:  # Extrae does not record it, so take a wait that the receiver ended.
                sent = first_call_after(&calls[0], send, end_of_sender - 1, calls[taker].entered)
                sent = sent if calls[sent].role == WAIT else -1

            incoming = Dependency(received, -1, send, send, sizes[message], 1, LATE_SENDER,
                                  flags[message], 0)
            if sent >= 0 and (calls[receive].entered < calls[sent].left or (
                    is_rendezvous and calls[receive].entered == calls[sent].left)):
                if is_rendezvous:
                    incoming.posted = receive
                if not calls[sent].entered < calls[taker].entered < calls[sent].left:
                    taker = receive
                outgoing = Dependency(sent, -1, taker, send, sizes[message], 1, LATE_RECEIVER,
                                      flags[message], 0)
                if are_synchronous[message]:
                    outgoing.flags |= ACKNOWLEDGED
                if is_guessed or not is_rendezvous:
                    outgoing.flags |= DOUBTFUL
                if not outgoing.flags & DOUBTFUL or (
                        calls[taker].entered > calls[sent].entered + CLEAR_WAIT_SECONDS):
                    add(&dependencies[0], &count, &calls[0], outgoing)

            if received < 0:
                continue
            if send < sent < end_of_sender:
                pusher = first_call_after(&calls[0], send, sent, calls[received].left)
                pusher -= pusher > send and calls[pusher].entered > calls[received].left
                if has_stalled(&calls[0], incoming, pusher):
                    incoming.origin = pusher
            add(&dependencies[0], &count, &calls[0], incoming)
    return count


cdef inline bint has_stalled(const Call *calls, Dependency transfer, int64_t row) noexcept nogil:
    """Return whether a transfer was still under way when a call began, though it could have ended.

    It then needed that call of the other rank to make progress.
    """
    cdef double start = max(calls[transfer.row].entered, calls[transfer.origin].entered)
    cdef double longest = STALLED_SECONDS + transfer.size / SLOWEST_BYTES_PER_SECOND
    return start + longest < calls[row].entered <= calls[transfer.row].left


def group_members(const int32_t[::1] operations, const int32_t[::1] rows, int32_t[::1] places,
                  int32_t[::1] members):
    """Put each row into `members`, at the next free place of its operation in `places`."""
    cdef Py_ssize_t share
    for share in range(rows.shape[0]):
        members[places[operations[share]]] = rows[share]
        places[operations[share]] += 1


cdef int by_time(const void *one, const void *other) noexcept nogil:
    cdef double difference = (<Arrival *> one).time - (<Arrival *> other).time
    return (difference > 0) - (difference < 0)


def sort_members(const Call[::1] calls, const int32_t[::1] first_members, int32_t[::1] members):
    """Sort the members of each collective operation by the time of their arrival."""
    most = np.diff(first_members).max(initial=1)
    cdef uint8_t[::1] room = np.empty(most * sizeof(Arrival), np.uint8)
    cdef Arrival *arrivals = <Arrival *> &room[0]
    cdef Py_ssize_t operation, place, count
    cdef int32_t *own
    with nogil:
        for operation in range(first_members.shape[0] - 1):
            own = &members[0] + first_members[operation]
            count = first_members[operation + 1] - first_members[operation]
            if count == 2 and calls[own[0]].entered > calls[own[1]].entered:
                own[0], own[1] = own[1], own[0]
            elif count > 2:
                for place in range(count):
                    arrivals[place] = Arrival(calls[own[place]].entered, own[place])
                qsort(arrivals, count, sizeof(Arrival), by_time)
                for place in range(count):
                    own[place] = arrivals[place].row


cdef inline int32_t last_arrival(const Call *calls, const int32_t *members, Py_ssize_t count,
                                 double time) noexcept nogil:
    """Return the member that arrived last before `time`, or the first member if none did."""
    cdef Py_ssize_t low = 0, high = count, middle
    while high - low > 1:
        middle = (low + high) // 2
        if calls[members[middle]].entered <= time:
            low = middle
        else:
            high = middle
    return members[low]


def add_collectives(Call[::1] calls, Dependency[::1] dependencies, int64_t count,
                    const int32_t[::1] first_members, const int32_t[::1] members,
                    const int32_t[::1] finishers, const int32_t[::1] roots,
                    const int64_t[::1] operations,
                    const int64_t[::1] starts, const int64_t[::1] ends,
                    const uint8_t[::1] patterns, const float[::1] sizes, const uint8_t[::1] steps,
                    const uint8_t[::1] flags):
    """Append the dependencies of some shares in collective operations, and return the new count.

    `members` has the calls that started each operation, sorted by `sort_members`, and `roots` has
    the root's call or -1. `finishers` is like `members`, for the calls that completed each
    operation. The other arrays describe the shares.
    """
    cdef Py_ssize_t share, size
    cdef int32_t operation, start, end, root, last, holder, pusher
    cdef Dependency needed, stalled
    with nogil:
        for share in range(starts.shape[0]):
            operation, start, end = operations[share], starts[share], ends[share]
            if end < 0:
                continue
            size = first_members[operation + 1] - first_members[operation]
            root, last = roots[operation], members[first_members[operation + 1] - 1]
            holder = last_arrival(&calls[0], &members[first_members[operation]], size,
                                  calls[end].left)
            needed = Dependency(end, -1, holder, start, sizes[share], steps[share], COLLECTIVE,
                                flags[share], 0)
            if patterns[share] == AMONG_ALL or patterns[share] == TO_ROOT and start == root:
                if holder == last:
                    needed.origin, calls[end].meets_all = ~operation, True
            elif patterns[share] == FROM_ROOT and 0 <= root != start:
                needed.origin = root
                if sizes[share] <= EAGER_BYTES:
                    needed.posted = root
            elif patterns[share] != AMONG_NEIGHBOURS:  # This rank only sends.
                needed.origin, needed.steps = start, 0
            add(&dependencies[0], &count, &calls[0], needed)

            # A nonblocking operation makes progress only while its members are inside MPI.
            if start != end:
                pusher = last_arrival(&calls[0], &finishers[first_members[operation]], size,
                                      calls[end].left)
                stalled = needed
                stalled.origin = holder
                if has_stalled(&calls[0], stalled, pusher):
                    holder = pusher

            # A tree of messages, or a large one, can make a rank wait for any other member.
            if holder != (needed.origin if needed.origin >= 0 else last) and (
                    calls[holder].entered > calls[end].entered + CLEAR_WAIT_SECONDS):
                needed.origin, needed.posted, needed.flags = holder, start, flags[share] | DOUBTFUL
                add(&dependencies[0], &count, &calls[0], needed)
    return count


cdef inline void await_cause(Call *call, int32_t cause, uint8_t kind, double ready) noexcept nogil:
    call.cause, call.wait_kind = cause, kind
    call.waited = max(min(ready, call.left) - call.entered, 0.0)


def find_waits(Call[::1] calls, const int64_t[::1] lanes, Dependency[::1] dependencies,
               const int32_t[::1] last_members):
    """Fill in each call's wait and its cause, and drop the doubtful dependencies without a wait.

    `last_members` has the call that started each collective operation last. The polls and probes
    that lead up to a call wait for the same cause as it does.
    """
    cdef Py_ssize_t lane, row, earlier
    cdef int32_t link, origin, cause
    cdef double ready, time, margin
    cdef uint8_t kind, is_doubtful
    cdef Dependency *dependency
    with nogil:
        for lane in range(lanes.shape[0] - 1):
            for row in range(lanes[lane], lanes[lane + 1]):
                if calls[row].first_dependency < 0:
                    continue
                ready, cause, kind = -INFINITY, -1, 0
                for is_doubtful in range(2):
                    link = calls[row].first_dependency
                    while link >= 0:
                        dependency = &dependencies[link]
                        link = dependency.next
                        if (dependency.flags & DOUBTFUL != 0) != is_doubtful:
                            continue
                        origin = dependency.origin
                        origin = origin if origin >= 0 else last_members[~origin]
                        time = calls[origin].entered
                        if is_doubtful and time < ready + CLEAR_WAIT_SECONDS:
                            dependency.flags |= DROPPED
                        elif time > ready and not lanes[lane] <= origin < lanes[lane + 1]:
                            # A rank that comes late to send and to receive is a late sender.
                            margin = CLEAR_WAIT_SECONDS if kind == LATE_SENDER else 0
                            if cause < 0 or time > ready + margin:
                                kind = dependency.wait_kind
                            ready, cause = time, origin
                        elif dependency.wait_kind == LATE_SENDER and (
                                time > ready - CLEAR_WAIT_SECONDS):
                            kind = LATE_SENDER
                if cause < 0:
                    continue
                await_cause(&calls[row], cause, kind, ready)
                earlier = row - 1
                while (earlier >= lanes[lane] and calls[earlier].first_dependency < 0
                       and calls[earlier].role in (POLL, WATCH)):
                    await_cause(&calls[earlier], cause, kind, ready)
                    earlier -= 1
