"""The messages and the waits of real programs, against what the programs themselves say."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.storage.run_file import TABLES, read_run

from benchmarks.figures.truth import errors_in_points
from support.commands import ROOT, SOLVEMETER, execute, result_of, solvemeter
from support.programs import AS_ROOT, DEBIAN_MPIS, OWN_MPI, PROGRAMS

MELT = Path("/usr/share/lammps/examples/melt/in.melt")


def printed_by(mpi, ranks, *command):
    return solvemeter("trace -o t.h5 --", *mpi.launcher(ranks), *command, env=AS_ROOT).stdout


def routes():
    return [tuple(route.values()) for route in result_of("show t.h5")["messages"]]


def assert_all_matched():
    tables = read_run(Path("t.h5"), TABLES).tables
    bursts, messages, shares = (tables[name] for name in ("bursts", "messages", "collectives"))
    for end, rank in (("send", "source"), ("receive", "target")):
        started, done = messages[f"{end}_burst"], messages[f"{end}_done_burst"]
        assert ((started >= 0) & (started <= done)).all()
        assert (bursts["rank"][started] == messages[rank]).all()
    assert (messages["send_seconds"] < messages["receive_seconds"]).all()
    posted = messages["receive_burst"]
    has_size = np.isin(bursts["call"][posted], ["MPI_Recv", "MPI_Irecv"])
    assert (bursts["call_bytes"][posted] == messages["bytes"])[has_size].all()

    _, first, operation, members = np.unique(shares["operation"], True, True, True)
    assert (members == tables["communicators"]["size"][shares["communicator"][first]]).all()
    assert (shares["call"] == shares["call"][first][operation]).all()
    assert (bursts["rank"][shares["done_burst"]] == shares["rank"]).all()
    return tables


@pytest.mark.parametrize(
    ("mpi", "messages"),
    [(OWN_MPI, 80_000), *(pytest.param(m, 800, marks=pytest.mark.slow) for m in DEBIAN_MPIS)],
    ids=str,
)
def test_each_receive_is_matched_with_its_own_send(mpi, messages):
    printed = printed_by(mpi, 3, mpi.build(PROGRAMS / "traffic.c"), messages)
    assert routes() == sorted(tuple(map(int, line.split())) for line in printed.splitlines())
    tables = assert_all_matched()
    members = sorted(tables["communicators"]["members"])
    assert members == ["0", *["0-2"] * 4, "0|1-2", "1-2", "2,1,0"]
    assert set(tables["collectives"]["root"]) == {-1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("mpi", [OWN_MPI, DEBIAN_MPIS[1]], ids=str)
def test_every_family_of_calls_is_matched(mpi):
    printed_by(mpi, 3, mpi.build(PROGRAMS / "every_call.c"))
    shares = assert_all_matched()["collectives"]
    is_root = (shares["call"] == "MPI_Gatherv") & (shares["rank"] == shares["root"])
    # Rank r contributes r + 1 integers.
    assert (shares["own_bytes"][is_root] == 4 * (shares["rank"][is_root] + 1)).all()
    assert is_root.any()


@pytest.fixture(scope="module")
def waits(tmp_path_factory):
    source = ROOT / "benchmarks/figures/programs/waits.c"
    return OWN_MPI.build(source, "-g", "-O1", folder=tmp_path_factory.mktemp("waits"))


@pytest.mark.parametrize(("pattern", "ranks"), [("late_sender", 2), ("chain", 3), ("imbalance", 2)])
def test_waits_and_efficiencies_are_those_that_the_program_measures(waits, pattern, ranks):
    truths = list(map(json.loads, printed_by(OWN_MPI, ranks, waits, pattern, 0.03).splitlines()))
    errors = errors_in_points(result_of("show t.h5"), truths)
    assert errors == pytest.approx(dict.fromkeys(errors, 0), abs=3)


@pytest.mark.slow
def test_a_lower_latency_does_not_speed_up_large_nonblocking_exchanges():
    program = """
from mpi4py import MPI
comm, out, into = MPI.COMM_WORLD, bytearray(10**7), bytearray(10**7)
for _ in range(20): comm.Barrier()
for _ in range(40):
    MPI.Request.Waitall([comm.Irecv(into, 1 - comm.rank), comm.Isend(out, 1 - comm.rank)])
"""
    printed_by(OWN_MPI, 2, sys.executable, "-c", program)
    same, quicker = (result_of(f"predict time t.h5 {words}") for words in ("", "--latency 0"))
    assert same["recorded_bandwidth_bytes_per_second"]
    assert quicker["seconds"] > 0.6 * same["seconds"]


@pytest.mark.slow
@pytest.mark.alone
def test_a_replay_gives_the_time_of_large_messages_over_a_real_link():
    folder, mpi = ROOT / "benchmarks/figures/programs", DEBIAN_MPIS[0]
    link = "unshare", "--net", folder / "slow_link.sh", mpi.build(folder / "slow_link.c")
    if execute(*link, 0, "true").returncode:
        pytest.skip("this user may not make a network device")
    trace = *SOLVEMETER, "trace", "--force", "-o", "t.h5", "--", *mpi.launcher(2)
    program, results = mpi.build(folder / "ping_pong.c", "-DTRIPS=10"), []
    for delay in (0, 0.02):
        assert execute(*link, delay, *trace, program, env=AS_ROOT).returncode == 0
        results.append(result_of("predict time t.h5 --latency 0.02"))
    # Without their handshakes, the messages would take half as long.
    assert results[0]["seconds"] == pytest.approx(results[1]["recorded_seconds"], rel=0.2)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("lmp") and MELT.exists()), reason="LAMMPS is not installed")
def test_lammps_has_the_matrix_that_eztrace_counts():
    Path("in.melt").write_text(MELT.read_text().replace("250", "100"))
    printed_by(DEBIAN_MPIS[0], 4, "lmp", "-in", "in.melt", "-log", "none")
    tables = assert_all_matched()
    messages = tables["messages"]
    # EZTrace's figures leave out the 144 small messages of MPI_Sendrecv.
    is_send = tables["bursts"]["call"][messages["send_burst"]] == "MPI_Send"
    assert (is_send.sum(), messages["bytes"][is_send].sum()) == (3280, 49_930_144)
    assert routes()[:2] == [(0, 1, 410 + 18, 7_832_896 + 72), (0, 2, 410 + 18, 4_641_576 + 72)]
