"""Correcting nodes' clocks, from messages whose true times are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from solvemeter.harness.assembly.clocks import correct_clocks
from solvemeter.harness.assembly.history import Process
from solvemeter.harness.interception.calls import CALL_NAMES
from solvemeter.harness.spool import events

SECONDS, NODES, LATENCY = 600, 4, 2e-6
OFFSETS, DRIFTS = np.array([0, 8e-4, -5e-4, 3e-4]), np.array([0, 2e-5, -1e-5, 0])


def read_on(nodes, times):
    """What the nodes' clocks read. Node 3 changes its rate halfway, as under NTP."""
    bend = (nodes == 3) * 1e-6 * np.maximum(times - SECONDS / 2, 0)
    return times + OFFSETS[nodes] + DRIFTS[nodes] * times + bend


def messages_between(sources, targets, random):
    sent = random.uniform(0, SECONDS, len(sources))
    # Most receives are late, or slow.
    delays = LATENCY + random.exponential(1e-3, len(sent)) * (random.random(len(sent)) < 0.7)
    ends = {
        "send_seconds": read_on(sources, sent),
        "receive_seconds": read_on(targets, sent + delays),
    }
    return ends | {"source": sources, "target": targets}


def barriers(count, random):
    operation, rank = np.divmod(np.arange(count * NODES), NODES)
    last = (operation + 0.5) * SECONDS / max(count, 1)
    entered = last - (rank != 2) * random.uniform(0, 0.1, len(rank))
    left = last + random.uniform(5e-6, 1e-5, len(rank)) + 4e-3 * (random.random(len(rank)) < 0.05)
    shares = {
        "operation": operation,
        "rank": rank,
        "bytes": 0 * rank,
        "burst": rank,
        "done_burst": rank,
    }
    shares |= {"start_seconds": read_on(rank, entered), "done_seconds": read_on(rank, left)}
    return shares | {"tag": np.full(len(rank), CALL_NAMES.index("MPI_Barrier"))}


def corrected(messages, shares, seconds=SECONDS):
    """Returns a function that reads a node's clock as corrected."""
    ranks = {node: Process() for node in range(NODES)}
    for node, process in ranks.items():
        process.add(events.Joined("", 0, 0, 0, 1, f"node{node}", [], "", ""))
        process.add(events.Left("", seconds * 10**9, 0))
    operations = len(shares["rank"]) // NODES
    correct_clocks(
        SimpleNamespace(operations=operations, rounds=lambda: [(messages, shares)]), ranks
    )
    return lambda nodes, readings: np.choose(
        nodes, [p.seconds(readings * 1e9) for p in ranks.values()]
    )


@pytest.mark.parametrize(("messages", "operations", "limit"), [(20_000, 0, 3e-6), (0, 3000, 2e-5)])
def test_offset_and_drift_are_removed(messages, operations, limit):
    random = np.random.default_rng(0)
    sources = random.integers(0, NODES, messages)
    targets = (sources + random.choice([-1, 1], messages)) % NODES
    clock = corrected(messages_between(sources, targets, random), barriers(operations, random))
    nodes, times = np.arange(400) % NODES, np.linspace(5, SECONDS - 5, 400)
    assert abs(clock(nodes, read_on(nodes, times)) - times).max() < limit


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_lose_their_cores_in_a_short_run_do_not_bend_true_clocks(seed):
    random, shares = np.random.default_rng(seed), barriers(10, np.random.default_rng(0))
    last, rank = 0.2 * (shares["operation"] + 1), shares["rank"]
    entered = last - (rank != 2) * random.uniform(0.05, 0.1, len(rank))
    left = last + 5e-5 + random.exponential(4e-3, len(rank)) * (random.random(len(rank)) < 0.6)
    shares |= {"start_seconds": entered, "done_seconds": left}
    clock = corrected(messages_between(rank[:0], rank[:0], random), shares, seconds=2)
    entries, returns = (clock(rank, times).reshape(-1, NODES) for times in (entered, left))
    assert (returns.min(axis=1) - entries.max(axis=1)).min() > -1e-4
    assert abs(np.diff(entries - entered.reshape(-1, NODES), axis=0)).max() < 0.2 * 5e-4


def test_messages_in_one_direction_arrive_after_they_were_sent():
    random = np.random.default_rng(0)
    sources = random.integers(0, NODES - 1, 5000)
    messages = messages_between(sources, sources + 1, random)
    clock = corrected(messages, barriers(0, random))
    delays = clock(sources + 1, messages["receive_seconds"]) - clock(
        sources, messages["send_seconds"]
    )
    assert (messages["receive_seconds"] - messages["send_seconds"]).min() < -1e-2
    assert delays.min() > -2e-5
