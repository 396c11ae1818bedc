"""Recording the bursts of this process, through the library that `trace` preloads."""

import itertools
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mpi4py import MPI

from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.bursts import MOST_NAMES
from solvemeter.harness.assembly.history import MAIN
from solvemeter.harness.counters.base import Counting
from solvemeter.harness.counters.selection import CounterPlan, plan_counters
from solvemeter.harness.interception.calls import CALL_NAMES, PART_END, PHASE_END
from solvemeter.harness.interception.library import EVENTS_VARIABLE, interposer
from solvemeter.harness.interception.logs import ThreadLog
from solvemeter.harness.machine import node_name
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.records.result import NO_PART, EventRow
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import BURSTS, Spool, file_name

_NO_STEP, _LONGEST_TRACED_PHASE = -1, 200
_PHASE_END, _PART_END = map(CALL_NAMES.index, (PHASE_END, PART_END))


class Bursts:
    """The bursts of the process named `process`, from `start` until `stop`.

    Each repetition may count another set of events. `whole_process` takes CPU time from all
    threads, for a BLAS with several. In a traced process, it shares the trace's logs and counters.
    """

    def __init__(
        self, spool: Spool, process: str, options: MeasurementOptions, whole_process: bool
    ) -> None:
        self._spool, self._process, self._whole_process = spool, process, whole_process
        self._library = interposer()
        self._trace_file: bytes | None = self._library.solvemeter_traced_into()
        self._redirect_failure: bytes | None = self._library.solvemeter_redirect()
        self._trace_events: list[str | None] = []
        if self._trace_file:
            self.counters = self._counters_of_trace(options)
        else:
            self.counters = plan_counters(options.events, options.counter_source)
        self._counting = Counting()
        self._counted: set[str | None] = set()
        self._part_codes = {NO_PART: 0}
        self._thread: int | None = None  # The one that is recorded first, while it is.
        self._announced_logs = 0
        #: The file of the bursts, and the name by which the spool knows it.
        self.file: BinaryIO | None = None
        self.file_name = ""

    def start(self) -> None:
        if self._trace_file:
            self.file_name, self._thread = os.fsdecode(self._trace_file), threading.get_ident()
            self._spool.borrow_bursts(Path(self.file_name).parent)
            with suppress(OSError):
                self.file = Path(self.file_name).open("r+b", 0)  # noqa: SIM115
        elif failure := self._redirect_failure:
            self._note_gap(f"its MPI calls were not seen, since {failure.decode()}")
        else:
            self._start_own_log()
        self.announce_logs()

    def count(self, repetition: int) -> None:
        """Start the counters of the next repetition. The bursts must be paused."""
        columns = self._trace_events
        if not self._trace_file:
            self._counting.close()
            self._counting = self.counters.start(repetition) if self._thread else Counting()
            reader, handle = self._counting.reader, self._counting.handle
            columns = list(self._counting.events)
            self._library.solvemeter_count(reader, handle, len(columns))
        self._spool.record(events.Counting(self._process, columns), at_once=False)
        if repetition == 0 or not self._counted.issuperset(columns):
            self._counted.update(columns)
            counted = events.Counted(self._process, self._event_rows(), self.counters.source)
            self._spool.record(counted, at_once=False)

    def enter_part(self, part: str, step: int | None) -> None:
        if part not in self._part_codes:
            if len(self._part_codes) == MOST_NAMES:
                raise HarnessError(f"a run can have {MOST_NAMES} part names; use them repeatedly")
            self._part_codes[part] = len(self._part_codes)
            self._spool.record(events.PartNamed(self._process, part))
        if threading.get_ident() == self._thread:
            self._library.solvemeter_pause(_PART_END)
            label = self._part_codes[part], _NO_STEP if step is None else int(step)
            self._library.solvemeter_resume(*label)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """End the burst. The block is neither computation nor one of the program's calls."""
        if threading.get_ident() != self._thread:
            yield
            return
        self._library.solvemeter_pause(_PHASE_END)
        try:
            yield
        finally:
            self._library.solvemeter_resume(0, _NO_STEP)

    def tell_trace(self, time_ns: int, phase: str = MAIN) -> None:
        if self._trace_file:
            name = json.dumps(phase[:_LONGEST_TRACED_PHASE])
            self._library.solvemeter_mark_phase(time_ns, name.encode())

    def announce_logs(self) -> None:
        """Tell the spool where the logs of the threads are that have joined since the last call."""
        for thread in itertools.count(self._announced_logs) if self._thread else ():
            if (offset := self._library.solvemeter_log(thread)) < 0:
                return
            self._spool.record(events.LogOpened(self._process, thread, self.file_name, offset))
            self._announced_logs = thread + 1

    def stop(self) -> None:
        """Stop recording. The last burst is the one that the last pause ended."""
        if self._thread is not None:
            self.announce_logs()
            if self._library.solvemeter_unlogged_threads():
                self._note_gap("the bursts of a thread could not be written")
            self._thread = None
            self._library.solvemeter_stop()
            self._counting.close()

    def _start_own_log(self) -> None:
        """Record into the spool, or else into the first overflow folder that takes the file."""
        for path in self._spool.places_for(file_name(node_name(), BURSTS)):
            try:
                self.file = self._start_log_in(path)
                break
            except OSError as error:
                cause = error.strerror
        else:
            self._note_gap(f"its bursts could not be written: {cause}")
            return
        self._thread, self.file_name = threading.get_ident(), self._spool.name_of(path)
        MPI.COMM_SELF.Barrier()
        if not ThreadLog(self.file, self._library.solvemeter_log(0)).rows:
            self._note_gap("mpi4py's calls were not seen, since they reach MPI another way")

    def _start_log_in(self, path: Path) -> BinaryIO:
        shape = max(map(len, self.counters.sets), default=0), self._whole_process
        if code := self._library.solvemeter_start(os.fsencode(path), *shape):
            raise OSError(code, os.strerror(code))
        return path.open("r+b", 0)

    def _note_gap(self, text: str) -> None:
        self._spool.record(events.Gap(self._process, text))

    def _event_rows(self) -> list[EventRow]:
        sets = self.counters.sets
        crowded_out = f"it does not fit beside the others; {len(sets)} repetitions count all"
        reasons = {
            e: "" if e in self._counted else crowded_out for members in sets for e in members
        }
        reasons |= self.counters.refused
        return [EventRow(e, self.counters.source, not why, why) for e, why in reasons.items()]

    def _counters_of_trace(self, options: MeasurementOptions) -> CounterPlan:
        asked, counts = (
            os.environ.get(EVENTS_VARIABLE, "").split(",")[2::3],
            self._library.solvemeter_counts,
        )
        self._trace_events = [e if counts(place) else None for place, e in enumerate(asked)]
        counted = list(filter(None, self._trace_events))
        refused = {e: "the trace does not count it" for e in options.events if e not in counted}
        return CounterPlan("perf" if counted else "clocks", [counted] if counted else [], refused)
