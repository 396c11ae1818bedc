"""Adding up a run's MPI calls, tracing its waits back to their causes, and its critical path.

Every function counts only the time within a span, which it gets as the three arrays of `Span` in
_calls.pxd. A site has two activities: 2 * site is the burst before the call, and 2 * site + 1 is
the call's time that is not waiting.
"""

from ._calls cimport POLL, UNFINISHED, Call, Span, in_span, lane_of, span_of
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

import numpy as np

# The columns of the totals. Those for the three kinds of wait come first.
cdef enum:
    OWN_TIME = 3
    UNFINISHED_TIME
    WORK
    CALLS

cdef double TICK = 1e-9  # the resolution of the clock, in seconds
# The cause of a wait is sought among at most this many earlier calls of the waiting lane, and of
# the lane that ends the wait.
cdef Py_ssize_t OWN_LOOK_BACK = 256, LOOK_BACK = 65536


def add_up(const Call[::1] calls, const int64_t[::1] lanes, span_arrays, double[:, ::1] by_site,
           double[:, ::1] by_lane, const unsigned char[::1] is_file_io, double[::1] file_io):
    """Add the waits, the other time in calls, the work and the calls to the totals.

    `file_io` gets each lane's time in the sites that `is_file_io` marks, apart from waits.
    """
    cdef Span span = span_of(span_arrays[0], span_arrays[1], span_arrays[2])
    cdef Py_ssize_t lane, row, column
    cdef const Call *call
    cdef double seconds, waited, work
    cdef double *of_site
    cdef double *of_lane
    with nogil:
        for lane in range(lanes.shape[0] - 1):
            of_lane = &by_lane[lane, 0]
            for row in range(lanes[lane], lanes[lane + 1]):
                call = &calls[row]
                of_site = &by_site[call.site, 0]
                work = in_span(&span, lane, call.entered - call.work, call.entered)
                seconds = in_span(&span, lane, call.entered, call.left)
                waited = in_span(&span, lane, call.entered, call.entered + call.waited)
                waited = min(waited, seconds)
                column = UNFINISHED_TIME if call.role == UNFINISHED else OWN_TIME
                of_site[call.wait_kind] += waited
                of_lane[call.wait_kind] += waited
                of_site[column] += seconds - waited
                of_lane[column] += seconds - waited
                of_site[WORK] += work
                of_lane[WORK] += work
                of_site[CALLS] += in_span(&span, lane, call.entered, call.entered + TICK) > TICK / 2
                if is_file_io[call.site]:
                    file_io[lane] += seconds - waited


def critical_path(const Call[::1] calls, const int64_t[::1] lanes, span_arrays, Py_ssize_t lane,
                  double[::1] by_activity, double[::1] by_lane):
    """Add up the critical path that ends on a lane, by activity and by lane.

    The path runs backwards through a lane's bursts and calls. At a call that waited, it goes over
    to the lane that ended the wait.
    """
    cdef Span span = span_of(span_arrays[0], span_arrays[1], span_arrays[2])
    cdef int64_t row = lanes[lane + 1] - 1, jumps = 0
    cdef double now = INFINITY, seconds
    cdef bint is_blocked
    cdef const Call *call
    with nogil:
        while row >= lanes[lane]:
            call = &calls[row]
            now = min(call.left, now)
            seconds = in_span(&span, lane, min(call.entered + call.waited, now), now)
            by_activity[2 * call.site + 1] += seconds
            by_lane[lane] += seconds
            is_blocked = call.waited > 0 and (call.role != POLL or call.first_dependency >= 0)
            if is_blocked and calls[call.cause].entered <= now and jumps < calls.shape[0]:
                row, jumps = call.cause, jumps + 1  # The limit ends a cycle among equal times.
                lane, call = lane_of(&lanes[0], lanes.shape[0] - 1, row), &calls[row]
            now = min(call.entered, now)
            seconds = in_span(&span, lane, min(call.entered - call.work, now), now)
            by_activity[2 * call.site] += seconds
            by_lane[lane] += seconds
            row -= 1


def collect_waits(const Call[::1] calls, const int64_t[::1] lanes, span_arrays):
    """Return the seconds of each call's wait, the calls that waited, and when each wait ended.

    The waits of the polls that lead up to a call are counted as that call's. A call that waited
    only outside the span is listed too, since it can pass on the blame for a later wait.
    """
    cdef Span span = span_of(span_arrays[0], span_arrays[1], span_arrays[2])
    cdef float[::1] costs = np.zeros(calls.shape[0], np.float32)
    cdef int32_t[::1] rows = np.empty(calls.shape[0], np.int32)
    cdef double[::1] times = np.empty(calls.shape[0])
    cdef Py_ssize_t lane, row, count = 0
    cdef double seconds = 0
    cdef bint has_waited = False
    cdef const Call *call
    with nogil:
        for lane in range(lanes.shape[0] - 1):
            for row in range(lanes[lane], lanes[lane + 1]):
                call = &calls[row]
                if call.waited > 0:
                    seconds += in_span(&span, lane, call.entered, call.entered + call.waited)
                    has_waited = True
                if has_waited and call.first_dependency >= 0:
                    costs[row], rows[count] = seconds, row
                    times[count] = min(calls[call.cause].entered, call.left)
                    seconds, has_waited, count = 0, False, count + 1
    return np.asarray(costs), np.asarray(rows[:count]), np.asarray(times[:count])


cdef class Blame:
    """The causes of a run's waits, which `trace` finds.

    A wait arises because the lane that ends it has done more since the two lanes last met. As far
    as that lane was busier, the cost goes to its activities that took longer than on the waiting
    lane. The rest goes to its own latest waits, which pass it on in turn.

    `by_activity` has the seconds by activity and kind of wait, and `by_lane` by guilty lane.
    `examples` has a row for each `step` seconds that were charged to a burst: the rows of that
    burst, of the waiting call, and of the waiting lane's burst at the same site or else -1.
    """

    cdef const Call[::1] calls
    cdef const int64_t[::1] lanes
    cdef float[::1] costs
    cdef double[::1] longer, totals
    cdef int32_t[::1] twins
    cdef double step, until_example
    cdef readonly double[:, ::1] by_activity
    cdef readonly double[::1] by_lane
    cdef readonly int32_t[:, ::1] examples
    cdef readonly Py_ssize_t example_count

    def __init__(self, calls, lanes, costs, sites, examples):
        self.calls, self.lanes, self.costs = calls, lanes, costs
        self.longer, self.totals = np.zeros((2, 2 * sites))
        self.twins = np.full(sites, -1, np.int32)
        self.by_activity, self.by_lane = np.zeros((2 * sites, 3)), np.zeros(len(lanes) - 1)
        self.examples = np.empty((examples, 3), np.int32)
        self.step = costs.sum(dtype=float) / examples
        self.until_example = self.step / 2

    def trace(self, const int32_t[:] waits):
        """Charge the calls that waited to their causes. The latest wait must come first."""
        cdef Py_ssize_t place
        with nogil:
            for place in range(waits.shape[0]):
                if self.costs[waits[place]] > 0:
                    self.explain(waits[place])
                self.costs[waits[place]] = -1  # It can take no more blame.

    cdef inline double work_since(self, int64_t row, double since) noexcept nogil:
        return max(min(<double> self.calls[row].work, self.calls[row].entered - since), 0.0)

    cdef inline double own_time_since(self, int64_t row, double since) noexcept nogil:
        cdef const Call *call = &self.calls[row]
        return max(call.left - max(call.entered + call.waited, since), 0.0)

    cdef inline double wait_since(self, int64_t row, double since) noexcept nogil:
        cdef const Call *call = &self.calls[row]
        return max(min(<double> call.waited, call.entered + call.waited - since), 0.0)

    cdef void explain(self, int64_t wait) noexcept nogil:
        cdef const Call *calls = &self.calls[0]
        cdef Py_ssize_t count = self.lanes.shape[0] - 1, activity
        cdef int64_t cause = calls[wait].cause, row, first_own = wait, first = cause, owner
        cdef Py_ssize_t lane = lane_of(&self.lanes[0], count, cause)
        cdef int64_t own_limit = max(self.lanes[lane_of(&self.lanes[0], count, wait)],
                                     wait - OWN_LOOK_BACK)
        cdef int64_t limit = max(self.lanes[lane], cause - LOOK_BACK), longest = wait
        cdef double since, seconds, length = calls[cause].entered - calls[wait].entered
        cdef double busier = 0, excess = 0, waited = 0, passed_on, rate, cost = self.costs[wait]

        # Find the rows of both lanes since they last met, and the polls that began this wait.
        while first_own > own_limit and not self.meets(first_own - 1, lane):
            first_own -= 1
            if calls[first_own].cause == cause and calls[first_own].waited > 0:
                length = max(length, 0.0) + calls[first_own].waited
                if calls[first_own].waited > calls[longest].waited:
                    longest = first_own
        since = calls[first_own].entered - calls[first_own].work
        while first > limit and calls[first - 1].left > since:
            first -= 1
        since = max(since, calls[first].entered - calls[first].work)

        # Compare their activities.
        owner = -1
        for row in range(cause, first - 1, -1):
            busier += self.add_activities(&self.totals[0], row, row < cause, since, 1)
            owner = row if row < cause and calls[row].first_dependency >= 0 else owner
            if owner >= 0 and self.costs[owner] >= 0:
                waited += self.wait_since(row, since)
        for row in range(first_own, wait + 1):
            busier -= self.add_activities(&self.longer[0], row, row < wait, since, -1)
            self.twins[calls[row].site] = row
        for row in range(first, cause + 1):
            excess += self.excess(2 * calls[row].site, self.work_since(row, since))
            if row < cause:
                excess += self.excess(2 * calls[row].site + 1, self.own_time_since(row, since))

        # What the other lane's extra activity leaves unexplained is due to its latest waits.
        passed_on = min(waited, max(length - max(busier, 0.0), 0.0))
        seconds = cost * (1 - passed_on / length) if passed_on > 0 else cost
        if excess <= 0:
            self.charge(longest, lane, cause, 0, seconds)
        rate, owner = seconds / excess if excess > 0 else 0, -1
        for row in range(cause, first - 1, -1):
            seconds = self.excess(2 * calls[row].site, self.work_since(row, since))
            self.charge(longest, lane, row, 0, rate * seconds)
            if row == cause:
                continue
            seconds = self.excess(2 * calls[row].site + 1, self.own_time_since(row, since))
            self.charge(longest, lane, row, 1, rate * seconds)
            owner = row if calls[row].first_dependency >= 0 else owner
            if passed_on > 0 and owner >= 0 and self.costs[owner] >= 0:
                seconds = min(self.wait_since(row, since), passed_on)
                self.costs[owner] += cost * seconds / length
                passed_on -= seconds

        for row in range(first, cause + 1):
            activity = 2 * calls[row].site
            self.totals[activity] = self.totals[activity + 1] = 0
        for row in range(first_own, wait + 1):
            activity = 2 * calls[row].site
            self.longer[activity] = self.longer[activity + 1] = 0
            self.twins[calls[row].site] = -1

    cdef inline double add_activities(self, double *sums, int64_t row, bint with_call,
                                      double since, double sign) noexcept nogil:
        """Add a burst, and perhaps its call, to some sums by activity, and return their time."""
        cdef double work = self.work_since(row, since)
        cdef double own = self.own_time_since(row, since) if with_call else 0
        sums[2 * self.calls[row].site] += sign * work
        sums[2 * self.calls[row].site + 1] += sign * own
        return work + own

    cdef inline bint meets(self, int64_t row, Py_ssize_t lane) noexcept nogil:
        """Return whether a call depended on a lane, or on all members of a collective operation."""
        cdef const Call *call = &self.calls[row]
        return call.meets_all or (
            call.first_dependency >= 0 and self.lanes[lane] <= call.cause < self.lanes[lane + 1])

    cdef inline double excess(self, Py_ssize_t activity, double seconds) noexcept nogil:
        """Return the part of an activity's `seconds` that the waiting lane did not also spend."""
        if seconds <= 0:
            return 0
        return seconds * max(1 + self.longer[activity] / self.totals[activity], 0.0)

    cdef inline void charge(self, int64_t wait, Py_ssize_t lane, int64_t row, int is_call,
                            double seconds) noexcept nogil:
        cdef int32_t site = self.calls[row].site
        self.by_activity[2 * site + is_call, self.calls[wait].wait_kind] += seconds
        self.by_lane[lane] += seconds
        if is_call:
            return
        self.until_example -= seconds
        while self.until_example < 0 and self.example_count < self.examples.shape[0]:
            self.examples[self.example_count, 0] = row
            self.examples[self.example_count, 1] = wait
            self.examples[self.example_count, 2] = self.twins[site]
            self.example_count += 1
            self.until_example += self.step
