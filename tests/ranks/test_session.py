import mmap
import time

import numpy as np
import pytest
from mpi4py import MPI

from solvemeter import HarnessError, Session
from solvemeter.analysis.run_file import read_run


def recorded(comm, path):
    comm.Barrier()
    return read_run(path, None)


def test_bursts_end_at_calls_on_derived_communicators_and_requests(comm, shared_folder):
    with Session(shared_folder / "run.h5", comm) as session, session.phase("work"):
        part = session.comm.Split(0).Dup()
        time.sleep(0.05)
        request = part.Ibcast(np.zeros(100))
        MPI.Request.Waitall([request])

    bursts = recorded(comm, shared_folder / "run.h5").rows("bursts")
    mine = [row for row in bursts if (row["rank"], row["phase"]) == (comm.rank, "work")]
    calls = ["MPI_Comm_split", "MPI_Comm_dup", "MPI_Ibcast", "MPI_Waitall", "(phase end)"]
    assert [row["call"] for row in mine] == calls
    assert mine[2]["call_bytes"] == 800
    assert mine[2]["end_seconds"] - mine[2]["start_seconds"] >= 0.05 > 2 * mine[2]["cpu_seconds"]


def test_ranks_on_different_nodes_share_one_clock(comm, shared_folder, monkeypatch):
    monkeypatch.setenv("SOLVEMETER_NODE", f"node{comm.rank // 2}")
    with Session(shared_folder / "run.h5", comm) as session, session.phase("work"):
        time.sleep(0.05 * comm.rank)
        session.comm.Barrier()

    run = recorded(comm, shared_folder / "run.h5")
    assert len(run.provenance["hosts"]) == (comm.size + 1) // 2
    barriers = [
        row for row in run.rows("bursts") if (row["phase"], row["call"]) == ("work", "MPI_Barrier")
    ]
    last_entry = max(row["end_seconds"] for row in barriers)
    assert all(row["end_seconds"] + row["call_seconds"] > last_entry - 0.02 for row in barriers)


@pytest.mark.parametrize("source", ["papi", "perf"])
def test_counters_see_the_pages_that_a_burst_touches(comm, shared_folder, source):
    events = ["perf::PAGE-FAULTS", "NO_SUCH_EVENT"]
    with Session(shared_folder / "run.h5", comm, events=events, counter_source=source) as session:
        pages = mmap.mmap(-1, 1000 * mmap.PAGESIZE)
        with session.phase("touch"):
            pages[:: mmap.PAGESIZE] = bytes(1000)

    run = recorded(comm, shared_folder / "run.h5")
    reasons = {row["event"]: row["reason"] for row in run.rows("events")}
    if run.result["counter_source"] == "clocks":
        pytest.skip(reasons["perf::PAGE-FAULTS"])
    assert run.result["counter_source"] == source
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
