"""The bursts of this process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from solvemeter.errors import HarnessError
from solvemeter.harness.counters._burstlog import FIELDS, BurstLog
from solvemeter.harness.counters.base import Counting
from solvemeter.harness.counters.selection import plan_counters
from solvemeter.harness.recording import wrapping
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.rows import EventRow, RankPhaseRow

MOST_PHASES = 1000


@dataclass(frozen=True)
class _Repetition:
    log: BurstLog
    counting: Counting


class Bursts:
    """One log for each repetition, since each may count another set of events.

    `whole_process` takes CPU time from all threads, for a BLAS with several.
    """

    def __init__(self, options: MeasurementOptions, whole_process: bool) -> None:
        self.counters = plan_counters(options.events, options.counter_source)
        self._whole_process = whole_process
        self._repetitions: list[_Repetition] = []
        self._phase_codes: dict[str, int] = {}

    def __len__(self) -> int:
        return sum(len(block) for each in self._repetitions for block in each.log.blocks())

    @property
    def phases(self) -> list[str]:
        return list(self._phase_codes)

    def enter_phase(self, phase: str, repetition: int) -> None:
        if phase not in self._phase_codes and len(self._phase_codes) == MOST_PHASES:
            raise HarnessError(f"a run can have {MOST_PHASES} phase names; use them repeatedly")
        if repetition == len(self._repetitions):
            self.stop()
            counting = self.counters.start(repetition)
            events = len(counting.events)
            log = BurstLog(counting.reader, counting.handle, events, self._whole_process)
            self._repetitions.append(_Repetition(log, counting))
        else:
            log = self._repetitions[-1].log
            log.enter_call(wrapping.PHASE_END)
        log.phase = self._phase_codes.setdefault(phase, len(self._phase_codes))
        wrapping.log = log
        log.leave_call(0)

    def stop(self) -> None:
        if self._repetitions and wrapping.log is self._repetitions[-1].log:
            wrapping.log = None
            self._repetitions[-1].log.enter_call(wrapping.PHASE_END)
            self._repetitions[-1].counting.close()

    def event_rows(self) -> list[EventRow]:
        counted = {event for each in self._repetitions for event in each.counting.events}
        reasons = {event: "" for members in self.counters.sets for event in members}
        for event in reasons.keys() - counted:
            sets = len(self.counters.sets)
            reasons[event] = f"it does not fit beside the others; {sets} repetitions count all"
        reasons |= self.counters.refused
        return [EventRow(e, self.counters.source, not why, why) for e, why in reasons.items()]

    def tables(self, origin_ns: int) -> Iterator[Table]:
        """A block at a time. `phase` indexes `phases`, and `call` indexes `CALL_NAMES`."""
        for number, repetition in enumerate(self._repetitions):
            for block in repetition.log.blocks():
                yield self._table(number, block, origin_ns)

    def empty_tables(self) -> Iterator[Table]:
        """The columns of each repetition, without rows."""
        for number, repetition in enumerate(self._repetitions):
            yield self._table(number, repetition.log.blocks()[0][:0], 0)

    def phase_rows(self, rank: int) -> list[RankPhaseRow]:
        """Totals for each phase."""
        sums = np.zeros((5, len(self.phases)))
        for table in self.tables(0):
            terms = (
                table["end_seconds"] - table["start_seconds"],
                table["cpu_seconds"],
                table["call_seconds"],
                table["call"] != wrapping.PHASE_END,
                np.nan_to_num(table["call_bytes"]),
            )
            sums += [np.bincount(table["phase"], term, len(self.phases)) for term in terms]
        return [
            RankPhaseRow(rank, phase, useful, cpu, mpi, int(calls), int(size))
            for phase, (useful, cpu, mpi, calls, size) in zip(self.phases, sums.T, strict=True)
        ]

    def _table(self, repetition: int, block: Any, origin_ns: int) -> Table:
        raw = dict(zip(FIELDS, block.T, strict=False))
        events = self._repetitions[repetition].counting.events
        counts = zip(events, block.T[len(FIELDS) :], strict=True)
        return {
            "repetition": np.full(len(block), repetition, np.int16),
            "phase": raw["phase"],
            "start_seconds": (raw["start_ns"] - origin_ns) / 1e9,
            "end_seconds": (raw["end_ns"] - origin_ns) / 1e9,
            "cpu_seconds": raw["cpu_ns"] / 1e9,
            "call": raw["call"],
            "call_seconds": raw["call_ns"] / 1e9,
            "call_bytes": _or_missing(raw["call_bytes"]),
        } | {f"counters/{event.replace('/', '_')}": _or_missing(c) for event, c in counts}


def _or_missing(values: Any) -> Any:
    return np.where(values < 0, np.nan, values)
