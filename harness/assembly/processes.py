"""What a traced process has left in the trace's folder. native/journal.c writes it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from solvemeter.harness.assembly.bursts import Mark, ProcessBursts
from solvemeter.harness.assembly.phases import MAIN, STARTUP, marks_of
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception import trace_folder
from solvemeter.harness.interception.calls import CALL_NAMES, ENDING_CALLS
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.storage.rows import RankRow


class TracedProcess:
    """Its times are on its node's clock. It may have been killed at any moment."""

    def __init__(self, journal: Path, events: Sequence[str]) -> None:
        self._journal = journal
        whole_lines = journal.read_bytes().decode(errors="backslashreplace").split("\n")[:-1]
        facts = [(fact, text) for fact, _, text in (line.partition(" ") for line in whole_lines)]
        self._said = {fact: text.strip() for fact, text in facts}
        self.node, self.mpi = self._said.get("node", ""), self._said.get("mpi")
        self.program = tuple(dict(facts).get("program", "").split("\x1f"))
        self.rank, self.ranks = map(int, self._said.get("rank", "0 0").split())
        self.event_errors = [int(text) for fact, text in facts if fact == "event"]
        pairs = zip(events, self.event_errors, strict=False)
        self.events = [None if error else event for event, error in pairs]
        self.counter_source = "perf" if any(self.events) else "clocks"
        self._usage_ns = [list(map(int, text.split())) for fact, text in facts if fact == "usage"]

        #: When MPI's start returned, and when its end was called.
        self.started_ns: int | None = None
        self.ended_ns: int | None = None
        self.marks: list[Mark] = []
        with self._logs() as logs:
            self._rows = [log.rows for log in logs]
            if logs and logs[0].rows:
                first, last = logs[0].row(0), logs[0].row(logs[0].rows[-1])
                self.started_ns = int(first["end_ns"] + max(first["call_ns"], 0))
                has_ended = CALL_NAMES[last["call"]] in ENDING_CALLS
                self.ended_ns = int(last["end_ns"]) if has_ended else None
                self.marks = [Mark(0, STARTUP), Mark(self.started_ns, MAIN), *marks_of(facts)]

    @property
    def failure(self) -> str | None:
        """Why it has no bursts at all."""
        if self.started_ns is not None:
            return None
        return self._said.get("untraced", "it ended as soon as MPI had started")

    @property
    def rows(self) -> int:
        return sum(map(len, self._rows))

    @property
    def unix_offset_ns(self) -> int:
        """The time of day, less its clock."""
        monotonic_ns, unix_ns = map(int, self._said["clocks"].split())
        return unix_ns - monotonic_ns

    @contextmanager
    def bursts(self) -> Iterator[ProcessBursts]:
        gaps = ["the bursts of a thread could not be written"] * ("unlogged" in self._said)
        if self.ended_ns is None:
            gaps.append("the record ends before MPI_Finalize, so it is partial")
        with self._logs() as logs:
            for log, rows in zip(logs, self._rows, strict=False):
                log.rows = rows  # A process that outlives its launcher goes on.
            yield ProcessBursts(logs[: len(self._rows)], self.marks, [self.events], gaps=gaps)

    def cpu_seconds_between(self, boundaries_ns: Floats) -> Floats:
        """What it used before MPI started falls in the first interval."""
        times_ns, cpu_ns = np.array(self._usage_ns, float).T
        return np.diff([0, *np.interp(boundaries_ns[1:], times_ns, cpu_ns)]) / 1e9

    def rank_row(self, rank: int) -> RankRow:
        said, peak = self._said, self._said.get("peak_memory")
        place = self.node, int(said["pid"]), said.get("binding", ""), said.get("cpu", "")
        cpu_seconds = self._usage_ns[-1][1] / 1e9 if peak else None
        peak_bytes = int(peak.split()[0]) * 1024 if peak else None
        return RankRow(
            rank, "compute", *place, "", self.counter_source, cpu_seconds, None, peak_bytes
        )

    @contextmanager
    def _logs(self) -> Iterator[list[ThreadLog]]:
        with ExitStack() as stack:
            logs = []
            for path in trace_folder.log_paths(self._journal):
                logs.append(ThreadLog(os.open(path, os.O_RDONLY)))
                stack.callback(os.close, logs[-1].descriptor)
            yield logs


def read_processes(folder: Path) -> list[TracedProcess]:
    events = trace_folder.read_events(folder)
    return [TracedProcess(path, events) for path in trace_folder.journal_paths(folder)]
