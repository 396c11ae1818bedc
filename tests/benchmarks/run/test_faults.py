import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.io

from solvemeter.analysis.traces.totals import phase_totals
from solvemeter.harness.launch import library, processes
from solvemeter.harness.records.result import FaultRow, FlipRow
from solvemeter.harness.storage.run_file import TABLES, read_run
from solvemeter.solvers.resilience.disk import checkpoints_in

from support.commands import (
    SOLVEMETER,
    in_background,
    needs_ulfm,
    on_ranks,
    python_on_ranks,
    ranks_among,
    refusal,
    result_of,
    solvemeter,
    strict_json,
    wait_until,
)
from support.definite_matrices import poisson

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])
CG, RECONSTRUCTING = "cg --poisson 12", "cg --poisson 12 --protection reconstruction"
every_protection = pytest.mark.parametrize(
    "solver", ["lu --size 300", "ime --size 300", CG, RECONSTRUCTING]
)
# Their disk checkpoints show from outside that they are under way, and make them last.
SAVING = "--grid 1x2 --checkpoint-dir saved --checkpoint-every 1"
SLOW_RUN, SLOW_CG = f"--size 800 --block 8 {SAVING}", f"--solver cg --poisson 60 {SAVING}"


def await_checkpoints():
    wait_until(lambda: len(checkpoints_in(Path("saved"))) > 1)


def ranks_of(launcher):
    return ranks_among(psutil.Process(launcher.pid).children(recursive=True))


def test_a_fault_is_stored_with_its_phases_and_the_work_redone():
    result = result_of("run --size 160 --block 10 --grid 1x2 --tolerance 2 --fault 0,3@0.7 -o a.h5")
    assert (result["ranks"], result["faults_injected"], result["faults_recovered"]) == (4, 2, 2)
    run = read_run(Path("a.h5"), TABLES)
    (fault,) = run.rows(FaultRow)
    assert (fault.ranks, fault.step, fault.redone_steps) == ("0,3", 11, 3)
    assert min(fault.recovery_seconds, fault.redone_seconds) > 0
    seconds = {row.phase: row.seconds for row in phase_totals(run)}
    solving = ("encode", "solve", "checkpoint", "recover")
    assert result["solve_seconds"] == pytest.approx(sum(seconds[phase] for phase in solving))
    assert set(solving) <= set(run.tables["bursts"]["phase"]) & set(run.tables["energy"]["phase"])


@pytest.mark.parametrize(
    ("mode", "precision"), [("wipe", "double"), pytest.param("kill", "mixed", marks=needs_ulfm)]
)
@pytest.mark.slow
def test_a_loss_in_a_catch_up_redoes_no_step(mode, precision):
    options = f"--tolerance 1 --fault 1,2@catch-up:2 --fault-mode {mode} --precision {precision}"
    done = solvemeter(f"run --solver ime --size 160 --block 10 --grid 2x2 {options} -o a.h5")
    run = read_run(Path("a.h5"), TABLES)
    (fault,) = run.rows(FaultRow)
    assert (fault.step, fault.during_catch_up, fault.redone_steps) == (4, True, 0)
    assert run.solve.relative_error < 1e-11
    assert "lost in the catch-up after step 4 of 16" in done.stdout


@pytest.mark.parametrize(("solver", "count"), [("lu", 0), ("ime", 7)])
def test_a_fault_in_a_catch_up_that_never_comes_is_refused(solver, count):
    line = f"run --solver {solver} --size 160 --block 10 --grid 1x2 --fault 0@catch-up:8"
    assert f"this run has {count}" in refusal(line)


@pytest.mark.parametrize(
    ("solver", "redone_steps"), [(f"{CG} --checkpoint-every 4", 3), (RECONSTRUCTING, 0)]
)
def test_a_fault_of_cg_is_stored_with_the_work_redone(solver, redone_steps):
    options = "--grid 1x2 --tolerance 2 --fault 0,3@step:11 -o a.h5"
    result = result_of(f"run --solver {solver} {options}")
    assert (result["ranks"], result["faults_recovered"], result["iterations"]) == (4, 2, 18)
    (fault,) = read_run(Path("a.h5"), TABLES).rows(FaultRow)
    assert (fault.ranks, fault.step, fault.redone_steps) == ("0,3", 11, redone_steps)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["lu --size 200", CG])
def test_random_faults_and_dalys_interval(solver):
    options = "--grid 1x2 --tolerance 1 --random-faults 5 --mtbf 0.01"
    result = result_of(f"run --solver {solver} {options}")
    assert (result["status"], result["faults_recovered"]) == ("passed", 5)


@pytest.mark.parametrize("mode", ["wipe", pytest.param("kill", marks=needs_ulfm)])
@pytest.mark.parametrize(
    ("solver", "tolerance"),
    [("lu --size 200", 0), ("lu --size 200", 1), (CG, 0), (RECONSTRUCTING, 1)],
)
@pytest.mark.slow
def test_too_many_losses_are_recorded_as_unrecoverable(mode, solver, tolerance):
    options = f"--tolerance {tolerance} --fault 0,1@0.5 --fault-mode {mode}"
    result = result_of(f"run --solver {solver} --grid 1x2 {options}", exit_code=1)
    assert (result["status"], result["gflops"]) == ("unrecoverable", None)
    assert (result["faults_injected"], result["faults_recovered"]) == (2, 0)


@needs_ulfm
@every_protection
@pytest.mark.slow
def test_rank_0_really_dies_and_the_answer_is_that_of_a_simulated_loss(solver):
    run = f"run --solver {solver} --grid 2x1 --tolerance 1 --fault 0@0.4 --fault 2@0.8"
    result_of(f"{run} --solution wiped.npy")
    result = result_of(f"{run} --solution killed.npy --fault-mode kill")
    assert (result["faults_recovered"], result["ranks_with_lost_measurements"]) == (2, [0, 2])
    np.testing.assert_array_equal(np.load("killed.npy"), np.load("wiped.npy"))


# Rank 1 dies at the first message of the recovery from rank 0's death.
DIES_IN_RECOVERY = """
import os, signal, sys
from solvemeter.benchmarks.cli.main import main
from solvemeter.solvers.distribution import messages

reduce_to = messages.reduce_to

def reduce_or_die(*arguments):
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "rebuild":
        frame = frame.f_back
    if frame and os.environ["PMIX_RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    reduce_to(*arguments)

messages.reduce_to = reduce_or_die
main()
"""


@needs_ulfm
@every_protection
@pytest.mark.slow
def test_a_death_during_a_recovery_is_survived_too(solver):
    options = f"--solver {solver} --grid 1x2 --tolerance 2 --fault 0@0.6 --fault-mode kill"
    done = python_on_ranks(6, "-c", DIES_IN_RECOVERY, "run", *options.split(), "--json", ulfm=True)
    expected = {"status": "passed", "faults_from_outside": 1, "faults_recovered": 2}
    assert strict_json(done.stdout).items() >= expected.items()


@needs_ulfm
@pytest.mark.slow
@pytest.mark.parametrize("solver", ["lu", "cg --rtol 1e-12"])
def test_a_matrix_market_file_is_verified_although_a_reader_died(solver):
    dense = np.random.default_rng(0).normal(size=(90, 90))
    scipy.io.mmwrite("a.mtx", dense if solver == "lu" else poisson(5))
    options = "--grid 1x2 --tolerance 1 --fault 1@0.5 --fault-mode kill"
    result = result_of(f"run --solver {solver} --matrix a.mtx {options}")
    assert (result["faults_recovered"], result["relative_error"] < 1e-9) == (1, True)


DIES_IN_THE_CHECK = """
import os, signal
from solvemeter.benchmarks.cli.main import main
from solvemeter.solvers.verification import checking

if os.environ["PMIX_RANK"] == "1":
    checking.compute_residuals = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


@needs_ulfm
@both_solvers
@pytest.mark.slow
def test_a_death_while_x_is_checked_needs_no_recovery(solver):
    a, b = np.random.default_rng(0).normal(size=(2, 60, 60))
    np.save("a.npy", a)
    np.save("b.npy", b[0])
    options = f"--solver {solver} --matrix a.npy --rhs b.npy --grid 1x2 --fault-mode kill --json"
    done = python_on_ranks(3, "-c", DIES_IN_THE_CHECK, "run", *options.split(), ulfm=True)
    result = strict_json(done.stdout)
    assert (result["status"], result["faults_recovered"]) == ("passed", 0)
    assert 0 < result["error_estimate"] < 1e-10
    assert "before dying" in " ".join(result["notes"])


DIES_IN_THE_CHECK_OF_CG = """
import os, signal
from solvemeter.benchmarks.cli.main import main
from solvemeter.solvers.verification import sparse

if os.environ["PMIX_RANK"] == "1":
    sparse._fetch = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


@needs_ulfm
@pytest.mark.parametrize("solver", [CG, RECONSTRUCTING])
@pytest.mark.slow
def test_a_death_while_cgs_x_is_checked_is_recovered(solver):
    options = f"--solver {solver} --grid 1x2 --tolerance 1 --fault-mode kill --json"
    done = python_on_ranks(4, "-c", DIES_IN_THE_CHECK_OF_CG, "run", *options.split(), ulfm=True)
    expected = {"status": "passed", "faults_recovered": 1, "iterations": 18}
    assert strict_json(done.stdout).items() >= expected.items()


@pytest.mark.slow
@needs_ulfm
@pytest.mark.parametrize("solver", ["lu --size 200", RECONSTRUCTING])
def test_under_a_launcher_a_replacement_is_spawned(solver):
    options = f"--solver {solver} --grid 1x2 --tolerance 1 --fault 0@0.5 --fault-mode kill --json"
    done = on_ranks(3, *SOLVEMETER, "run", *options.split(), ulfm=True)
    assert strict_json(done.stdout).items() >= {"status": "passed", "faults_recovered": 1}.items()


def test_kill_mode_without_ulfm_is_refused():
    done = on_ranks(2, *SOLVEMETER, "run", "--fault-mode", "kill")
    remedy = "--with-ft ulfm" if library.vendor() == library.OPEN_MPI else "use Open MPI 5"
    assert (done.returncode, done.stderr.count(remedy)) == (2, 1)


@needs_ulfm
@pytest.mark.slow
@pytest.mark.parametrize(
    "slow", [f"--solver ime {SLOW_RUN}", f"{SLOW_CG} --protection reconstruction"]
)
def test_a_rank_killed_from_outside_is_replaced(slow):
    with in_background(f"run {slow} --tolerance 1 --fault-mode kill --json") as run:
        await_checkpoints()
        ranks_of(run)[1].kill()
        result = strict_json(run.communicate(timeout=60)[0])
    assert (run.returncode, result["faults_from_outside"], result["faults_recovered"]) == (0, 1, 1)


def stop_a_process(number, options, slow=SLOW_RUN):
    with in_background(f"run {slow} --recovery-timeout 3 --json {options}") as run:
        await_checkpoints()
        ranks_of(run)[number].suspend()
        return strict_json(run.communicate(timeout=90)[0])


@needs_ulfm
@pytest.mark.slow
@pytest.mark.parametrize("slow", [SLOW_RUN, SLOW_CG])
def test_a_stopped_rank_is_killed_and_replaced(slow):
    result = stop_a_process(1, "--tolerance 1 --fault-mode kill", slow)
    assert (result["status"], result["faults_recovered"], result["restarts"]) == ("passed", 1, 0)
    assert any("was stopped" in note for note in result["notes"])


@needs_ulfm
@pytest.mark.slow
def test_a_stopped_standby_costs_the_solve_neither_its_status_nor_its_bursts():
    result = stop_a_process(3, "--tolerance 1 --fault-mode kill -o run.h5")
    assert (result["status"], result["faults_from_outside"], result["restarts"]) == ("passed", 0, 0)
    assert set(read_run(Path("run.h5"), TABLES).tables["bursts"]["rank"]) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("slow", [SLOW_RUN, SLOW_CG])
def test_without_ulfm_a_stopped_rank_leads_to_a_restart(slow):
    result = stop_a_process(1, "", slow)
    assert (result["status"], result["restarts"]) == ("passed", 1)
    assert "was stopped" in result["notes"][0]


@needs_ulfm
@pytest.mark.slow
def test_a_death_while_mpi_starts_is_met_by_a_new_start():
    options = "--tolerance 1 --fault-mode kill --recovery-timeout 600"
    with in_background(f"run --size 100 --grid 1x2 {options} --json") as run:
        family = psutil.Process(run.pid)
        wait_until(lambda: len(family.children(recursive=True)) == 5)
        family.children(recursive=True)[-1].kill()
        result = strict_json(run.communicate(timeout=50)[0])
    assert (result["status"], result["restarts"]) == ("passed", 1)
    assert "attempt 1 ended: a process died while MPI was starting" in result["notes"]


REVOKING = """
from solvemeter.harness.launch import library

with library.started_mpi() as world:
    comm = world.Dup()
    comm.allreduce(1)
    world.Barrier()
    try:
        comm.allreduce(1) if comm.rank else comm.Revoke()
    except library.load_library().Exception:
        print("freed")
"""


@needs_ulfm
def test_a_revocation_frees_a_rank_that_is_reducing_objects():
    assert python_on_ranks(2, "-c", REVOKING, ulfm=True, timeout=30).stdout == "freed\n"


GARBAGE_AT_THE_START = """
import os, sys, time
from solvemeter.harness.launch import library
library.load_library()
from solvemeter.benchmarks.run import rank, reporting
from solvemeter.harness.records.configuration import RunConfig

def prepare(config, comm, *_):
    if comm.rank == 1 and sys.argv[1] == "death":
        os.kill(os.getpid(), 9)
    for _ in range(20):
        time.sleep(0.1)
        library.load_library().COMM_SELF.Iprobe()
    raise EOFError

rank._prepare = prepare
rank.run_in_world(RunConfig(output="run.h5", size=9, fault_mode="kill"), reporting.Reporter())
"""


@needs_ulfm
@pytest.mark.parametrize(("cause", "status"), [("death", "unrecoverable"), ("bug", "failed")])
@pytest.mark.slow
def test_an_error_after_a_death_at_the_start_is_not_the_programs_own(cause, status):
    python_on_ranks(2, "-c", GARBAGE_AT_THE_START, cause, ulfm=True)
    assert read_run(Path("run.h5")).result.status == status


@needs_ulfm
@pytest.mark.slow
@pytest.mark.parametrize("slow", [SLOW_RUN, SLOW_CG])
def test_a_crash_of_the_survivors_leads_to_a_restart(slow):
    with in_background(f"run {slow} --tolerance 1 --fault-mode kill --json") as run:
        await_checkpoints()
        for rank in ranks_of(run):
            rank.send_signal(signal.SIGSEGV)
        result = strict_json(run.communicate(timeout=90)[0])
    assert (result["status"], result["restarts"]) == ("passed", 1)
    assert result["resumed_from_step"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slow", "other"), [(f"--solver ime {SLOW_RUN}", "--seed 1"), (SLOW_CG, "--poisson 61")]
)
def test_a_job_killed_whole_resumes_from_disk(slow, other):
    with in_background(f"run {slow} -o run.h5") as run:
        await_checkpoints()
        processes.kill_all([psutil.Process(run.pid), *processes.descendants(run)])
        assert run.wait(10) == -signal.SIGKILL
    again = f"run {slow} -o run.h5 --checkpoint-every 100"
    assert "--resume" in refusal(again)
    assert "another problem" in refusal(f"{again} --resume {other}")
    result = result_of(f"{again} --resume")
    assert (result["status"], result["gflops"]) == ("passed", None)
    assert result["resumed_from_step"] >= 2
    assert read_run(Path("run-interrupted-1.h5")).result.status == "interrupted"


@pytest.mark.parametrize("solver", ["lu --size 300", "ime --size 300", CG])
def test_a_flip_is_stored_with_its_outcome_and_its_cost(solver):
    result = result_of(f"run --solver {solver} --grid 1x2 --flip 1@0.4:52 --flip 0@0.1:0 -o a.h5")
    assert (result["status"], result["flips_injected"]) == ("passed", 2)
    assert (result["flips_detected"] >= 1, result["relative_error"] < 1e-7) == (True, True)
    flip = read_run(Path("a.h5"), TABLES).rows(FlipRow)[-1]
    assert (flip.rank, flip.bit, flip.outcome) == (1, 52, "repaired")
    assert 0 < flip.cost_seconds < result["solve_seconds"]
    assert 0 < flip.cost_joules < result["solve_energy_joules"]


def flips_of(options):
    result_of(f"run --solver cg --poisson 16 {options} -o a.h5")
    return read_run(Path("a.h5"), TABLES).rows(FlipRow)


def test_a_flip_that_spoils_a_recovery_is_not_harmless():
    protected = "--grid 1x2 --tolerance 1 --protection reconstruction"
    (flip,) = flips_of(f"{protected} --flip 2@0.3:62 --fault 0@0.4")
    assert (flip.outcome, flip.cost_seconds > 0) == ("rolled back", True)


def test_a_flip_that_was_repaired_keeps_its_own_record():
    first, second = flips_of("--grid 1x1 --flip 0@step:3:62 --flip 0@step:20:0")
    assert first.detected_step < 20 <= second.detected_step


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--flip 0@0.5:64", "bits are 0 to 63"),
        ("--flip 0@0.5:32 --precision single", "bits are 0 to 31"),
        ("--flip 2@0.5", "ranks are 0 to 1"),
        ("--flip 0@step:99", "this run has 10 steps"),
        ("--flip 0,1@0.5", "write RANK@WHEN"),
        ("--flip 0@0.5 --solver scalapack", "cannot be flipped"),
    ],
)
def test_a_flip_that_cannot_occur_is_refused(options, message):
    assert message in refusal(f"run --size 100 --block 10 --grid 1x2 {options}")
