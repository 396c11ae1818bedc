"""Recording the bursts of this process."""

import json
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from mpi4py import MPI

from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.bursts import MOST_NAMES, Mark, ProcessBursts
from solvemeter.harness.counters.base import Counting
from solvemeter.harness.counters.selection import CounterPlan, plan_counters
from solvemeter.harness.interception import trace_folder
from solvemeter.harness.interception.calls import CALL_NAMES, PART_END, PHASE_END
from solvemeter.harness.interception.library import interposer
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.rows import NO_PART, EventRow

_NO_STEP, _LONGEST_TRACED_PHASE = -1, 200
_PHASE_END, _PART_END = map(CALL_NAMES.index, (PHASE_END, PART_END))


class Bursts:
    """From the first phase until `stop`; then they are `recorded`, until `close`.

    Each repetition may count another set of events. `whole_process` takes CPU time from all
    threads, for a BLAS with several. In a traced process, it shares the trace's logs and counters.
    """

    is_recording: ClassVar[bool] = False

    def __init__(self, options: MeasurementOptions, whole_process: bool) -> None:
        self._library, self._whole_process = interposer(), whole_process
        self._is_traced: bool = self._library.solvemeter_is_traced()
        self._redirect_failure: bytes | None = self._library.solvemeter_redirect()
        self._events: list[tuple[str | None, ...]] = []
        if self._is_traced:
            self.counters = self._counters_of_trace(options)
        else:
            self.counters = plan_counters(options.events, options.counter_source)
        self._counting = Counting()
        self._marks: list[Mark] = []
        self._phases: set[str] = set()
        self._part_codes = {NO_PART: 0}
        self._gaps: list[str] = []
        self._thread: int | None = None  # The one that is recorded first, while it is.
        self._paused_ns = 0
        self.recorded = ProcessBursts()

    def enter_phase(self, phase: str, repetition: int) -> None:
        if phase not in self._phases and len(self._phases) == MOST_NAMES:
            raise HarnessError(f"a run can have {MOST_NAMES} phase names; use them repeatedly")
        self._phases.add(phase)
        if not self._marks:
            self._start()
        with self.paused():
            if repetition == len(self._events):
                self._count(repetition)
            self._marks.append(Mark(self._paused_ns, phase, repetition))
            self._tell_trace(phase)

    def enter_part(self, part: str, step: int | None) -> None:
        if part not in self._part_codes and len(self._part_codes) == MOST_NAMES:
            raise HarnessError(f"a run can have {MOST_NAMES} part names; use them repeatedly")
        if threading.get_ident() == self._thread:
            code = self._part_codes.setdefault(part, len(self._part_codes))
            self._library.solvemeter_pause(_PART_END)
            self._library.solvemeter_resume(code, _NO_STEP if step is None else int(step))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ends the burst. The block is neither computation nor one of the program's calls."""
        if threading.get_ident() != self._thread:
            self._paused_ns = time.monotonic_ns()
            yield
            return
        self._paused_ns = self._library.solvemeter_pause(_PHASE_END)
        try:
            yield
        finally:
            self._library.solvemeter_resume(0, _NO_STEP)

    def stop(self) -> None:
        """The last burst is the one that the last pause ended."""
        logs: list[ThreadLog] = []
        if self._thread is not None:
            while (descriptor := self._library.solvemeter_log(len(logs))) >= 0:
                logs.append(ThreadLog(os.dup(descriptor)))
                logs[-1].keep_between(self._marks[0].time_ns + 1, self._paused_ns)
            if self._library.solvemeter_unlogged_threads():
                self._gaps.append("the bursts of a thread could not be written")
            self._tell_trace(None)
            self._end_recording()
        if not self.recorded.marks:
            parts = list(self._part_codes)
            self.recorded = ProcessBursts(logs, self._marks, self._events, parts, self._gaps)

    def close(self) -> None:
        self.stop()
        if self._marks:
            Bursts.is_recording = False
        for log in self.recorded.logs:
            os.close(log.descriptor)
        self.recorded.logs = []

    def event_rows(self) -> list[EventRow]:
        counted = {event for members in self._events for event in members}
        reasons = {event: "" for members in self.counters.sets for event in members}
        for event in reasons.keys() - counted:
            sets = len(self.counters.sets)
            reasons[event] = f"it does not fit beside the others; {sets} repetitions count all"
        reasons |= self.counters.refused
        return [EventRow(e, self.counters.source, not why, why) for e, why in reasons.items()]

    def _start(self) -> None:
        Bursts.is_recording = True
        if self._is_traced:
            self._thread = threading.get_ident()
            return
        if failure := self._redirect_failure:
            self._gaps.append(f"its MPI calls were not seen, since {failure.decode()}")
            return
        path = os.fsencode(Path(tempfile.gettempdir(), f"solvemeter-{secrets.token_hex(8)}"))
        most_events = max(map(len, self.counters.sets), default=0)
        if code := self._library.solvemeter_start(path, most_events, self._whole_process):
            folder = tempfile.gettempdir()
            self._gaps.append(f"its bursts could not be written in {folder}: {os.strerror(code)}")
            return
        self._thread = threading.get_ident()
        MPI.COMM_SELF.Barrier()
        if not ThreadLog(self._library.solvemeter_log(0)).rows:
            self._gaps.append("mpi4py's calls were not seen, since they reach MPI another way")

    def _end_recording(self) -> None:
        self._thread = None
        if not self._is_traced:
            self._library.solvemeter_stop()
            self._counting.close()

    def _count(self, repetition: int) -> None:
        if self._is_traced:
            self._events.append(self._trace_events)
            return
        self._counting.close()
        counting = self._counting = self.counters.start(repetition) if self._thread else Counting()
        self._events.append(counting.events)
        self._library.solvemeter_count(counting.reader, counting.handle, len(counting.events))

    def _counters_of_trace(self, options: MeasurementOptions) -> CounterPlan:
        asked = trace_folder.read_events(Path(os.environ[trace_folder.FOLDER_VARIABLE]))
        counts = self._library.solvemeter_counts
        self._trace_events = tuple(e if counts(place) else None for place, e in enumerate(asked))
        counted = list(filter(None, self._trace_events))
        refused = {e: "the trace does not count it" for e in options.events if e not in counted}
        return CounterPlan("perf" if counted else "clocks", [counted] if counted else [], refused)

    def _tell_trace(self, phase: str | None) -> None:
        if self._is_traced:
            name = json.dumps(phase and phase[:_LONGEST_TRACED_PHASE])
            self._library.solvemeter_mark_phase(self._paused_ns, name.encode())
