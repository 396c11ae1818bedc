"""A traced program behaves as it does alone, and is traced however it is started."""

import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from solvemeter.harness.launch import processes
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import execute, solvemeter
from support.programs import AS_ROOT, DEBIAN_MPIS, OWN_MPI, PROGRAMS, traced

OPEN_MPI_4, MPICH = DEBIAN_MPIS
COUNTERS = "--events perf::PAGE-FAULTS,perf::TASK-CLOCK"


@pytest.fixture(scope="module")
def hazards(tmp_path_factory):
    built = {}

    def build(mpi=OWN_MPI):
        if mpi not in built:
            folder = tmp_path_factory.mktemp("hazards")
            built[mpi] = mpi.build(PROGRAMS / "hazards.c", "-pthread", folder=folder)
        return built[mpi]

    return build


def barriers_in(result):
    return result["mpi_calls"]["MPI_Barrier"]["calls"]


@pytest.mark.parametrize(
    ("scene", "barriers"), [("descriptors", 20001), ("fork", 3), ("threads", 300), ("errno", 10000)]
)
def test_the_program_notices_nothing_and_no_call_is_lost(hazards, scene, barriers):
    assert barriers_in(OWN_MPI.trace(1, hazards(), scene, options=COUNTERS)) == barriers


def test_a_limit_on_the_size_of_files_ends_the_record_and_not_the_program(hazards):
    result = OWN_MPI.trace(1, hazards(), "file-size")
    assert 5_000 < result["bursts"] < 20_000  # A record's size depends on the machine's counters.
    assert result["parallel_efficiency"] is None
    assert any("writing to the disk failed" in note for note in result["notes"])


def test_on_a_contended_core_the_trace_does_not_make_the_kernel_preempt_in_mpi(hazards):
    core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    with ExitStack() as loops:
        for _ in range(3):
            loops.enter_context(processes.running([*core, "sh", "-c", "while :; do :; done"]))
        # A launcher starts a session of its own, which the scheduler may treat as a group.
        done = solvemeter("trace -o t.h5 --", *core, hazards(), "contended", env=AS_ROOT)
    run = read_run(Path("t.h5"), TABLES)
    assert min(float(done.stdout), run.result.parallel_efficiency) > 0.8
    totals = run.tables["rank_phases"]
    assert totals["useful_cpu_seconds"].sum() < 0.7 * totals["useful_seconds"].sum()


def test_a_program_built_with_address_sanitizer():
    program = OPEN_MPI_4.build(PROGRAMS / "hazards.c", "-fsanitize=address", "-pthread")
    launcher = *OPEN_MPI_4.launcher(2), "-x", "ASAN_OPTIONS=detect_leaks=0"
    assert barriers_in(traced("trace -o t.h5 --json --", *launcher, program, "plain")) == 6


@pytest.mark.parametrize("place", ["option", "variable", "file"])
def test_open_mpi_4_starts_wherever_its_list_of_variables_is_set(hazards, place, monkeypatch):
    Path("params.conf").write_text("mca_base_env_list = MODE=1\n")
    variables = {"variable": "mca_base_env_list=MODE=1", "file": "mca_base_param_files=params.conf"}
    if place in variables:
        monkeypatch.setenv(*f"OMPI_MCA_{variables[place]}".split("=", 1))
    options = ["--mca", "mca_base_env_list", "MODE=1"] * (place == "option")
    assert barriers_in(OPEN_MPI_4.trace(2, *options, hazards(OPEN_MPI_4), "plain")) == 6


@pytest.mark.parametrize(
    ("mpi", "words"),
    [
        (OPEN_MPI_4, "-x LD_PRELOAD={other}"),
        (MPICH, "-genv LD_PRELOAD {other}"),
        (MPICH, "env 'LD_PRELOAD={other} {other}'"),
        (OWN_MPI, "env LD_PRELOAD={other}"),
        (OWN_MPI, """sh -c 'export LD_PRELOAD={other}; exec "$@"' sh"""),
    ],
    ids=["openmpi", "mpich", "env-mpich", "env", "script"],
)
def test_another_preloaded_library_is_kept_and_the_program_is_traced(hazards, mpi, words):
    Path("other.c").write_text("int other;")
    assert execute("cc", "-shared", "-fPIC", "other.c", "-o", "other.so").returncode == 0
    words = shlex.split(words.format(other=Path("other.so").absolute()))
    assert barriers_in(mpi.trace(2, *words, hazards(mpi), "preloaded")) == 6


def test_the_programs_own_arguments_stay_as_they_are():
    words = ["--option=LD_PRELOAD=x.so", "LD_PRELOAD=y.so"]
    # MPICH's launcher can die of SIGPIPE if a program ends before its input has been closed.
    echo = "env", "sh", "-c", 'sleep 0.3; echo "$@"', "sh"
    done = solvemeter("trace -o t.h5 --", *MPICH.launcher(1), *echo, *words)
    assert done.stdout.split() == words


def test_a_program_that_exits_without_finalising_has_not_been_interrupted():
    Path("brief.c").write_text("#include <mpi.h>\nint main(void) { return MPI_Init(0, 0); }")
    result = traced("trace -o t.h5 --json --", MPICH.build(Path("brief.c")))
    assert (result["status"], result["ranks"]) == ("completed", 1)


def test_an_mpi_that_is_opened_with_dlopen():
    program = """
import ctypes
mpi = ctypes.CDLL("libmpich.so.12")
barrier, world = mpi.MPI_Barrier, 0x44000000
mpi.MPI_Init(None, None)
for _ in range(3):
    barrier(world)
mpi.MPI_Finalize()
"""
    assert barriers_in(MPICH.trace(2, sys.executable, "-c", program)) == 6


def test_mpi_that_one_thread_starts_and_another_ends_has_a_whole_record(hazards):
    result = OWN_MPI.trace(1, hazards(), "started-by-thread", options=COUNTERS)
    assert (result["cpu_seconds"] > 0, result["parallel_efficiency"]) == (True, None)
    assert "another finalised it" in result["notes"][0]
    assert not any("ends before" in note for note in result["notes"])
    if result["counter_source"] != "clocks":  # The second thread takes over the counters.
        bursts = read_run(Path("t.h5"), TABLES).tables["bursts"]
        assert bursts["perf::TASK-CLOCK"][bursts["thread"] == 1].sum() > 0


def test_a_forked_worker_may_enter_a_sessions_phase_and_be_terminated():
    program = """
import multiprocessing, time, solvemeter
def work(_):
    with session.phase("child"):
        return 1
with solvemeter.Session("own.h5") as session:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(work, range(4)) == [1] * 4
        pool.apply_async(time.sleep, [99])
"""
    assert OWN_MPI.trace(1, sys.executable, "-c", program)["status"] == "completed"
    own = read_run(Path("own.h5"), TABLES)
    assert (own.result.status, own.tables["phases"]["phase"].tolist()) == ("completed", ["other"])
