"""Opening the binary logs of a run's processes: their bursts, definitions and other records."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO

from solvemeter.harness.assembly.history import History, Process
from solvemeter.harness.interception.calls import CALL_NAMES, PHASE_END
from solvemeter.harness.interception.logs import BURST_FIELDS, Fields, ThreadLog
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import Spool

_DAMAGED = "the bursts in the spool are missing or damaged"


class _Files:
    """A spool's files of logs. Only one is open at a time, since a job may have thousands."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._open: dict[str, BinaryIO] = {}

    def descriptor_of(self, name: str) -> int:
        if name not in self._open:
            self.close()
            self._open[name] = self._spool.open_bursts(name)
        return self._open[name].fileno()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class _File:
    """One of a spool's files of logs, which is opened whenever it is read."""

    def __init__(self, files: _Files, name: str) -> None:
        self._files, self._name = files, name

    def fileno(self) -> int:
        return self._files.descriptor_of(self._name)


class ProcessLogs:
    """The logs of the process that represents one rank.

    `bursts` maps each thread's number to its log, restricted to the bursts that belong to the run.
    A process that was killed keeps its bursts even beyond the end of the run, which is the last
    sample of the meters. `gaps` has the reasons why the process's time outside MPI is not known.
    """

    def __init__(self, history: History, process: Process, files: _Files) -> None:
        self.process, self._files = process, files
        self._moves = {each.file: (each.into, each.offset) for each in history.all(events.HandedIn)}
        is_traced, marks = history.kind == "traced", process.marks
        self.gaps = [each.text for each in process.all(events.Gap)]
        if not process.left:
            cut = "ends before MPI_Finalize" if is_traced else "was cut off"
            self.gaps.append(f"the record {cut}, so it is partial")
        self.bursts: dict[int, ThreadLog] = {}
        for content, fields in BURST_FIELDS.items():
            logs, is_whole = self.open(content, fields)
            self.bursts |= logs
            self.gaps += [] if is_whole else [_DAMAGED]
        for log in () if is_traced else self.bursts.values():
            log.keep_between(marks[0].time_ns, process.left.time_ns if process.left else math.inf)
            if not process.left:  # Its last changes of phase may not have been written.
                log.end_at_call(CALL_NAMES.index(PHASE_END), marks[-1].time_ns)

    def open(self, content: str, fields: Fields) -> tuple[dict[int, ThreadLog], bool]:
        """Return the logs with a certain content by thread, and whether none had to be left out.

        A log is left out if it is missing or damaged. `fields` describes the rows.
        """
        wanted = [each for each in self.process.all(events.LogOpened) if each.content == content]
        logs = {}
        for opened in wanted:
            name, base = self._moves.get(opened.file, (opened.file, 0))
            with suppress(OSError):
                file = _File(self._files, name)
                logs[opened.thread] = ThreadLog(file, opened.offset, fields, base)
        return logs, {each.thread for each in wanted} == logs.keys()

    def definitions(self, kind: str) -> list[list[Any]]:
        """Return the fields of each definition of one kind, in the order of their writing."""
        return [fields for each, *fields in self.all_definitions if each == kind]

    @cached_property
    def all_definitions(self) -> list[list[Any]]:
        """The process's definitions, each as its kind and its fields; see native/definitions.h."""
        parsed = []
        for log in self.open("definitions", [("text", "V16")])[0].values():
            for line in log.read_all().tobytes().replace(b"\0", b"").splitlines():
                with suppress(ValueError):  # A kill may have cut the last line.
                    parsed.append(json.loads(line.decode(errors="surrogateescape")))
        return parsed


@contextmanager
def open_logs(history: History, ranks: Mapping[int, Process]) -> Iterator[dict[int, ProcessLogs]]:
    """Open the logs of a run's processes, and yield them by rank."""
    with closing(_Files(history.spool)) as files:
        yield {rank: ProcessLogs(history, process, files) for rank, process in ranks.items()}
