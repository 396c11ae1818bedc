"""What a run's time in MPI went into, who caused its waits, and its critical path.

kernels/_causes.pyx does the work. The calls' waits must have been filled in by `Dependencies`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Calls
from solvemeter.analysis.traces.span import TICK_SECONDS
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import FILE_CALLS
from solvemeter.kernels import _causes

#: The kinds of wait, in the order of their codes.
WAIT_KINDS = "late_sender", "late_receiver", "collective"
_COLUMNS = *WAIT_KINDS, "own", "unfinished", "work", "calls"
_EXAMPLES = 2**16


class Totals:
    """The sums of a run's calls within the span, as arrays by call site and by lane.

    Both `by_site` and `by_lane` have the seconds of each kind of wait, `waits` for all of them,
    `own` for the rest of the time in calls, `unfinished` for calls that never returned, `call` for
    all time in calls, and `work` for the bursts. `by_site` also has the number of `calls`, and
    `by_lane` the part of `own` that is `file_io`.
    """

    def __init__(self, calls: Calls) -> None:
        by_site, by_lane = (
            np.zeros((n, len(_COLUMNS))) for n in (len(calls.names), len(calls.ranks))
        )
        self.is_mpi = np.array([name.startswith("MPI") for name in calls.names])
        self.is_file_io = np.array([name.startswith(FILE_CALLS) for name in calls.names])
        file_io = np.zeros(len(by_lane))
        records = calls.records, calls.lanes, calls.span_arrays
        _causes.add_up(*records, by_site, by_lane, self.is_file_io.view(np.uint8), file_io)
        self.by_site, self.by_lane = _named(by_site), _named(by_lane) | {"file_io": file_io}

        rows, polls = calls.series
        is_inside = calls.span.contains(
            calls.ranks[calls.lanes_of(rows)], calls.records["entered"][rows]
        )
        np.add.at(self.by_site["calls"], calls.records["site"][rows], (polls - 1) * is_inside)


def _named(totals: Floats) -> dict[str, Floats]:
    columns = dict(zip(_COLUMNS, totals.T, strict=True))
    waits = totals[:, : len(WAIT_KINDS)].sum(axis=1)
    return columns | {"waits": waits, "call": waits + columns["own"] + columns["unfinished"]}


class Causes:
    """The waits within the span, charged to the code that caused them in the end.

    `by_burst` and `by_call` have the seconds by call site and kind of wait: the first for the
    computation before a call, and the second for the call itself. `by_lane` has them by guilty
    lane. `guilty` is a sample of the bursts that were blamed, in which each stands for the same
    seconds. For each, `waiting` has the call that waited, and `twins` has the burst at the same
    site on the waiting lane, or else -1. If the span covers the end of the run, `has_end` is
    true, and a rank that finishes early counts as waiting for the last one.
    """

    def __init__(self, calls: Calls) -> None:
        costs, waits, times = _causes.collect_waits(calls.records, calls.lanes, calls.span_arrays)
        finished = _wait_for_the_end(calls, costs)
        self.has_end = finished is not None
        blame = _causes.Blame(calls.records, calls.lanes, costs, len(calls.names), _EXAMPLES)
        if finished is not None:
            blame.trace(finished)
        blame.trace(waits[np.argsort(times)][::-1])
        by_activity = np.asarray(blame.by_activity)
        self.by_burst, self.by_call = by_activity[0::2], by_activity[1::2]
        self.by_lane = np.asarray(blame.by_lane)
        examples: NDArray[Any] = np.asarray(blame.examples)[: blame.example_count]
        self.guilty, self.waiting, self.twins = examples.T


def _wait_for_the_end(calls: Calls, costs: NDArray[np.float32]) -> NDArray[np.int32] | None:
    """Make each rank's last call wait for the rank that finished last, and return those calls.

    Their `costs` are filled in. Return None unless the span covers the end of every rank, and no
    last call has a wait of its own.
    """
    lasts = (calls.lanes[calls.main_lanes + 1] - 1).astype(np.int32)
    ranks, entered = calls.ranks[calls.main_lanes], calls.records["entered"][lasts]
    is_covered = calls.span.contains(ranks, entered - TICK_SECONDS)
    is_covered &= calls.records["cause"][lasts] < 0
    if calls.span.is_cut_off or calls.selection.phase is not None or not is_covered.all():
        return None
    early = lasts[entered < entered.max()]
    costs[early] = entered.max() - calls.records["entered"][early]
    calls.records["cause"][early] = lasts[entered.argmax()]
    calls.records["wait_kind"][early] = WAIT_KINDS.index("collective")
    return early


class CriticalPath:
    """The chain of bursts and calls that determined how long the span lasted.

    `by_burst` and `by_call` have its seconds by call site, as in `Causes`, and `by_lane` by lane.
    """

    def __init__(self, calls: Calls) -> None:
        ends = [calls.span.edges[rank].max(initial=0) for rank in calls.ranks[calls.main_lanes]]
        by_activity, self.by_lane = np.zeros(2 * len(calls.names)), np.zeros(len(calls.ranks))
        records, last_lane = (calls.records, calls.lanes), calls.main_lanes[np.argmax(ends)]
        _causes.critical_path(*records, calls.span_arrays, last_lane, by_activity, self.by_lane)
        self.by_burst, self.by_call = by_activity[0::2], by_activity[1::2]
