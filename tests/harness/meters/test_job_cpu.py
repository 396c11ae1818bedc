"""An estimate of energy has all of a job's CPU time, and nobody else's."""

import shlex
import sys
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.launch import processes
from solvemeter.harness.meters.job_cpu import JobCpu
from solvemeter.harness.storage.run_file import read_run

from support.commands import execute, solvemeter, strict_json, wait_until

SPIN = "import time\nwhile time.process_time() < 0.4: pass\nopen('spun', 'a').write('x')"
WORKER = shlex.join([sys.executable, "-S", "-c", SPIN])
WITHOUT_INTERPRETER = "sys.executable = sys.exec_prefix = '/absent'"
ADOPTING = "import ctypes; ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER"


@pytest.mark.parametrize("sampler", ["", "--node-launcher env --nodes 1"], ids=["here", "agent"])
@pytest.mark.slow
def test_workers_that_nobody_waits_for_count_once_and_a_stranger_does_not(sampler):
    Path("spun").touch()
    script = f"({WORKER} &); env -i {WORKER}; sh -c {shlex.quote(WORKER + '; true')}"
    script += "; until grep -q xxx spun; do sleep 0.1; done; sleep 0.2"
    with processes.running(["sh", "-c", "while :; do :; done"]):
        result = strict_json(solvemeter(f"measure --json {sampler} -- sh -c", script).stdout)
    # For an agent, the orphan's last moments are a race with the process that waits for it.
    assert 10 * (1.05 if sampler else 1.2) <= result["energy_joules"] < 10 * 1.5
    assert result["energy_complete"] is True


def test_ranks_that_a_daemon_waits_for_count_to_their_end_however_rare_the_samples_are():
    job = JobCpu("IN_JOB")
    job.read()
    # As slurmstepd does, the daemon lacks the variable, and ends soon after its ranks.
    with job.watching(), processes.running(["sh", "-c", "while :; do :; done"]):
        execute("sh", "-c", f"IN_JOB=1 {WORKER}; IN_JOB=1 {WORKER}; sleep 0.1")
        assert 0.77 <= job.read()[0] < 1


def test_a_process_that_is_read_while_it_is_being_reaped_counts_once(monkeypatch):
    job = JobCpu("IN_JOB")
    job.read()
    stopping = shlex.join([sys.executable, "-S", "-c", SPIN + "\ntime.sleep(60)"])
    with processes.running(["sh", "-c", f"{stopping}; sleep 60"], {"IN_JOB": "1"}) as shell:
        wait_until(Path("spun").exists)
        (worker,), reader = psutil.Process(shell.pid).children(), psutil._pslinux.Process
        job.read()
        with monkeypatch.context() as patch:
            # This is what /proc shows for some microseconds, once the parent has the child's time.
            ppid = reader.ppid
            patch.setattr(reader, "ppid", lambda each: 0 if each.pid == worker.pid else ppid(each))
            job.read()
        worker.kill()
        wait_until(lambda: not worker.is_running())
        seconds, unseen_seconds, _ = job.read()
    assert (0.35 < seconds < 0.6, unseen_seconds) == (True, 0)


@pytest.mark.parametrize("has_own_init", [False, True], ids=["alone", "below an init"])
def test_a_worker_whose_launcher_exits_without_waiting_for_it_counts_once(has_own_init):
    launcher = f"""import os, time
worker = os.posix_spawn({sys.executable!r}, {shlex.split(WORKER)}, os.environ)
os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
time.sleep(0.3)
os._exit(0)"""
    script = shlex.join([sys.executable, "-S", "-c", launcher]) + "; sleep 0.3"
    # Like a container's init, this process adopts the job's orphans and waits for them.
    init = f"""{ADOPTING}
import os, sys
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
while os.wait()[0] != child: pass"""
    prefix = [sys.executable, "-S", "-c", init] if has_own_init else []
    result = strict_json(solvemeter("measure --json --", *prefix, "sh", "-c", script).stdout)
    assert 0.39 <= result["cpu_seconds"] < 0.6


def test_children_whose_time_linux_discards_are_counted_as_unseen():
    parent = f"""import signal, subprocess
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
subprocess.run({shlex.split(WORKER)})"""
    job = JobCpu("IN_JOB")
    with job.watching():
        execute(sys.executable, "-S", "-c", parent, env={"IN_JOB": "1"})
        seconds, unseen_seconds, _ = job.read()
    assert (seconds > 0.2, unseen_seconds) == (True, 0.1)


@pytest.mark.parametrize(
    "prelude",
    [
        "import resource; resource.setrlimit(10, (1024, 1024))  # The limit on file locks.",
        WITHOUT_INTERPRETER,
        ADOPTING,
    ],
    ids=["agent", "own threads", "hidden agent"],
)
@pytest.mark.slow
def test_a_sessions_estimate_has_its_children_and_their_orphans(prelude):
    program = f"""
import os, subprocess, sys, time
{prelude}
import solvemeter
with solvemeter.Session("own.h5") as session:
    subprocess.run({WORKER!r}, shell=True)
    if not (child := os.fork()):
        if not os.fork():
            os.setsid()
            exec({SPIN!r})
            time.sleep(3)
        os._exit(0)
    assert os.wait()[0] == child
    while open("spun").read() != "xx":
        time.sleep(0.05)
"""
    with processes.running(["sh", "-c", "while :; do :; done"]):
        assert (
            processes.run(
                [sys.executable, "-c", program], None, 60, stdout=None, stderr=None
            ).returncode
            == 0
        )
    result = read_run(Path("own.h5")).result
    assert 10 * 0.75 <= result.energy_joules < 10 * 1.1 and result.energy_complete


@pytest.mark.parametrize("prelude", ["", WITHOUT_INTERPRETER], ids=["agent", "own threads"])
def test_a_sessions_first_orphan_counts_although_it_ends_between_two_samples(prelude):
    program = f"""
import subprocess, sys, time
{prelude}
import solvemeter
with solvemeter.Session("own.h5", sample_seconds=30):
    subprocess.run({WORKER!r} + " &", shell=True, stdout=subprocess.PIPE)
    time.sleep(0.1)
"""
    # As an init should, `measure` waits for an orphan at once, so that no zombie is left to read.
    solvemeter("measure -o outer.h5 --", sys.executable, "-c", program)
    assert 10 * 0.2 <= read_run(Path("own.h5")).result.energy_joules < 10 * 0.6


@pytest.mark.parametrize("prelude", ["", ADOPTING], ids=["agent", "hidden agent"])
def test_a_session_gives_its_program_no_child_to_wait_for(prelude):
    program = f"""
import contextlib, os, solvemeter
{prelude}
with solvemeter.Session("own.h5"), contextlib.suppress(ChildProcessError):
    print(os.waitpid(-1, os.WNOHANG))
"""
    done = execute(sys.executable, "-c", program)
    assert (done.returncode, done.stdout) == (0, "")
