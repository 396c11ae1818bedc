"""Signals that come at the worst moment."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.machine import read_text

from support.commands import execute, wait_until

_RUN = """
import os, signal, subprocess, sys, time
from solvemeter.benchmarks.cli.main import main
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
{preparation}
sys.argv[1:] = ["measure", "--", "sh", "-c", "export RUNNER=$PPID; " + sys.argv[1]]
main()
"""


def run(preparation, script):
    return execute(sys.executable, "-c", _RUN.format(preparation=preparation), script, timeout=30)


def test_no_shell_goes_on_to_its_next_command_however_slowly_the_signals_are_sent(tmp_path):
    (tmp_path / "nest").write_text(
        "if [ $1 = 0 ]; then kill -INT $RUNNER; exec sleep 99; fi\n"
        "sh -c '. ./nest' sh $(($1 - 1)); echo went on"
    )
    slowly = "kill = os.kill; os.kill = lambda *what: (kill(*what), time.sleep(0.02))"
    done = run(slowly, "set 12; . ./nest")
    assert (done.returncode, done.stdout) == (128 + signal.SIGINT, "")


def test_a_signal_that_comes_while_the_command_starts_is_passed_on():
    signalled_start = (
        "start = subprocess.Popen\n"
        "subprocess.Popen = lambda *a, **k: (start(*a, **k), os.kill(os.getpid(), 15))[0]"
    )
    assert run(signalled_start, "exec sleep 99").returncode == 128 + signal.SIGTERM


def test_a_hangup_under_nohup_ends_nothing():
    script = "sleep 99 >&- 2>&- & echo $!; kill -HUP $RUNNER; sleep 0.2"
    done = run("signal.signal(signal.SIGHUP, signal.SIG_IGN)", script)
    left_running = psutil.Process(int(done.stdout))
    status = left_running.status()
    left_running.kill()
    assert done.returncode == 0
    assert status != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("starting_seconds", [0, 0.5])
def test_a_command_for_which_a_daemon_thread_waits_ends_with_the_program(starting_seconds):
    program = f"""
import os, subprocess, threading, time
from solvemeter.harness.launch import processes
start = subprocess.Popen
subprocess.Popen = lambda *a, **k: (start(*a, **k), time.sleep({starting_seconds}))[0]
command = ["sh", "-c", "sleep 60 & echo $! >new; mv new pid; wait"]
threading.Thread(target=lambda: processes.run(command, dies_with_parent=False), daemon=True).start()
while not os.path.exists("pid"):
    time.sleep(0.01)
"""
    assert execute(sys.executable, "-c", program).returncode == 0
    sleeper = f"/proc/{Path('pid').read_text().strip()}/cmdline"
    wait_until(lambda: not read_text(sleeper), 5)
