"""Real jobs that are terminated or killed. tests/cluster/soak.py does this at random moments."""

import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import SOLVEMETER, execute, has_recorded, refusal, result_of, wait_until

METER = "--meter-command", "printf 'node 100 W'"
REPEATED = "run", "--size", "300", "--grid", "1x2", "--repeat", "1000", "-o", "job.h5", *METER
# Rank 0 then waits in MPI for ever, where no handler of Python's can run.
SESSION = """
import signal, sys, time, solvemeter
with solvemeter.Session("job.h5", meter_command="printf 'node 100 W'") as session:
    if sys.argv[1:]:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for _ in range(6000):
        session.comm.Barrier()
    time.sleep(0.9)
    with session.phase("ready"):
        time.sleep(99) if session.comm.rank or sys.argv[1:] else session.comm.recv()
"""


@contextmanager
def job(*words, ranks=None):
    launch = Launcher.find().plan(Placement(ranks or 1))
    command = [*(launch.command if ranks else ()), *words]
    with processes.running(command, launch.environment, start_new_session=True) as process:
        yield process


def signal_all(process, number):
    family = [psutil.Process(process.pid), *processes.descendants(process)]
    for member in family:
        if member.is_running():
            processes.kill_all([member]) if number == signal.SIGKILL else member.send_signal(number)
    process.wait(30)
    wait_until(lambda: not any(map(processes.status_of, family)))


def leftovers():
    return [*Path().glob("*spool*"), *Path().glob(".solvemeter-*")]


def assert_interrupted(number, ranks=None):
    if ranks and number == signal.SIGTERM:
        # Open MPI may kill the rank that writes the file. A detached process then finishes it.
        wait_until(lambda: not leftovers())
    assert Path("job.h5").exists() == (number == signal.SIGTERM)
    result = result_of("recover job.h5")
    assert (result["status"], result["energy_measured"]) == ("interrupted", True)
    assert result["energy_joules"] == pytest.approx(100 * result["seconds"], rel=0.01)
    assert not leftovers()
    return read_run(Path("job.h5"), TABLES)


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, None), (signal.SIGKILL, None), (signal.SIGTERM, 2)]
)
@pytest.mark.slow
def test_a_run_keeps_its_finished_repetitions(number, ranks):
    with job(*SOLVEMETER, *REPEATED, ranks=ranks) as process:
        wait_until(lambda: has_recorded('"solve",12]'))
        samples = sum(path.read_text().count('"site"') for path in Path().glob("*/*.samples"))
        wait_until(lambda: has_recorded('"site"', samples + 2))
        signal_all(process, number)
    run = assert_interrupted(number, ranks)
    assert set(run.tables["repetitions"]["status"]) == {"passed"}
    assert run.solve.repetitions >= 12 and run.solve.gflops > 0
    assert set(run.tables["bursts"]["rank"]) == {0, 1}
    assert ranks or process.returncode == (143 if number == signal.SIGTERM else -number)
    assert "interrupted" in refusal("table job.h5")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_session_whose_first_rank_waits_in_mpi(number):
    with job(sys.executable, "-c", SESSION, ranks=2) as process:
        wait_until(lambda: has_recorded('"ready"', 2))
        signal_all(process, number)
    bursts = assert_interrupted(number, ranks=2).tables["bursts"]
    assert (bursts["call"] == "MPI_Barrier").sum() == 2 * 6000


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_bursts_after_the_last_sample_of_a_slow_meter_are_kept(number):
    program = f"""
import signal, time, solvemeter
meter = "sh -c 'test -e stalled && exec sleep 1.5; echo node 100 W'"
with solvemeter.Session("job.h5", meter_command=meter) as session:
    time.sleep(0.5)
    open("stalled", "w").close()
    time.sleep(0.3)
    for _ in range(100):
        session.comm.Barrier()
    signal.raise_signal({number})
    time.sleep(99)
"""
    assert execute(sys.executable, "-c", program).returncode == -number
    assert result_of("recover job.h5")["status"] == "interrupted"
    assert result_of("show job.h5")["mpi_calls"]["MPI_Barrier"]["calls"] == 100


@pytest.mark.slow
def test_a_killed_session_ends_at_its_death_and_not_at_the_last_reading_of_a_slow_meter():
    program = """
import signal, time, solvemeter
with solvemeter.Session("job.h5", meter_command="sh -c 'sleep 1.2; echo node 100 W'"):
    began = time.monotonic()
    time.sleep(1.5)
    print(time.monotonic() - began, flush=True)
    signal.raise_signal(signal.SIGKILL)
"""
    lived_seconds = float(execute(sys.executable, "-c", program).stdout)
    wait_until(lambda: has_recorded('"sample","site"', 3))
    result = assert_interrupted(signal.SIGKILL).result
    assert result.seconds == pytest.approx(lived_seconds, abs=0.5)


def test_a_session_whose_program_answers_sigterm_by_exiting_with_0():
    with job(sys.executable, "-c", SESSION, "graceful") as process:
        wait_until(lambda: has_recorded('"ready"'))
        signal_all(process, signal.SIGTERM)
    assert process.returncode == 0
    assert_interrupted(signal.SIGTERM)


@pytest.mark.slow
def test_a_session_that_keeps_the_interpreters_lock_is_sampled_until_it_is_terminated():
    opening = f"solvemeter.Session('job.h5', meter_command={METER[1]!r})"
    with job(
        sys.executable, "-c", f"import solvemeter\nwith {opening}: sum(range(10**12))"
    ) as process:
        wait_until(lambda: has_recorded('"site"', 4))
        signal_all(process, signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM
    result = result_of("recover job.h5")
    # The signal takes its course after 5 s.
    assert result["status"] == "interrupted" and result["seconds"] > 5
    assert result["energy_joules"] == pytest.approx(100 * result["seconds"], rel=0.01)


AS_CONTAINER = "unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"


@pytest.mark.parametrize(
    ("starter", "prelude"),
    [(AS_CONTAINER, ""), ((), "sys.executable = '/opt/application'")],
    ids=["first of a container", "embedded"],
)
def test_any_session_is_sampled_while_it_keeps_the_interpreters_lock(starter, prelude):
    if starter and execute(*starter, "true").returncode:
        pytest.skip("this user may not make a namespace of processes")
    program = f"""
import ctypes, signal, sys, time
{prelude}
import solvemeter
with solvemeter.Session("job.h5", meter_command={METER[1]!r}):
    wait = b"until [ $(cat */*.samples | grep -c site) -gt 4 ]; do sleep 0.1; done"
    ctypes.PyDLL(None).system(wait)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(99)
"""
    done = execute(*starter, sys.executable, "-c", program)
    assert done.returncode == (128 + signal.SIGTERM if starter else -signal.SIGTERM)
    assert_interrupted(signal.SIGTERM)


@pytest.mark.slow
def test_a_killed_trace_is_recovered_by_show():
    launcher = Launcher.find().plan(Placement(2)).command
    words = "trace", "-o", "t.h5", "--", *launcher, sys.executable, "-c", SESSION
    with job(*SOLVEMETER, *words) as process:
        wait_until(lambda: has_recorded('"ready"', 4))
        signal_all(process, signal.SIGKILL)
    # The session's bursts lie in the trace's spool, which goes first.
    for name, least in (("t.h5", 12001), ("job.h5", 12000)):
        result = result_of("show", name)
        assert result["status"] == "interrupted"
        assert least <= result["mpi_calls"]["MPI_Barrier"]["calls"] < 12020


@pytest.mark.slow
def test_a_command_that_uses_all_of_its_grace_has_its_file_before_it_is_killed():
    words = "measure", "-o", "job.h5", *METER, "sh", "-c", "trap '' TERM; touch begun; sleep 99"
    with job(*SOLVEMETER, *words) as process:
        wait_until(Path("begun").exists)
        process.terminate()
        wait_until(Path("job.h5").exists)
        early = read_run(Path("job.h5")).result
        wait_until(lambda: has_recorded('"site"', 8))
        signal_all(process, signal.SIGKILL)
    assert (early.status, early.error) == ("interrupted", "the job was ended by SIGTERM")
    assert result_of("recover job.h5")["seconds"] > early.seconds
