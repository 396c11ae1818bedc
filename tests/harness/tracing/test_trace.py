import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.records.result import EventRow
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import execute, refusal, result_of, solvemeter
from support.programs import AS_ROOT, DEBIAN_MPIS, IMBALANCE, OWN_MPI, PROGRAMS, Mpi, traced


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return OWN_MPI.build(PROGRAMS / "scenes.cpp", folder=tmp_path_factory.mktemp("scenes"))


def calls_and_bytes(result):
    return {name: (each["calls"], each["bytes"]) for name, each in result["mpi_calls"].items()}


def expected_calls_and_bytes():
    calls, sizes = Counter(), Counter()
    for path in Path().glob("expected.*"):
        for name, size, *times in map(str.split, path.read_text().splitlines()):
            calls[name] += int(*times or "1")
            sizes[name] += int(size)
    return {name: (calls[name], sizes[name]) for name in calls}


def stored():
    return read_run(Path("t.h5"), TABLES)


@pytest.mark.parametrize("mpi", [OWN_MPI, *DEBIAN_MPIS], ids=str)
def test_every_family_of_calls_has_its_exact_counts_and_bytes(mpi):
    result = mpi.trace(3, mpi.build(PROGRAMS / "every_call.c", "-O2"))
    assert calls_and_bytes(result) == expected_calls_and_bytes()
    assert not any(each["unmeasured_calls"] for each in result["mpi_calls"].values())
    assert 0 < result["parallel_efficiency"] <= result["load_balance"] <= 1

    # Each rank's bursts and calls follow each other without a gap.
    bursts = stored().tables["bursts"]
    gaps = bursts["start_seconds"][1:] - (bursts["end_seconds"] + bursts["call_seconds"])[:-1]
    assert abs(gaps[np.diff(bursts["rank"]) == 0]).max() < 1e-9
    assert not list(Path().glob("*.spool-*"))


def test_the_standard_abi_of_mpi_5_has_the_same():
    program = Mpi("abi", OWN_MPI.pattern + "_abi").build(PROGRAMS / "every_call.c")
    assert calls_and_bytes(OWN_MPI.trace(3, program)) == expected_calls_and_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("mpi", DEBIAN_MPIS, ids=str)
def test_each_binding_of_fortran_counts_once(mpi):
    result = mpi.trace(2, mpi.build(IMBALANCE.with_suffix(".f90")), 0.001)
    expected = {"MPI_Init": (2, 0), "MPI_Allreduce": (20, 16000), "MPI_Finalize": (2, 0)}
    assert calls_and_bytes(result) == expected


@pytest.mark.parametrize("linking", [["-no-pie", "-fno-pic"], ["-fno-plt", "-Wl,-z,now,-z,relro"]])
def test_however_a_program_is_linked_its_waiting_is_not_computation(linking):
    program = OWN_MPI.build(IMBALANCE.with_suffix(".c"), *linking)
    words = "trace -o t.h5 --", *OWN_MPI.launcher(2), program, 0.01
    printed = solvemeter(*words, env=AS_ROOT).stdout
    worked = sorted(float(line.split()[0]) for line in printed.splitlines())
    totals = stored().tables["rank_phases"]
    assert sorted(totals["useful_seconds"][totals["phase"] == "main"]) == pytest.approx(
        worked, abs=0.03
    )


@pytest.mark.slow
def test_a_session_gives_its_phases_to_the_trace_and_keeps_its_own_file():
    Path("app.py").write_text(
        "from mpi4py import MPI\n"
        "from solvemeter import Session\n"
        "with Session('own.h5') as session, session.phase('a \"b\"\\n'):\n"
        "    MPI.COMM_WORLD.Scan(bytearray(24), bytearray(24), MPI.BOR)\n"
        "MPI.COMM_WORLD.Exscan(bytearray(8), bytearray(8), MPI.BOR)\n"
    )
    result = OWN_MPI.trace(2, sys.executable, "app.py")
    assert calls_and_bytes(result)["MPI_Scan"] == (2, 48)
    assert calls_and_bytes(result_of("show own.h5")) == {"MPI_Scan": (2, 48)}
    bursts = stored().tables["bursts"]
    phases = [set(bursts["phase"][bursts["call"] == call]) for call in ("MPI_Scan", "MPI_Exscan")]
    assert phases == [{'a "b"\n'}, {"main"}]


def test_phases_come_from_pcontrol_and_share_the_energy(scenes):
    result = OWN_MPI.trace(1, scenes, "phases")
    bursts, phases = (stored().tables[name] for name in ("bursts", "phases"))
    barriers = Counter(bursts["phase"][bursts["call"] == "MPI_Barrier"])
    assert barriers == {"phase 2": 6, "halo exchange": 3, "phase 1": 5}
    assert phases["phase"].tolist() == [
        *("startup", "main", "phase 2", "halo exchange", "phase 2", "phase 1", "main", "shutdown")
    ]
    totals = stored().tables["rank_phases"]
    assert totals["mpi_calls"][totals["phase"] == "shutdown"].tolist() == [1]
    assert phases["energy_joules"].sum() == pytest.approx(result["energy_joules"])
    assert result["energy_joules"] == pytest.approx(10 * result["cpu_seconds"])


def test_the_summary_says_that_the_phases_of_several_ranks_are_timed_on_rank_0(scenes):
    OWN_MPI.trace(2, scenes, "levels", 3)
    assert "timed on rank 0" in solvemeter("show t.h5").stdout


def test_phases_past_the_limit_are_taken_together(scenes):
    result = OWN_MPI.trace(1, scenes, "levels", 1200)
    assert len(set(stored().tables["bursts"]["phase"])) == 1001
    assert any("too many phases" in note for note in result["notes"])


def test_counters_and_cpu_time_belong_to_their_bursts(scenes):
    OWN_MPI.trace(
        1, scenes, "pages", options="--events NO_SUCH,rffffffffffffffff,perf::PAGE-FAULTS"
    )
    run = stored()
    bursts, reasons = run.tables["bursts"], {row.event: row.reason for row in run.rows(EventRow)}
    naps = slice(3, 24)
    lengths = (bursts["end_seconds"] - bursts["start_seconds"])[naps]
    assert np.median(bursts["cpu_seconds"][naps] / lengths) < 0.5
    assert reasons["NO_SUCH"] and "NO_SUCH" not in bursts
    if reasons["perf::PAGE-FAULTS"]:
        pytest.skip(reasons["perf::PAGE-FAULTS"])
    assert bursts["perf::PAGE-FAULTS"][2] == pytest.approx(1000, abs=5)


def test_work_between_polls_stays_computation(scenes):
    result = OWN_MPI.trace(1, scenes, "polls", exit_code=60)
    bursts = stored().tables["bursts"]
    assert result["mpi_calls"]["MPI_Iprobe"]["calls"] == 60
    assert (bursts["end_seconds"] - bursts["start_seconds"] >= 0.002).sum() >= 20


def test_threads_are_counted_and_withhold_the_efficiency(scenes):
    result = OWN_MPI.trace(2, scenes, "threads")
    assert result["mpi_calls"]["MPI_Barrier"]["calls"] == 2 * 101
    assert set(stored().tables["bursts"]["thread"]) == {0, 1}
    assert result["parallel_efficiency"] is result["load_balance"] is None
    assert any("several threads" in note for note in result["notes"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
@pytest.mark.slow
def test_a_crash_leaves_every_call_up_to_the_one_that_hung(scenes, number):
    result = OWN_MPI.trace(2, scenes, "signal", int(number), exit_code=128 + number)
    assert result["mpi_calls"]["MPI_Barrier"]["calls"] == 2 * 10001
    hung = {"calls": 1, "seconds": None, "bytes": None, "unmeasured_calls": 1}
    assert result["mpi_calls"]["MPI_Recv"] == hung
    assert (result["status"], result["parallel_efficiency"]) == ("failed", None)
    assert any("ranks 0, 1" in note and "partial" in note for note in result["notes"])
    assert result["peak_rank_memory_bytes"] is None
    assert result["energy_joules"] == pytest.approx(10 * result["cpu_seconds"], rel=0.05)
    for line in ("report", "export paraver -o t", "export perfetto -o p", "export otf2 -o o"):
        solvemeter(line, "t.h5")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_calls(scenes):
    few, many = (OWN_MPI.trace(1, scenes, "calls", n, options="--force") for n in (10, 10**6))
    assert many["mpi_calls"]["MPI_Barrier"]["calls"] == 10**6
    assert many["peak_rank_memory_bytes"] < few["peak_rank_memory_bytes"] + 5e6


def test_several_jobs_in_a_script_are_not_taken_for_one(scenes):
    start = " ".join(map(str, [*OWN_MPI.launcher(1), scenes]))
    script = f"{start} calls 3; {start} exit 7"
    result = traced("trace -o t.h5 --json -- sh -c", script, exit_code=7)
    assert (result["ranks"], result["exit_code"], result["load_balance"]) == (2, 7, None)
    assert any("several MPI jobs" in note for note in result["notes"])


def test_a_rank_that_is_not_traced_withholds_the_efficiency(scenes):
    second = ":", "-n", 1, "env", "-u", "LD_PRELOAD", scenes, "calls"
    result = OWN_MPI.trace(1, scenes, "calls", *second)
    assert (result["ranks"], result["load_balance"]) == (2, None)
    assert any(note.startswith("rank 1 left no record") for note in result["notes"])


def test_a_static_program_gets_a_message_and_its_energy():
    Path("static.c").write_text(
        "int MPI_Init(void) { return 5; } int main() { return MPI_Init(); }"
    )
    assert execute("cc", "-static", "static.c").returncode == 0
    done = solvemeter("trace -o t.h5 -- ./a.out", exit_code=5)
    assert (done.stdout, "no MPI call was seen" in done.stderr) == ("", True)
    result = result_of("show t.h5")
    unknown = ["ranks", "bursts", "load_balance", "parallel_efficiency", "mpi_calls"]
    assert [result[key] for key in unknown] == [None] * 5
    assert result["energy_joules"] is not None
    assert "no bursts" in refusal("export perfetto t.h5 -o p")


def test_a_bad_option_is_refused_before_the_command_runs():
    assert "cannot write in" in refusal("trace -o t.h5 --spool-dir absent -- touch ran")
    assert not list(Path().iterdir())
