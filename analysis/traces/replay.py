"""Replaying a run on another network, or with other lengths of its bursts.

docs/explanation/waits-and-replay.md describes the model, and kernels/_replay.pyx carries it out.
"""

import math
from bisect import bisect_right
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Role
from solvemeter.analysis.traces.dependencies import ON_NETWORK, Dependencies
from solvemeter.analysis.traces.span import TICK_SECONDS
from solvemeter.analysis.traces.waits import WAIT_KINDS
from solvemeter.harness.energy.curve import Floats
from solvemeter.kernels._replay import Replay

#: Above this size, Open MPI over TCP uses its rendezvous protocol. Faster networks start lower.
EAGER_BYTES = 65536
# The latency is fitted to transfers of at most the first size, and the bandwidth to those of at
# least the second.
_SMALL_BYTES, _LARGE_BYTES = 1024, 8192
# The network is taken to be as fast as this fraction of its quickest transfers.
_QUICKEST = 0.1
_FITTED_TRANSFERS = 200_000
# A few small transfers among many others are those of the program's start, and are slow.
_LEAST_SMALL_TRANSFERS, _LEAST_SMALL_FRACTION = 8, 0.1
_PROBES = "MPI_Iprobe", "MPI_Improbe"


class Network(NamedTuple):
    """The latency of a network in seconds and its bandwidth in bytes per second, if known.

    A message of more than `eager_bytes` starts with a handshake.
    """

    latency: float | None = None
    bandwidth: float | None = None
    eager_bytes: float = EAGER_BYTES

    def completed_by(self, other: "Network") -> "Network":
        """Return this network, with what is unknown of it taken from another."""
        return self._replace(
            latency=other.latency if self.latency is None else self.latency,
            bandwidth=self.bandwidth or other.bandwidth,
        )

    def costs(self) -> tuple[float, float, float]:
        """Return the seconds for each message and for each byte, and the eager limit.

        What is unknown costs nothing.
        """
        return self.latency or 0, 1 / (self.bandwidth or math.inf), self.eager_bytes


class Overhead(IntEnum):
    """What becomes of the time in MPI that the network does not explain; see _replay.pyx."""

    KEEP = 0
    DROP = 1
    DROP_PREEMPTION = 2


def fit_network(dependencies: Dependencies, is_oversubscribed: bool = False) -> Network:
    """Estimate a run's own network from its quickest transfers.

    A transfer shows the latency only if it is the only one of its call, and that call was in
    progress from its start. Where ranks shared cores, such a call has lost its core, so those that
    found their data waiting are used too.
    """
    calls, every = dependencies.calls.records, dependencies.records
    drawn = np.random.default_rng(0).integers(len(every), size=_FITTED_TRANSFERS * bool(len(every)))
    links = np.unique(drawn)
    transfers, own = every[links], calls[every["row"][links]]
    kernel = _kernel(dependencies)
    # Without a latency, data starts to move as soon as its calls have been entered.
    starts = kernel.recorded_starts(transfers, Network().costs())
    seconds = own["left"] - np.maximum(starts, own["entered"])
    is_usable = (own["first_dependency"] == links) & (transfers["next"] < 0) & (seconds > 0)
    is_usable &= (transfers["flags"] == ON_NETWORK) & (transfers["steps"] > 0)
    is_usable &= own["role"] != Role.POLL
    if is_oversubscribed:  # A collective operation then always waits for a core.
        is_usable &= transfers["wait_kind"] != WAIT_KINDS.index("collective")

    is_small = is_usable & (transfers["size"] <= _SMALL_BYTES)
    is_small &= is_oversubscribed | (own["entered"] <= starts)
    # A collective operation takes all its steps only if a member is that far from the last one.
    is_small &= kernel.recorded_starts(transfers, Network(latency=1).costs()) >= starts
    latencies = _seconds_per_step(dependencies, transfers[is_small], seconds[is_small])
    has_enough = len(latencies) > min(_LEAST_SMALL_TRANSFERS, _LEAST_SMALL_FRACTION * len(links))
    latency = float(np.quantile(latencies, _QUICKEST)) if has_enough else None

    # Any large transfer was at least as fast as its end shows. That is close to its true rate only
    # if its call was in progress for most of that time.
    sizes, since_start = transfers["size"].astype(float), own["left"] - starts
    is_bound = (transfers["flags"] == ON_NETWORK) & (sizes >= _LARGE_BYTES) & (since_start > 0)
    is_large = is_bound & (transfers["steps"] > 0) & (own["role"] != Role.POLL)
    is_large &= (seconds > since_start / 2) & (is_usable | (not is_oversubscribed))
    if not is_large.any():
        return Network(latency)
    delays = kernel.recorded_starts(transfers, Network(latency).costs()) - starts
    delays += (latency or 0) * transfers["steps"]
    rates = sizes / np.maximum(since_start - delays, abs(since_start) / 2 + TICK_SECONDS)
    least_rates = sizes[is_bound] / since_start[is_bound]
    fitted = _quickest(rates[is_large], sizes[is_large]), _quickest(least_rates, sizes[is_bound])
    return Network(latency, max(fitted))


def _seconds_per_step(
    dependencies: Dependencies, transfers: NDArray[np.void], seconds: Floats
) -> Floats:
    """Return the latencies that some small transfers show, given their times.

    In a collective operation, only the member that returns last has waited for every step. That
    member is known if the operation is blocking, and has a call that needs all the others.
    """
    is_shared, left = transfers["origin"] < 0, dependencies.calls.records["left"]
    is_whole = is_shared & (transfers["row"] == transfers["posted"])
    whole = transfers[is_whole]
    last_returns = np.maximum.reduceat(
        left[dependencies.members[:-1]], dependencies.first_members[:-1]
    )
    of_operations = seconds[is_whole] + last_returns[~whole["origin"]] - left[whole["row"]]
    return np.append(
        seconds[~is_shared & (transfers["steps"] == 1)], of_operations / whole["steps"]
    )


def _quickest(rates: Floats, sizes: Floats) -> float:
    """Return the rate that the quickest of some transfers' bytes reached."""
    return float(np.quantile(rates, 1 - _QUICKEST, weights=sizes, method="inverted_cdf"))


def replay(
    dependencies: Dependencies,
    recorded: Network,
    network: Network,
    overhead: Overhead = Overhead.KEEP,
    work: NDArray[np.float32] | None = None,
) -> float:
    """Return the seconds that a run's span would take on another network.

    `recorded` is the run's own network, and what is unknown of it is taken from the new one. `work`
    has another length for each burst. The whole run is replayed, and the result is the longest time
    that any rank then spends in its part of the span.
    """
    calls, are_probes = dependencies.calls, None
    # On a shared core, scheduling decides which probe succeeds, so the replay decides it anew.
    if overhead == Overhead.DROP_PREEMPTION and work is not None:
        work, are_probes = work.copy(), np.isin(calls.names, _PROBES).astype(np.uint8)
    kernel = _kernel(dependencies, work, are_probes)
    assumed = recorded.completed_by(network)
    # Where ranks shared cores, a transfer that beat the fit shows only that the fit is too slow.
    trusts_fit = overhead != Overhead.DROP_PREEMPTION or network == recorded
    is_fitted = assumed == recorded and trusts_fit
    entered, ends = kernel.run(assumed.costs(), network.costs(), overhead, is_fitted)
    work = calls.records["work"] if work is None else work
    longest = 0.0
    for lane in calls.main_lanes:
        rows = slice(*calls.lanes[lane : lane + 2])
        edges = calls.span.edges[calls.ranks[lane]]
        moved = _replayed_times(edges, calls.records[rows], entered[rows], work[rows], ends[lane])
        longest = max(longest, float(np.diff(moved)[::2].sum()))
    return longest


def ideal_seconds(dependencies: Dependencies) -> float:
    """Return the seconds of a run's span on POP's ideal network, where MPI only ever waits."""
    return replay(dependencies, Network(), Network(), Overhead.DROP)


def _kernel(
    dependencies: Dependencies,
    work: NDArray[np.float32] | None = None,
    are_probes: NDArray[np.uint8] | None = None,
) -> Replay:
    calls, members = dependencies.calls, (dependencies.first_members, dependencies.members)
    stations = dependencies.stations[calls.ranks]
    records = calls.records, calls.lanes, dependencies.records
    return Replay(*records, *members, stations, work, are_probes)


def _replayed_times(
    times: Floats, calls: NDArray[np.void], entered: Floats, work: NDArray[np.float32], end: float
) -> Floats:
    """Return when a lane's replay reaches the points at which the recorded lane was at `times`.

    `entered` and `work` describe the replayed calls, and `end` is when the last of them returned.
    """
    rows = np.array([bisect_right(calls["left"], time, hi=len(calls) - 1) for time in times], int)
    own, next_rows = calls[rows], np.minimum(rows + 1, len(calls) - 1)
    left = np.where(rows + 1 < len(calls), entered[next_rows] - work[next_rows], end)
    with np.errstate(all="ignore"):
        of_call = np.nan_to_num((times - own["entered"]) / (own["left"] - own["entered"]))
        of_burst = np.nan_to_num((own["entered"] - times) / own["work"])
    of_call[times >= own["left"]] = 1
    in_call = entered[rows] + of_call.clip(0, 1) * (left - entered[rows])
    before_first_burst = np.maximum(calls[0]["entered"] - calls[0]["work"] - times, 0)
    return in_call - of_burst.clip(0, 1) * work[rows] - before_first_burst
