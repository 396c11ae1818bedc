"""Running solvemeter as a user does, always under a time-out."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.launch import library, processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement

from support.forking import forked_solvemeter

SOLVEMETER = processes.SOLVEMETER
FIXTURES = Path(__file__).parents[1] / "fixtures"
ROOT = Path(__file__).parents[2]
SUITE_RANKS = (1, 2, 4, 6)

needs_ulfm = pytest.mark.skipif(library.vendor() != library.OPEN_MPI, reason="this MPI has no ULFM")


def execute(*command, env=None, timeout=120):
    words, pipes = (
        [str(word) for word in command],
        dict.fromkeys(["stdout", "stderr"], subprocess.PIPE),
    )
    with processes.running(words, env, **pipes) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def on_ranks(ranks, *command, ulfm=False, env=None, timeout=120):
    launch = Launcher.find().plan(Placement(ranks, ulfm=ulfm))
    return execute(*launch.command, *command, env=launch.environment | (env or {}), timeout=timeout)


def python_on_ranks(ranks, *arguments, **options):
    return on_ranks(ranks, sys.executable, *arguments, **options)


def solvemeter(line, *more, exit_code=0, **options):
    # The monitor forks, which it must do in a process like a user's.
    start = partial(execute, *SOLVEMETER) if line.startswith("monitor") else forked_solvemeter
    done = start(*line.split(), *more, **options)
    assert done.returncode == exit_code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def result_of(line, *more, **options):
    return strict_json(solvemeter(line, *more, "--json", **options).stdout)


def refusal(line, *more, **options):
    """The one line that bad input gets."""
    done = solvemeter(line, *more, exit_code=2, **options)
    assert done.stdout == ""
    (message,) = done.stderr.splitlines()
    return message


@contextmanager
def in_background(line, *more, env=None):
    command = [*SOLVEMETER, *line.split(), *map(str, more)]
    with processes.running(
        command, env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        yield process


def ranks_among(family):
    """Those that a launcher gave a number, in that order."""
    numbered = []
    for process in family:
        with suppress(psutil.Error):
            environment = process.environ()
            if number := environment.get("PMIX_RANK") or environment.get("PMI_RANK"):
                numbered.append((int(number), process.pid, process))
    return [process for *_, process in sorted(numbered)]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def has_recorded(text, times=1):
    """Whether the journals of the spools in the working folder have the text so many times."""
    with suppress(OSError):
        journals = (p for p in Path().rglob("*.spool-*/*") if p.suffix in (".events", ".samples"))
        return sum(path.read_text().count(text) for path in journals) >= times
    return False


def shared_data(name):
    folder = os.environ.get("SOLVEMETER_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"SOLVEMETER_TEST_DATA does not name a folder with {name}")
    return Path(folder, name)


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path
