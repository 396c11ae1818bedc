import mmap
import time

import numpy as np
import pytest
from mpi4py import MPI

from solvemeter import HarnessError, Session
from solvemeter.harness.recording.clock import find_origin_ns
from solvemeter.harness.storage.rows import EventRow
from solvemeter.harness.storage.run_file import TABLES, read_run


def recorded(comm, path):
    comm.Barrier()
    return read_run(path, TABLES)


def test_bursts_end_at_calls_on_derived_communicators_and_requests(comm, shared_folder):
    with Session(shared_folder / "run.h5", comm) as session, session.phase("work"):
        part = session.comm.Split(0).Dup()
        time.sleep(0.05)
        request = part.Ibcast(np.zeros(100))
        MPI.Request.Waitall([request])

    bursts = recorded(comm, shared_folder / "run.h5").tables["bursts"]
    is_mine = (bursts["rank"] == comm.rank) & (bursts["phase"] == "work")
    mine = {name: column[is_mine] for name, column in bursts.items()}
    calls = ["MPI_Comm_split", "MPI_Comm_dup", "MPI_Ibcast", "MPI_Waitall", "(phase end)"]
    assert (mine["call"].tolist(), mine["call_bytes"][2]) == (calls, 800)
    assert mine["end_seconds"][2] - mine["start_seconds"][2] >= 0.05 > 2 * mine["cpu_seconds"][2]


def test_nodes_whose_clocks_are_hours_apart_find_one_origin(comm, monkeypatch):
    true_ns, node = time.monotonic_ns, comm.rank // 2
    offset_ns = (-1) ** node * node * 3600 * 10**9
    monkeypatch.setattr(time, "monotonic_ns", lambda: true_ns() + offset_ns)
    own_guess_ns = 5 * 10**9 * (1 + comm.rank)
    origin_ns = find_origin_ns(comm, comm.allgather(f"node{node}"), own_guess_ns)
    assert origin_ns - offset_ns == pytest.approx(5 * 10**9, abs=5 * 10**7)


@pytest.mark.parametrize("source", ["papi", "perf"])
def test_counters_see_the_pages_that_a_burst_touches(comm, shared_folder, source):
    events = ["perf::PAGE-FAULTS", "NO_SUCH_EVENT"]
    with Session(shared_folder / "run.h5", comm, events=events, counter_source=source) as session:
        pages = mmap.mmap(-1, 1000 * mmap.PAGESIZE)
        with session.phase("touch"):
            pages[:: mmap.PAGESIZE] = bytes(1000)

    run = recorded(comm, shared_folder / "run.h5")
    reasons = {row.event: row.reason for row in run.rows(EventRow)}
    if run.result.counter_source == "clocks":
        pytest.skip(reasons["perf::PAGE-FAULTS"])
    assert run.result.counter_source == source
    assert reasons["NO_SUCH_EVENT"]
    bursts = run.tables["bursts"]
    assert "NO_SUCH_EVENT" not in bursts
    assert bursts["perf::PAGE-FAULTS"][bursts["phase"] == "touch"] == pytest.approx(
        [1000] * comm.size, abs=30
    )


def test_an_existing_file_is_refused_on_every_rank(comm, shared_folder):
    (shared_folder / "run.h5").touch()
    with pytest.raises(HarnessError, match="force=True"), Session(shared_folder / "run.h5", comm):
        pass
