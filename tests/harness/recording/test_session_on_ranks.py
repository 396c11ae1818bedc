import array
import ctypes
import errno
import mmap
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

from solvemeter import HarnessError, Session
from solvemeter.harness.interception.library import interposer
from solvemeter.harness.recording.recorder import find_origin_ns
from solvemeter.harness.records.result import EventRow
from solvemeter.harness.spool import directory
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


def test_a_file_that_cannot_be_written_is_saved_elsewhere_with_every_ranks_bursts(
    comm, shared_folder, monkeypatch
):
    (gone := shared_folder / "gone").mkdir(exist_ok=True)
    monkeypatch.chdir(shared_folder)
    comm.Barrier()
    with pytest.raises(OSError, match="saved as") as error, Session(gone / "run.h5", comm):
        for _ in range(3000):
            MPI.COMM_SELF.Barrier()
        comm.allreduce(0)  # The folder is not removed while a rank makes its files in it.
        if comm.rank == 0:
            shutil.rmtree(gone)
    bursts = recorded(comm, Path(str(error.value).split()[-1])).tables["bursts"]
    assert (bursts["call"][bursts["rank"] == comm.rank] == "MPI_Barrier").sum() == 3000


def test_bursts_are_kept_if_their_file_is_deleted_just_as_recording_starts(
    first_ranks, shared_folder, monkeypatch
):
    start = interposer().solvemeter_start

    def start_and_delete(*arguments):
        code = start(*arguments)
        for path in shared_folder.glob("*/*.bursts"):
            path.unlink()
        return code

    with first_ranks(1) as alone:
        monkeypatch.setattr(interposer(), "solvemeter_start", start_and_delete)
        with Session(shared_folder / "run.h5", alone):
            MPI.COMM_SELF.Barrier()
        bursts = recorded(alone, shared_folder / "run.h5").tables["bursts"]
    assert (bursts["call"] == "MPI_Barrier").sum() == 1


def test_nodes_whose_clocks_are_hours_apart_find_one_origin(comm, monkeypatch):
    true_ns, node = time.monotonic_ns, comm.rank // 2
    offset_ns = (-1) ** node * node * 3600 * 10**9
    monkeypatch.setattr(time, "monotonic_ns", lambda: true_ns() + offset_ns)
    own_guess_ns = 5 * 10**9 * (1 + comm.rank)
    origin_ns = find_origin_ns(comm, comm.allgather(f"node{node}"), own_guess_ns)
    assert origin_ns - offset_ns == pytest.approx(5 * 10**9, abs=5 * 10**7)


@pytest.mark.parametrize("source", ["papi", "perf"])
def test_counters_see_the_pages_that_all_threads_touch_in_a_burst(comm, shared_folder, source):
    events = ["perf::PAGE-FAULTS", "NO_SUCH_EVENT"]
    pages = [mmap.mmap(-1, 1000 * mmap.PAGESIZE) for _ in range(3)]

    def touch():
        pages.pop()[:: mmap.PAGESIZE] = bytes(1000)

    with ThreadPoolExecutor(1) as older, ThreadPoolExecutor(1) as younger:
        older.submit(int).result()
        options = {"events": events, "counter_source": source}
        with Session(shared_folder / "run.h5", comm, **options) as session, session.phase("touch"):
            touch()
            older.submit(touch).result()
            younger.submit(touch).result()
            younger.shutdown()

    run = recorded(comm, shared_folder / "run.h5")
    reasons = {row.event: row.reason for row in run.rows(EventRow)}
    if run.result.counter_source == "clocks":
        pytest.skip(reasons["perf::PAGE-FAULTS"])
    assert run.result.counter_source == source
    assert reasons["NO_SUCH_EVENT"]
    bursts = run.tables["bursts"]
    assert "NO_SUCH_EVENT" not in bursts
    assert bursts["perf::PAGE-FAULTS"][bursts["phase"] == "touch"] == pytest.approx(
        [3000] * comm.size, abs=100
    )


def test_an_existing_file_is_refused_on_every_rank(comm, shared_folder):
    (shared_folder / "run.h5").touch()
    with pytest.raises(HarnessError, match="force=True"), Session(shared_folder / "run.h5", comm):
        pass


def calls_in(comm, path):
    """This rank's calls, with their bytes."""
    bursts = recorded(comm, path).tables["bursts"]
    mine = (bursts["rank"] == comm.rank) & (bursts["calls"] > 0)
    return list(zip(bursts["call"][mine], bursts["call_bytes"][mine], strict=True))


def test_no_way_of_calling_through_mpi4py_is_missed(comm, shared_folder):
    alone, numbers = MPI.COMM_SELF, np.zeros(100)
    with Session(shared_folder / "run.h5", comm):
        alone.Bcast([numbers, 10, MPI.DOUBLE])
        comm.Bcast(array.array("i", range(7)))
        comm.Allreduce(recvbuf=numbers[:3], sendbuf=numbers[3:6])
        copy, request = alone.Idup()
        request.Wait()
        request = copy.Isend(numbers[:2], 0)
        MPI.Message.Probe(copy).Recv(numbers[50:])
        request.Get_status()
        request.Wait()
        file = MPI.File.Open(alone, f"own{comm.rank}", MPI.MODE_CREATE | MPI.MODE_WRONLY)
        file.Set_size(10)
        file.Close()
    assert calls_in(comm, shared_folder / "run.h5") == [
        *[("MPI_Bcast", 80), ("MPI_Bcast", 28), ("MPI_Allreduce", 24), ("MPI_Comm_idup", 0)],
        *[("MPI_Wait", 0), ("MPI_Isend", 16), ("MPI_Mprobe", 0), ("MPI_Mrecv", 16)],
        *[("MPI_Request_get_status", 0), ("MPI_Wait", 0), ("MPI_File_open", 0)],
        *[("MPI_File_set_size", 0), ("MPI_File_close", 0)],
    ]


def test_pickled_objects_have_the_bytes_that_they_became(comm, shared_folder):
    with Session(shared_folder / "run.h5", comm):
        request = pkl5.Intracomm(MPI.COMM_SELF).isend(np.zeros(100_000), 0)
        pkl5.Intracomm(MPI.COMM_SELF).recv()
        request.wait()
    calls = calls_in(comm, shared_folder / "run.h5")
    sent, received = (
        sum(size for name, size in calls if word in name.lower()) for word in ("send", "recv")
    )
    assert 800_000 < sent == received < 801_000


def test_calls_from_a_library_that_is_loaded_inside_the_block_are_seen(comm, shared_folder):
    handle = ctypes.c_void_p(MPI.COMM_SELF.handle)
    with Session(shared_folder / "run.h5", comm):
        ctypes.CDLL(MPI.__file__).MPI_Barrier(handle)
    assert calls_in(comm, shared_folder / "run.h5") == [("MPI_Barrier", 0)]


def test_a_request_from_before_the_block_has_unknown_bytes(comm, shared_folder):
    request = comm.Send_init(np.zeros(5), MPI.PROC_NULL)
    with Session(shared_folder / "run.h5", comm):
        request.Start()
    request.Wait()
    request.Free()
    ((name, size),) = calls_in(comm, shared_folder / "run.h5")
    assert (name, np.isnan(size)) == ("MPI_Start", True)


def test_a_host_that_does_not_see_the_spool_has_all_of_its_record_in_the_file(
    comm, shared_folder, monkeypatch
):
    if comm.rank:
        monkeypatch.setenv("SOLVEMETER_NODE", "apart")
        monkeypatch.setattr(directory, "spool_of", lambda *_: Path("/proc/absent"))
    meter = "printf 'node 100 W'"
    with (
        Session(shared_folder / "run.h5", comm, meter_command=meter) as session,
        session.phase("work"),
    ):
        for _ in range(6000):
            MPI.COMM_SELF.Barrier()
    run = recorded(comm, shared_folder / "run.h5")
    assert (run.tables["bursts"]["phase"] == "work").sum() == 6001 * comm.size
    assert run.result.mean_power_watts == pytest.approx(100 * min(comm.size, 2))
    assert run.result.parallel_efficiency > 0


def test_names_too_long_for_hdf5_cost_only_the_labels_of_the_later_bursts(comm, shared_folder):
    names = [f"{number:080d}" for number in range(900)]
    with Session(shared_folder / "run.h5", comm) as session:
        for name in names:
            session.enter_phase(name)
            session.enter_part(name)
    run = recorded(comm, shared_folder / "run.h5")
    assert run.tables["phases"]["phase"][1:].tolist() == names
    assert {names[0], "(further phases)"} < set(run.tables["bursts"]["phase"])
    assert {names[0], "(further parts)"} < set(run.tables["bursts"]["part"])


def test_bursts_that_cannot_be_written_cost_the_efficiency_and_nothing_else(
    comm, shared_folder, monkeypatch
):
    monkeypatch.setattr(interposer(), "solvemeter_start", lambda *_: errno.ENOSPC)
    with Session(shared_folder / "run.h5", comm) as session, session.phase("work"):
        comm.Barrier()
    result = recorded(comm, shared_folder / "run.h5").result
    assert (result.status, result.bursts, result.parallel_efficiency) == ("completed", 0, None)
    assert any("could not be written" in note for note in result.notes)


def test_one_name_stands_for_a_list_and_a_wrong_type_is_refused(comm, shared_folder):
    path = shared_folder / "run.h5"
    with Session(path, comm, events="PAPI_TOT_INS", meters="rapl", sample_seconds=np.float32(0.5)):
        pass
    options = recorded(comm, path).configuration
    assert (options.events, options.meters, options.sample_seconds) == (
        ("PAPI_TOT_INS",),
        ("rapl",),
        0.5,
    )
    for wrong in ("often", None):
        with pytest.raises(HarnessError, match="sample_seconds"):
            Session(path, comm, sample_seconds=wrong)
