"""The efficiencies of programs with threads or with polls, against the programs' own clocks."""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from solvemeter.analysis.traces.span import Selection, find_span
from solvemeter.analysis.traces.threads import thread_efficiencies, thread_losses
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import ROOT, execute, refusal, result_of, solvemeter
from support.programs import AS_ROOT, DEBIAN_MPIS, OWN_MPI, PROGRAMS

MPICH = DEBIAN_MPIS[1]
RUN = Path("t.h5")
FACTORS = "openmp_serial_efficiency", "openmp_load_balance", "openmp_scheduling_efficiency"
# The scenes of teams.c, with the kind of the largest loss where a busy machine cannot change it.
SCENES = {"serial": "serial_section", "imbalance": "thread_imbalance", "locks": "lock_wait"}
SCENES |= {"barriers": "thread_scheduling", "small": "small_team"}
SCENES |= dict.fromkeys(("loops", "critical", "ordered", "tasks", "reduction", "nested"))


def trace(*command, options="", output=RUN, exit_code=0, **variables):
    """Returns the run, and the lines that the program printed."""
    command = "sh", "-c", '"$@" > printed', "sh", *command
    variables = AS_ROOT | {"OMP_WAIT_POLICY": "passive"} | variables
    solvemeter(f"trace {options} -o {output} --", *command, env=variables, exit_code=exit_code)
    return read_run(Path(output), TABLES), Path("printed").read_text().splitlines()


def assert_useful_time(printed_lines, selection=None):
    """Every line has a phase's name and the useful time in it, by the program's own clock."""
    for phase in {line.split()[0] for line in printed_lines}:
        own = [float(line.split()[1]) for line in printed_lines if line.split()[0] == phase]
        span = find_span(RUN, Selection(phase) if selection is None else selection)
        found = thread_efficiencies(RUN, span)
        truth = sum(own) / len(own) / found["threads"] / span.seconds
        # A thread that is preempted just outside its timed work still counts as working.
        assert truth - 0.02 < found["parallel_efficiency"] < truth + 0.08, phase


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    return MPICH.build(PROGRAMS / "teams.c", "-fopenmp", "-g", folder=tmp_path_factory.mktemp("t"))


@pytest.fixture(scope="module")
def serial_section(tmp_path_factory):
    source = ROOT / "benchmarks/figures/programs/serial_section.c"
    return MPICH.build(source, "-O2", "-g", "-fopenmp", folder=tmp_path_factory.mktemp("s"))


def test_each_construct_of_gccs_runtime_without_samples(teams):
    run, printed = trace(teams, *SCENES, options="--code-sample-rate 0")
    assert len(printed) == len(SCENES)
    assert_useful_time(printed)
    # The teams of six, before MPI_Init and after MPI_Finalize, do not count.
    assert (run.result.threads, run.result.threads_estimated) == (4, False)
    stored = run.attributes["result"]
    product = math.prod(stored[name] for name in (*FACTORS, "mpi_parallel_efficiency"))
    assert product == pytest.approx(run.result.parallel_efficiency)
    whole = thread_efficiencies(RUN, find_span(RUN))
    assert whole == pytest.approx({name: stored[name] for name in whole})
    for scene, kind in SCENES.items():
        loss = thread_losses(RUN, find_span(RUN, Selection(scene)))[0]
        assert not kind or (loss.kind, Path(loss.place.file).name) == (kind, "teams.c")
    lost = sum(loss.seconds for loss in thread_losses(RUN, find_span(RUN)))
    share = run.result.mpi_parallel_efficiency - run.result.parallel_efficiency
    assert lost / find_span(RUN).seconds == pytest.approx(share, abs=0.02)


@pytest.mark.slow
def test_llvms_runtime_beside_the_programs_own_ompt_tool():
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    program = MPICH.build(PROGRAMS / "teams.c", "-cc=clang", "-fopenmp", PROGRAMS / "ompt_tool.c")
    run, (*printed, regions) = trace(program, *SCENES)
    assert_useful_time(printed)
    assert run.result.threads == 4
    alone = execute(program, *SCENES, env={"OMP_WAIT_POLICY": "passive"})
    assert regions == alone.stdout.splitlines()[-1] != "regions 0"


def test_a_serial_section_is_charged_to_its_line(serial_section):
    run, printed = trace(serial_section, 1, OMP_NUM_THREADS="4")
    truth = json.loads(printed[0])
    assert run.result.parallel_efficiency == pytest.approx(truth["parallel_efficiency"], abs=0.02)
    if not run.tables["code_samples"]:
        pytest.skip("the kernel allows no samples")
    loss = thread_losses(RUN, find_span(RUN))[0]
    assert (loss.place.function, loss.place.line) == (truth["function"], truth["line"])
    assert loss.seconds == pytest.approx(truth["lost_seconds"], rel=0.15)


def test_an_mpi_call_inside_a_region_is_not_work(teams):
    run, printed = trace(*MPICH.launcher(2), teams, "funnelled")
    assert_useful_time(printed)
    assert run.result.mpi_parallel_efficiency < 0.9


def test_a_region_in_progress_survives_a_kill(teams):
    run, _ = trace(teams, "killed", exit_code=137)
    work = run.tables["thread_work"]
    seconds = np.bincount(work["thread"], work["end_seconds"] - work["start_seconds"])
    assert (run.result.threads, run.result.parallel_efficiency) == (4, None)
    assert (seconds >= [0.04, 0.02, 0.02, 0.02]).all()
    assert 0 < thread_efficiencies(RUN, find_span(RUN))["parallel_efficiency"] < 0.9


def test_a_private_copy_of_the_runtime_that_is_loaded_late():
    # A wheel renames its copy. The team starts in the way of GCC 4.8, and while the dynamic
    # linker holds its lock.
    original = Path(execute("cc", "-print-file-name=libgomp.so.1").stdout.strip()).read_bytes()
    Path("libgomp-a.so").write_bytes(original.replace(b"libgomp.so.1\0", b"libgomp-a.so\0"))
    Path("old.c").write_text("""
#include <unistd.h>
void GOMP_parallel_start(void *, void *, int), GOMP_parallel_end(void);
void GOMP_critical_start(void), GOMP_critical_end(void);
static void body(void *data) {
    if (data) GOMP_critical_start(), GOMP_critical_end();
    usleep(20000);
}
__attribute__((constructor))
static void run(void) { GOMP_parallel_start(body, body, 3), body(0), GOMP_parallel_end(); }
""")
    words = "-shared -fPIC old.c libgomp-a.so -Wl,-z,now,-rpath,$ORIGIN -o old.so"
    assert execute("cc", *words.split()).returncode == 0
    program = """
import ctypes
from mpi4py import MPI
ctypes.CDLL("libgomp.so.1"), ctypes.CDLL("./old.so")
"""
    run, _ = trace(sys.executable, "-c", program)
    work = run.tables["thread_work"]
    assert (run.result.threads, set(work["thread"])) == (3, {0, 1, 2})
    assert (np.bincount(work["thread"], work["end_seconds"] - work["start_seconds"]) > 0.019).all()


@pytest.mark.slow
def test_fortran():
    run, printed = trace(MPICH.build(PROGRAMS / "teams.f90", "-fopenmp"))
    assert run.result.threads == 3
    assert_useful_time(printed, Selection())


@pytest.mark.slow
def test_threads_outside_openmp_are_estimated_or_else_mentioned():
    program = MPICH.build(PROGRAMS / "pthreads.c", "-pthread")
    run, printed = trace(program, 1, 150)
    if run.tables["code_samples"]:
        assert (run.result.threads, run.result.threads_estimated) == (3, True)
        useful = run.result.parallel_efficiency * 3 * find_span(RUN).seconds
        assert useful == pytest.approx(float(printed[0]), rel=0.15)
        assert "estimates from samples" in "".join(run.result.notes)
    run, _ = trace(program, 1, 200, options="--code-sample-rate 0", output="unsampled.h5")
    assert run.result.threads is None and "cannot be counted" in "".join(run.result.notes)


@pytest.mark.slow
def test_threads_that_only_spin_are_not_counted():
    program = "from mpi4py import MPI; import scipy.linalg, time; time.sleep(0.2)"
    variables = {"OPENBLAS_NUM_THREADS": "2", "MPIR_CVAR_ASYNC_PROGRESS": "1"}
    result = trace(*OWN_MPI.launcher(1), sys.executable, "-c", program, **variables)[0].result
    assert (result.threads, result.parallel_efficiency) == (1, result.mpi_parallel_efficiency)
    assert thread_efficiencies(RUN, find_span(RUN)) == {}


@pytest.mark.slow
def test_traces_with_different_numbers_of_threads_are_not_pooled(serial_section):
    for threads in "12":
        trace(serial_section, 1, 0.01, 0.01, output=f"{threads}.h5", OMP_NUM_THREADS=threads)
    assert "threads (1 before, 2 after)" in refusal("diff 1.h5 2.h5")
    assert len(result_of("table 1.h5 2.h5")) == 2


def share_of_work(run, phase):
    totals = run.tables["rank_phases"]
    row = totals["phase"].tolist().index(phase)
    return totals["useful_seconds"][row] / (totals["useful_seconds"] + totals["mpi_seconds"])[row]


@pytest.mark.slow
def test_work_between_polls_is_computation_and_a_spin_is_not():
    program = MPICH.build(PROGRAMS / "polling.c", "-O2")
    run, printed = trace(program, 120)
    assert share_of_work(run, "polling") == pytest.approx(float(printed[0]), abs=0.25)
    assert run.tables["rank_phases"]["mpi_calls"].max() >= 1_000_000
    spin = trace(program, 0, output="spin.h5")[0]
    assert share_of_work(spin, "polling") < 0.25
    assert any("too low by at most" in note for note in spin.result.notes)


@pytest.mark.slow
def test_a_spin_through_fortrans_bindings_is_a_wait():
    assert share_of_work(trace(MPICH.build(PROGRAMS / "spin.f90"))[0], "main") < 0.25
