"""Correcting the offset and the drift of the nodes' clocks, from the run's own communication.

Three kinds of evidence relate two nodes' clocks. The quickest messages in the two directions took
equally long. The ranks leave a barrier or a small all-reduce at nearly the same time. And no
message arrives before it was sent, nor does a rank leave such an operation before all have come.
Each node gets the piecewise linear correction that fits these best, by least squares. The node of
the first rank keeps its clock.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.history import Process
from solvemeter.harness.assembly.matching import Matching
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import CALL_NAMES
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of

Nodes = NDArray[np.intp]

_BARRIER, _ALLREDUCE = map(CALL_NAMES.index, ("MPI_Barrier", "MPI_Allreduce"))
_SMALL_BYTES, _SAMPLED_OPERATIONS = 1024, 1000
# The quickest message between two nodes is kept for each of this many windows of the run.
_WINDOWS = 256
# A correction has a linear piece for each so many seconds, up to the given number.
_PIECE_SECONDS, _MAX_PIECES = 30, 16
# The likely errors of: the first alignment, a constant rate over one piece, the moments at which
# ranks leave a collective operation, and anything at all.
_ALIGNMENT_SECONDS, _BEND_SECONDS, _LEAVING_SECONDS, _LEAST_SECONDS = 1e-2, 1e-4, 2e-5, 1e-6
# The likely difference between two clocks' rates. A short run cannot show it by itself.
_DRIFT = 5e-5
_FITS = 24


def correct_clocks(matching: Matching, ranks: Mapping[int, Process]) -> None:
    """Give each process on another node than the first rank's the correction of its clock."""
    names = list(dict.fromkeys(process.joined.node for process in ranks.values()))
    if len(names) == 1:
        return
    numbers, node_of = (
        {name: node for node, name in enumerate(names)},
        np.zeros(max(ranks) + 1, int),
    )
    node_of[list(ranks)] = [numbers[process.joined.node] for process in ranks.values()]
    times = [each.seconds(time_ns) for each in ranks.values() for time_ns, _ in each.clocked()]
    first, last, quickest, meetings = min(times), max(times), list[Table](), list[Table]()
    for messages, shares in matching.rounds():
        last = np.nanmax(messages["send_seconds"], initial=last)
        quickest = [_quickest(joined([*quickest, _delays(messages, node_of)]), first, last)]
        is_sampled = shares["operation"] % (1 + matching.operations // _SAMPLED_OPERATIONS) == 0
        is_small = (shares["bytes"] > 0) & (shares["bytes"] <= _SMALL_BYTES)
        is_brief = (shares["tag"] == _BARRIER) | (shares["tag"] == _ALLREDUCE) & is_small
        is_blocking = (shares["burst"] == shares["done_burst"]) & (shares["done_seconds"] > 0)
        meetings.append(rows_of(shares, is_sampled & is_brief & is_blocking))
    if not quickest:
        return
    last = np.max(joined(meetings)["done_seconds"], initial=last)
    pieces = int(np.clip((last - first) / _PIECE_SECONDS, 1, _MAX_PIECES))
    knots = np.linspace(first, last, pieces + 1)
    together, releases = _leaving_together(joined(meetings), node_of)
    evidence = joined([_round_trips(quickest[0], first, last), together])
    leads = _fit(evidence, joined([quickest[0], releases]), knots, len(names))
    for rank, process in ranks.items():
        if node_of[rank]:
            process.clock_leads = knots, leads[node_of[rank]]


def _delays(messages: Table, node_of: Nodes) -> Table:
    """Return the nodes, the time and the apparent delay of each message between two nodes."""
    delays = {
        "source": node_of[messages["source"]],
        "target": node_of[messages["target"]],
        "time": messages["send_seconds"],
        "delay": messages["receive_seconds"] - messages["send_seconds"],
    }
    return rows_of(delays, (delays["source"] != delays["target"]) & np.isfinite(delays["delay"]))


def _slots(delays: Table, first: float, last: float) -> NDArray[np.int64]:
    """Number each message by its pair of nodes, its window and, in the last bit, its direction."""
    source, target = delays["source"], delays["target"]
    window = np.clip((delays["time"] - first) / (last - first) * _WINDOWS, 0, _WINDOWS - 1)
    pair = np.minimum(source, target) << 24 | np.maximum(source, target)
    return 2 * (pair * _WINDOWS + window.astype(np.int64)) + (source > target)


def _quickest(delays: Table, first: float, last: float) -> Table:
    """Return the quickest message in each window and direction, in the order of `_slots`."""
    slots = _slots(delays, first, last)
    order = np.lexsort((delays["delay"], slots))
    return rows_of(delays, order[np.diff(slots[order], prepend=-1) != 0])


def _evidence(ahead: Nodes, behind: Nodes, time: Floats, lead: Floats, error: Floats) -> Table:
    """Return a table of observations that one node's clock was `lead` seconds ahead of another."""
    return {"ahead": ahead, "behind": behind, "time": time, "lead": lead, "error": error}


def _round_trips(delays: Table, first: float, last: float) -> Table:
    """Return the evidence of the windows in which messages went both ways between two nodes."""
    delays = _quickest(delays, first, last)
    places = np.flatnonzero(np.diff(_slots(delays, first, last) // 2) == 0)
    out, back = rows_of(delays, places), rows_of(delays, places + 1)
    time, lead = (out["time"] + back["time"]) / 2, (out["delay"] - back["delay"]) / 2
    error = abs(out["delay"] + back["delay"]) / 2
    return _evidence(out["target"], out["source"], time, lead, error)


def _leaving_together(shares: Table, node_of: Nodes) -> tuple[Table, Table]:
    """Return the evidence of the times at which each node first left some collective operations.

    The second table has the delays from each operation's last entry to those times, as if they were
    those of messages.
    """
    nodes, left = node_of[shares["rank"]], shares["done_seconds"]
    operations = np.unique(shares["operation"], return_inverse=True)[1]
    # The rank that came last spent the least time in the operation, which is about what it costs.
    cost = np.full(len(operations), np.inf)
    np.minimum.at(cost, operations, left - shares["start_seconds"])
    order = np.lexsort((left, nodes, operations))
    order = order[np.diff(operations[order] << 24 | nodes[order], prepend=-1) != 0]
    by_entry = np.lexsort((-shares["start_seconds"], operations))
    latest = by_entry[np.searchsorted(operations[by_entry], operations[order])]
    releases = {"source": shares["rank"][latest], "send_seconds": shares["start_seconds"][latest]}
    releases |= {"target": shares["rank"][order], "receive_seconds": left[order]}

    reference = order[np.searchsorted(operations[order], operations[order])]
    order, reference = order[order != reference], reference[order != reference]
    lead, error = left[order] - left[reference], _LEAVING_SECONDS + cost[operations[order]]
    evidence = _evidence(nodes[order], nodes[reference], left[order], lead, error)
    return evidence, _delays(releases, node_of)


def _fit(evidence: Table, delays: Table, knots: Floats, nodes: int) -> Floats:
    """Return how far each node's clock is ahead of the first node's, at each of the `knots`.

    The fit is repeated. Each time, evidence that disagrees with it loses weight, and a message that
    would still arrive before it was sent becomes evidence that it took no time, until the fit no
    longer needs it.
    """
    from scipy import sparse  # It is slow to import, and a run on one node does not need it.
    from scipy.sparse.linalg import spsolve

    def lead_of(node: Nodes, time: Floats) -> sparse.csr_array:
        """Return the matrix that interpolates nodes' leads at given times between the knots."""
        place = np.interp(time, knots, np.arange(len(knots)))
        left = np.minimum(place.astype(int), len(knots) - 2)
        rows, columns = np.arange(len(time)), node * len(knots) + left
        shares = np.append(1 - (place - left), place - left)
        entries = shares, (np.tile(rows, 2), np.append(columns, columns + 1))
        return sparse.csr_array(entries, (len(time), nodes * len(knots)))[:, len(knots) :]

    time = evidence["time"]
    observed = lead_of(evidence["ahead"], time) - lead_of(evidence["behind"], time)
    sent = lead_of(delays["target"], delays["time"]) - lead_of(delays["source"], delays["time"])
    identity = np.eye(len(knots))
    bends = np.diff(identity, 2, axis=0) / _BEND_SECONDS
    rates = np.diff(identity, axis=0) / (_DRIFT * np.diff(knots)[:, None])
    of_node = identity / _ALIGNMENT_SECONDS**2 + bends.T @ bends + rates.T @ rates
    prior = sparse.kron(sparse.eye_array(nodes - 1), of_node)

    misfit, is_too_early = np.zeros(len(time)), np.zeros(len(delays["delay"]), bool)
    for _ in range(_FITS):
        matrix = sparse.vstack([observed, sent[is_too_early]])
        wanted = np.append(evidence["lead"], delays["delay"][is_too_early] - _LEAST_SECONDS)
        errors = np.append(np.hypot(evidence["error"], misfit), np.zeros(is_too_early.sum()))
        weighted = matrix.T * (errors + _LEAST_SECONDS) ** -2
        leads = spsolve((prior + weighted @ matrix).tocsc(), weighted @ wanted)
        misfit = observed @ leads - evidence["lead"]
        corrected = delays["delay"] - sent @ leads
        is_too_early = is_too_early & (corrected <= _LEAST_SECONDS) | _worst(corrected, delays)
    return np.append(np.zeros(len(knots)), leads).reshape(nodes, -1)


def _worst(corrected: Floats, delays: Table) -> NDArray[np.bool_]:
    """Mark, for each node, the message that arrives there earliest before it was sent, if any."""
    least = np.zeros(delays["target"].max(initial=0) + 1)
    np.minimum.at(least, delays["target"], corrected)
    return (corrected < 0) & (corrected == least[delays["target"]])
