"""Recording this process's bursts with the interposer, the library that `trace` also preloads."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mpi4py import MPI

from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.bursts import MAX_NAMES
from solvemeter.harness.counters.base import ActiveCounters
from solvemeter.harness.counters.for_trace import parse_choice
from solvemeter.harness.counters.selection import CounterPlan, plan_counters
from solvemeter.harness.interception.calls import CALL_NAMES, PART_END, PHASE_END
from solvemeter.harness.interception.library import (
    address_of,
    first_log_of_bursts,
    interposer,
    log_labels,
)
from solvemeter.harness.machine import node_name
from solvemeter.harness.recording._parts import PartMarker
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.records.result import MAIN, NO_PART, EventRow
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import BURSTS, Spool, file_name

_NO_STEP, _LONGEST_TRACED_PHASE = -1, 200
_PHASE_END, _PART_END = map(CALL_NAMES.index, (PHASE_END, PART_END))


class Bursts:
    """The recorder of this process's bursts and their counters, from `start` until `stop`.

    `process` is the name of this process in the spool. Each repetition may count a different set of
    events. `whole_process` takes the CPU time of all threads, as a multithreaded BLAS needs. A
    process that runs under `trace` uses the trace's logs and counters.
    """

    def __init__(
        self, spool: Spool, process: str, options: MeasurementOptions, whole_process: bool
    ) -> None:
        self._spool, self._process, self._whole_process = spool, process, whole_process
        self._library = interposer()
        self._trace_file: bytes | None = self._library.solvemeter_traced_into()
        self._redirect_failure: bytes | None = self._library.solvemeter_redirect()
        self._trace_rows: list[EventRow] = []
        if self._trace_file:
            self.counters = self._counters_of_trace(options)
        else:
            self.counters = plan_counters(options.events, options.counter_source)
        self._counting = ActiveCounters()
        self._counted: set[str] = set()
        self._failures: list[str] = []
        self._part_codes = {NO_PART: 0}
        #: The function that labels the following bursts with a part and a step. Its `thread` is the
        #: one that started the recording, until that stops, and is otherwise 0.
        self.enter_part = PartMarker(address_of("enter_part"), _PART_END, self._code_of_part)
        self._announced_logs = 0
        #: The file of the bursts, and the name by which the spool knows it.
        self.file: BinaryIO | None = None
        self.file_name = ""

    @property
    def _thread(self) -> int:
        return self.enter_part.thread

    def start(self) -> None:
        """Start recording bursts. If that is not possible, record the reason in the spool."""
        if self._trace_file:
            self.file_name = os.fsdecode(self._trace_file)
            self.enter_part.thread = threading.get_ident()
            self._spool.borrow_bursts(Path(self.file_name).parent)
            with suppress(OSError):
                self.file = Path(self.file_name).open("r+b", 0)  # noqa: SIM115
        elif failure := self._redirect_failure:
            self._note_gap(f"the MPI calls were not seen, since {failure.decode()}")
        else:
            self._start_own_log()
        self.announce_logs()

    def count(self, repetition: int) -> None:
        """Switch to the hardware events that a repetition counts, and name them in the spool.

        Call this only inside `paused`. Under `solvemeter trace`, the trace's own counters keep
        running instead.
        """
        if self._trace_file:
            columns = [event for members in self.counters.sets for event in members]
        else:
            self._counting.close()
            self._counting = self.counters.start(repetition) if self._thread else ActiveCounters()
            reader, handle = self._counting.reader, self._counting.handle
            columns = list(self._counting.events)
            self._library.solvemeter_count(reader, handle, len(columns))
            self._failures += filter(None, [self._counting.failure])
        self._spool.record(events.Counting(self._process, [*columns]), at_once=False)
        if repetition == 0 or self._failures or not self._counted.issuperset(columns):
            self._counted.update(columns)
            source = "clocks" if self._failures and not self._counted else self.counters.source
            problems = tuple(dict.fromkeys([*self.counters.problems, *self._failures]))
            counted = events.Counted(self._process, self._event_rows(), source, problems)
            self._spool.record(counted, at_once=False)

    def _code_of_part(self, part: str) -> int:
        """Return a part's code, or raise `HarnessError` if there are too many part names."""
        if part not in self._part_codes:
            if len(self._part_codes) == MAX_NAMES:
                raise HarnessError(f"a run can have at most {MAX_NAMES} part names; reuse them")
            self._part_codes[part] = len(self._part_codes)
            self._spool.record(events.PartNamed(self._process, part))
        return self._part_codes[part]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """End the current burst, and record neither computation nor MPI calls within the block.

        The bursts after the block have no part or step. On any thread but the one that started the
        recording, this does nothing.
        """
        if threading.get_ident() != self._thread:
            yield
            return
        self._library.solvemeter_pause(_PHASE_END)
        try:
            yield
        finally:
            self._library.solvemeter_resume(0, _NO_STEP)

    def mark_phase_in_trace(self, time_ns: int, phase: str = MAIN) -> None:
        """Record a change of phase in the enclosing trace, if this process runs under one."""
        if self._trace_file:
            name = json.dumps(phase[:_LONGEST_TRACED_PHASE])
            self._library.solvemeter_mark_phase(time_ns, name.encode())

    def announce_logs(self) -> None:
        """Record in the spool where each log is that was opened since the last time."""
        for log in log_labels(self._announced_logs) if self._thread else ():
            place = self.file_name, log.offset, log.content.decode()
            self._spool.record(events.LogOpened(self._process, log.thread, *place))
            self._announced_logs += 1

    def stop(self) -> None:
        """Stop recording bursts. The time since the last use of `paused` is not recorded."""
        if self._thread:
            self.announce_logs()
            if self._library.solvemeter_unlogged_threads():
                self._note_gap("the bursts of a thread could not be written")
            self.enter_part.thread = 0
            self._library.solvemeter_stop()
            self._counting.close()

    def _start_own_log(self) -> None:
        """Start recording into the spool, or else into the first writable overflow directory.

        If none can be written, or mpi4py's calls are not intercepted, record that in the spool.
        """
        for path in self._spool.places_for(file_name(node_name(), BURSTS)):
            try:
                self.file = self._start_log_in(path)
                break
            except OSError as error:
                cause = error.strerror
        else:
            self._note_gap(f"the bursts could not be written: {cause}")
            return
        self.enter_part.thread, self.file_name = threading.get_ident(), self._spool.name_of(path)
        # Make one MPI call, to check that the interposer sees mpi4py's calls.
        MPI.COMM_SELF.Barrier()
        if not first_log_of_bursts(self.file).rows:
            self._note_gap("mpi4py's calls were not seen, since they reach MPI another way")

    def _start_log_in(self, path: Path) -> BinaryIO:
        shape = max(map(len, self.counters.sets), default=0), self._whole_process
        if code := self._library.solvemeter_start(os.fsencode(path), *shape):
            raise OSError(code, os.strerror(code))
        return path.open("r+b", 0)

    def _note_gap(self, text: str) -> None:
        self._spool.record(events.Gap(self._process, text))

    def _event_rows(self) -> list[EventRow]:
        """Return a row for each requested event, saying whether it was counted or why not."""
        if self._trace_file:
            return self._trace_rows
        count = len(self.counters.sets)
        crowded_out = f"it does not fit with the other events; {count} repetitions count all"
        return self.counters.rows(self._counted, [crowded_out, *self._failures][-1])

    def _counters_of_trace(self, options: MeasurementOptions) -> CounterPlan:
        """Return a plan with the counters that the enclosing trace has opened in this process."""
        choice = self._library.solvemeter_traced_counters()
        counted, rows, source = parse_choice(choice) if choice else ([], [], "clocks")
        refused = {e: "the trace does not count it" for e in options.events if e not in counted}
        self._trace_rows = [row for row in rows if row.counted]
        self._trace_rows += [EventRow(e, source, False, why) for e, why in refused.items()]
        return CounterPlan(source, [counted] if counted else [], refused)
