"""Reporting each test of the files `*_on_ranks.py` by its own name, for each number of ranks.

Starting MPI takes seconds, so each worker of pytest keeps one job for each number of ranks, and
asks it for one test after another. A failure ends that job, and the next test starts a new one.
`ranks.py` is the other side.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from threading import Thread

import pytest

from solvemeter.harness.counters import perf, selection
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement

from support.commands import ROOT, SUITE_RANKS

REPORT, SERVING = "@report ", "SOLVEMETER_TEST_SERVING"
_MARKS = {2: "alone", 4: "crowded", 6: "crowded"}
_TEST_SECONDS, _END_SECONDS = 300, 10
_OPTIONS = ("-q", "-s", "-p", "no:cacheprovider", "-p", "no:xdist", "-p", "no:hypothesispytest")


class RanksFailed(Exception):
    pass


class Job:
    """pytest under mpiexec, which runs the tests whose names it reads from standard input."""

    running = {}  # noqa: RUF012

    def __init__(self, ranks):
        launch, self._lines = Launcher.find().plan(Placement(ranks)), SimpleQueue()
        files = sorted(ROOT.glob("tests/**/*_on_ranks.py"))
        command = [*launch.command, sys.executable, "-m", "pytest", "--with-mpi", *_OPTIONS, *files]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._ranks, self._stack = ranks, ExitStack()
        job = processes.running(command, launch.environment | {SERVING: "1"}, False, **streams)
        self._process = self._stack.enter_context(job)
        Thread(target=self._listen, daemon=True).start()
        Job.running[ranks] = self

    def run(self, name):
        print(name, file=self._process.stdin, flush=True)
        output = []
        try:
            while (line := self._lines.get(timeout=_TEST_SECONDS)) is not None:
                if REPORT in line:
                    # Another rank's output may follow on the same line.
                    return json.JSONDecoder().raw_decode(line.partition(REPORT)[2])[0]
                output.append(line)
        except Empty:
            output.append(f"the ranks gave no answer in {_TEST_SECONDS} s")
        self.end()
        raise RanksFailed("".join(output))

    def end(self):
        del Job.running[self._ranks]
        with self._stack, suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(_END_SECONDS)

    def _listen(self):
        for line in self._process.stdout:
            self._lines.put(line)
        self._lines.put(None)


class RankTest(pytest.Item):
    def __init__(self, *, function, ranks, **options):
        super().__init__(**options)
        self._function, self._ranks = function, ranks
        if any(mark.name == "slow" for mark in function.own_markers):
            self.add_marker("slow")
        if ranks in _MARKS:
            self.add_marker(_MARKS[ranks])

    def runtest(self):
        job = Job.running.get(self._ranks) or Job(self._ranks)
        if reason := job.run(self._function.nodeid)["skipped"]:
            # Where the kernel lets perf count, and PAPI has a libpfm for this CPU, PAPI must too.
            assert not (os.environ.get("SOLVEMETER_LIBPFM") and _is_papis_fault(reason)), reason
            pytest.skip(reason)

    def repr_failure(self, excinfo, style=None):
        is_of_ranks = isinstance(excinfo.value, RanksFailed)
        return str(excinfo.value) if is_of_ranks else super().repr_failure(excinfo, style)

    def reportinfo(self):
        return self.path, self._function.reportinfo()[1], self.name


class RankModule(pytest.Module):
    def collect(self):
        functions = list(super().collect())
        return [
            RankTest.from_parent(
                self, name=f"{each.name}[ranks{ranks}]", function=each, ranks=ranks
            )
            for ranks in SUITE_RANKS
            for each in functions
        ]


def _is_papis_fault(reason):
    return "papi:" in reason and not selection.counting_error(perf, ["perf::PAGE-FAULTS"])


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name.endswith("_on_ranks.py"):
        return RankModule.from_parent(parent, path=module_path)
    return None


def pytest_sessionfinish():
    for job in list(Job.running.values()):
        job.end()
