"""An estimate of energy has all of a job's CPU time, and nobody else's."""

import shlex
import sys
from pathlib import Path

import pytest

from solvemeter.harness.launch import processes
from solvemeter.harness.storage.run_file import read_run

from support.commands import execute, solvemeter, strict_json

SPIN = "import time\nwhile time.process_time() < 0.4: pass\nopen('spun', 'a').write('x')"
WORKER = shlex.join([sys.executable, "-S", "-c", SPIN])


@pytest.mark.parametrize("sampler", ["", "--node-launcher env --nodes 1"], ids=["here", "agent"])
def test_workers_that_nobody_waits_for_count_once_and_a_stranger_does_not(sampler):
    Path("spun").touch()
    script = f"({WORKER} &); env -i {WORKER}; sh -c {shlex.quote(WORKER + '; true')}"
    script += "; until grep -q xxx spun; do sleep 0.1; done; sleep 0.2"
    with processes.running(["sh", "-c", "while :; do :; done"]):
        result = strict_json(solvemeter(f"measure --json {sampler} -- sh -c", script).stdout)
    # An agent misses what an orphan has used since the last sample.
    assert 10 * (1.05 if sampler else 1.2) <= result["energy_joules"] < 10 * 1.5
    assert result["energy_complete"] is True


def test_a_sessions_estimate_has_its_children_whether_or_not_they_have_ended():
    program = f"""
import subprocess, solvemeter
with solvemeter.Session("own.h5"):
    subprocess.run({WORKER!r}, shell=True)
    living = subprocess.Popen({WORKER!r} + "; echo; read x", shell=True, stdin=-1, stdout=-1)
    living.stdout.readline()
"""
    assert execute(sys.executable, "-c", program).returncode == 0
    assert 10 * 0.78 <= read_run(Path("own.h5")).result.energy_joules < 10 * 1.2
