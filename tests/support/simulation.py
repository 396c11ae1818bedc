"""A naive simulator of MPI programs, which writes run files whose truth is known.

A program is a list of steps for each rank. A step is (work seconds, line, call, *arguments):
`Send target bytes`, `Recv source`, `Allreduce`, `Bcast root`, or any other call with its seconds.
"""

import math
from collections import Counter
from pathlib import Path

import numpy as np

from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.interception.calls import CALL_NAMES
from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.result import PhaseRow, Provenance, SiteRow, TracedResult
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file

START, WATTS, EAGER_BYTES = 1.0, 100, 65536


def _partners(program):
    """Maps each (rank, step) to the steps of other ranks that belong to the same transfer."""
    groups = {}
    for rank, steps in enumerate(program):
        seen = Counter()
        for number, (_, _, call, *arguments) in enumerate(steps):
            peer = arguments[0] if arguments else None
            key = {"Send": (rank, peer), "Recv": (peer, rank)}.get(call)
            if key := "all" if call in ("Allreduce", "Bcast") else key:
                groups.setdefault((key, seen[key, call == "Send"]), []).append((rank, number))
                seen[key, call == "Send"] += 1
    return {step: group for group in groups.values() for step in group}


def simulate(program, latency=0.0, bandwidth=math.inf):
    """Returns when each rank enters and leaves each call, by iterating until nothing changes."""
    partners, steps = _partners(program), math.ceil(math.log2(len(program)))
    times = [np.zeros((len(each), 2)) for each in program]
    while True:
        before = [each.copy() for each in times]
        for rank, own in enumerate(program):
            now = START
            for number, (work, _, call, *arguments) in enumerate(own):
                times[rank][number, 0] = now = now + work
                entered = {r: times[r][n, 0] for r, n in partners.get((rank, number), ())}
                if call in ("Send", "Recv"):
                    sender = rank if call == "Send" else arguments[0]
                    size = program[sender][dict(partners[rank, number])[sender]][4]
                    if size > EAGER_BYTES:  # A request and its answer go before the data.
                        answered = max(entered[sender] + latency, *entered.values()) + latency
                        now = answered + size / bandwidth + latency * (call == "Recv")
                    elif call == "Recv":
                        now = max(now, entered[sender] + latency + size / bandwidth)
                elif call == "Allreduce":
                    *others, last = sorted(entered, key=entered.get)
                    arrivals = [entered[other] + steps * latency for other in others]
                    now = max([entered[last] + (rank ^ last).bit_count() * latency, *arrivals])
                elif call == "Bcast" and rank != arguments[0]:
                    now = max(now, entered[arguments[0]] + steps * latency)
                elif call != "Bcast":
                    now += sum(arguments)
                times[rank][number, 1] = now
        if all(np.array_equal(*pair) for pair in zip(before, times, strict=True)):
            return times


def seconds_of(program, *network):
    return np.concatenate(simulate(program, *network)).max() - START


def write_run(program, *network, path="t.h5", nodes=None, phase_of=None, cpu_share=1, **result):
    """Simulates a program, and writes its run. `phase_of` maps some lines to their phases.

    `ends` has the rows that start and complete the send and the receive of further messages.
    `counts` has the events of each counter in a second of computation. `samples` has the row of
    the burst and the line of each sample of the code, which stands for 10 ms.
    """
    ends, counts = result.pop("ends", []), result.pop("counts", {})
    sampled, sampled_lines = np.array(result.pop("samples", []), int).reshape(-1, 2).T
    program = [[*steps, (0, 0, "Finalize")] for steps in program]
    times, partners = simulate(program, *network), _partners(program)
    firsts = np.cumsum([0, *map(len, program)])
    steps = [step for each in program for step in each]
    ranks = np.repeat(range(len(program)), np.diff(firsts))
    (entered, left), work = np.concatenate(times).T, np.array([step[0] for step in steps], float)
    calls = named_codes(np.array([CALL_NAMES.index(f"MPI_{s[2]}") for s in steps]), CALL_NAMES)
    phases = [(phase_of or {}).get(step[1], "main") for step in steps]
    names, end = sorted(set(phases)), left.max()
    with create_run_file(Path(path)) as writer:
        bursts = {"rank": ranks, "thread": 0 * ranks, "call": calls, "call_seconds": left - entered}
        bursts |= {"phase": named_codes(np.searchsorted(names, phases), names)}
        bursts |= {"start_seconds": entered - work, "end_seconds": entered}
        bursts |= {"cpu_seconds": cpu_share * work, "site": np.array([s[1] for s in steps])}
        writer.append("bursts", bursts | {name: rate * work for name, rate in counts.items()})
        lines = range(1, max(*bursts["site"], *sampled_lines, 0) + 1)
        writer.add_rows([SiteRow(), *(SiteRow("main", "app.c", line, "/app") for line in lines)])
        if len(sampled):
            samples = {"rank": ranks[sampled], "thread": 0 * sampled, "site": sampled_lines}
            samples |= {"time_seconds": (entered - work / 2)[sampled]}
            writer.append("code_samples", samples | {"seconds": np.full(len(sampled), 0.01)})
        writer.add_rows([PhaseRow("main", 0, START, end, WATTS * (end - START), True, False)])
        hosts = nodes or ["a"] * len(program)
        writer.append("ranks", {"rank": range(len(program)), "node": list(hosts)})
        writer.append(
            "communicators", {"size": [len(program)], "members": [f"0-{len(program) - 1}"]}
        )
        groups = {tuple(firsts[r] + n for r, n in group) for group in partners.values()}
        _write_transfers(writer, sorted(groups), steps, ranks, calls, entered, left, ends)
        io = np.bincount(ranks, (left - entered) * ["File" in step[2] for step in steps])
        if result.setdefault("status", "completed") == "completed":
            result |= pop_efficiencies(np.bincount(ranks, work).tolist(), end - START, io.tolist())
        result = TracedResult(exit_code=0, ranks=len(program), bursts=len(steps), **result)
        writer.add_records(TracedCommandConfig(command=("app",)), Provenance(), result)
    return Path(path)


def _write_transfers(writer, groups, steps, ranks, calls, entered, left, ends):
    pairs = [g for g in groups if steps[g[0]][2] in ("Send", "Recv")]
    pairs = [sorted(pair, key=lambda row: steps[row][2] != "Send") for pair in pairs]
    rows = [(send, send, receive, receive) for send, receive in pairs] + ends
    sends, sent, receives, received = np.array(rows, int).reshape(-1, 4).T
    sizes = [steps[send][4] for send, _ in pairs] + [10**6] * len(ends)
    messages = {"source": ranks[sends], "target": ranks[receives], "tag": 0 * sends}
    messages |= {"communicator": 0 * sends, "bytes": np.array(sizes, int)}
    messages |= {"send_seconds": entered[sends], "receive_seconds": left[received]}
    messages |= {"send_burst": sends, "send_done_burst": sent, "synchronous": sends < 0}
    messages |= {"receive_burst": receives, "receive_done_burst": received, "packed": sends < 0}
    writer.append("messages", messages)

    operations = [g for g in groups if steps[g[0]][2] in ("Allreduce", "Bcast")]
    rows = np.array(operations, int).ravel()
    shares = {"operation": np.arange(len(rows)) // (ranks.max() + 1), "rank": ranks[rows]}
    shares |= {"communicator": 0 * rows, "call": calls[rows], "bytes": 0 * rows, "packed": rows < 0}
    shares |= {"root": np.array([(*steps[row][3:], -1)[0] for row in rows])}
    writer.append("collectives", shares | {"burst": rows, "done_burst": rows})
