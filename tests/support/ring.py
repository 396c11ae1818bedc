"""A made-up trace of ranks in a ring, whose times and messages are known exactly.

In each step a rank computes, sends to the next rank, computes for `BRIEF` seconds, receives from
the rank before it, and joins an MPI_Allreduce. The last rank sends after `SLOW` seconds, and the
others after `FAST`. A send takes `BRIEF` seconds too.
"""

from pathlib import Path

import numpy as np

from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.result import PhaseRow, Provenance, SiteRow, TracedResult
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file

FAST, SLOW, BRIEF, STEP = 0.4, 0.7, 0.05, 1.0
WATTS = 50
CALLS = "MPI_Send", "MPI_Recv", "MPI_Allreduce"
PHASES = "first half", "second half"
#: The function that sends, with a name that HTML, JavaScript and matplotlib could each misread.
#: Its brackets do not match, so it is never shortened.
SENDER = "halo<std::pair<T, $x$>>::send</script><img src=x><!--"


def write_ring(path, ranks=3, steps=4, threads=0, **result):
    """Rank r sends 1000 (r + 1) bytes. OpenMP thread t works for FAST / (t + 1) in each step."""
    with create_run_file(Path(path)) as writer:
        for rank in range(ranks):
            _write_rank(writer, rank, ranks, steps, threads)
        functions = SENDER, "receive", "reduce", "sweep"
        sites = [SiteRow(name, "/src/ring.cpp", 10 * n) for n, name in enumerate(functions, 1)]
        writer.add_rows([SiteRow(), *sites])
        writer.append("communicators", {"size": [ranks], "members": [f"0-{ranks - 1}"]})
        writer.tables["ranks"].append_rows([{"rank": r, "node": "n"} for r in range(ranks)])
        half = steps // 2 * STEP
        bounds = zip(PHASES, (0.0, half), (half, steps * STEP), strict=True)
        writer.add_rows([PhaseRow(p, 0, a, b, WATTS * (b - a), True, False) for p, a, b in bounds])
        mean, most = (FAST * (ranks - 1) + SLOW) / ranks + BRIEF, SLOW + BRIEF
        known = {"load_balance": mean / most, "communication_efficiency": most / STEP}
        known |= dict.fromkeys(("parallel_efficiency", "mpi_parallel_efficiency"), mean / STEP)
        known |= {"seconds": steps * STEP, "energy_joules": WATTS * steps * STEP}
        known |= {"status": "completed", "exit_code": 0, "ranks": ranks, "energy_measured": True}
        configuration = TracedCommandConfig(command=("ring",))
        writer.add_records(configuration, Provenance(), TracedResult(**known | result))
    return Path(path)


def _write_rank(writer, rank, ranks, steps, threads):
    def sent(sender):
        return SLOW if sender == ranks - 1 else FAST

    def constant(count, **values):
        return {name: np.full(count, value) for name, value in values.items()}

    step, source = np.arange(steps), (rank - 1) % ranks
    received = max(sent(rank), sent(source)) + 2 * BRIEF
    entries = np.array([sent(rank), sent(rank) + 2 * BRIEF, received])
    returns = np.array([sent(rank) + BRIEF, received, STEP])
    offsets = STEP * step.repeat(3)
    bursts = constant(3 * steps, rank=np.int32(rank), thread=np.int16(0), call_bytes=0.0)
    bursts |= {
        "phase": named_codes(step.repeat(3) >= steps // 2, PHASES),
        "start_seconds": offsets + np.tile([0, *returns[:2]], steps),
        "end_seconds": offsets + np.tile(entries, steps),
        "call": named_codes(np.tile([0, 1, 2], steps), CALLS),
        "call_seconds": np.tile(returns - entries, steps),
        "site": np.tile(np.int32([1, 2, 3]), steps),
    }
    writer.append("bursts", bursts)
    rows, rows_of_source = 3 * (rank * steps + step), 3 * (source * steps + step)
    messages = constant(steps, source=source, target=rank, bytes=1000 * (source + 1))
    messages |= constant(steps, tag=0, communicator=0, synchronous=False, packed=False)
    messages |= {"send_seconds": STEP * step + sent(source)}
    messages |= {"receive_seconds": STEP * step + received}
    messages |= dict.fromkeys(("send_burst", "send_done_burst"), rows_of_source)
    messages |= dict.fromkeys(("receive_burst", "receive_done_burst"), rows + 1)
    writer.append("messages", messages)
    shares = constant(steps, rank=rank, communicator=0, root=-1, bytes=8, packed=False)
    shares |= {"operation": step, "call": named_codes(np.full(steps, 2), CALLS)}
    writer.append("collectives", shares | {"burst": rows + 2, "done_burst": rows + 2})
    for thread in range(threads):
        work = {"start_seconds": STEP * step, "end_seconds": STEP * step + FAST / (thread + 1)}
        writer.append("thread_work", constant(steps, rank=rank, thread=thread, site=4) | work)
