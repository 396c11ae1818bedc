"""Plausibility checks of imported hardware counts, shared by the Paraver and counter importers."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import are_impossible
from solvemeter.harness.records.result import EventRow, counter_column
from solvemeter.harness.storage.hdf5 import Table

_SUSPECT_ZERO_FRACTION = 0.99
_NEVER_COUNTED = "no burst of the import has a count"
_IMPOSSIBLE = "bursts with counts that no CPU can produce, stored without counters"


class CheckedCounters:
    """A converter of imported hardware counts to burst columns, which checks their plausibility."""

    def __init__(self) -> None:
        self._counted, self._zeros, self._impossible = Counter[str](), Counter[str](), 0

    @property
    def names(self) -> Collection[str]:
        """The hardware events seen so far, named as in the input and not as their columns."""
        return self._counted.keys()

    def columns(self, counts: Mapping[str, np.ndarray], bursts: int) -> Table:
        """Return the counter columns of a batch of bursts, given an array of counts per event.

        If a burst has one impossible count, such as a negative one, all its counts become NaN.
        `bursts` is the length of each array. The batch is also tallied for `events` and
        `add_notes`.
        """
        is_impossible, table = are_impossible(counts, bursts), {}
        self._impossible += int(is_impossible.sum())
        for event, values in counts.items():
            checked = np.where(is_impossible, np.nan, values)
            table[f"counters/{counter_column(event)}"] = checked
            self._counted[event] += int(np.isfinite(checked).sum())
            self._zeros[event] += int(np.sum(checked == 0))
        return table

    def events(self, source: str) -> list[EventRow]:
        """Return a row of the `events` table for each event, saying whether it has any count."""
        return [
            EventRow(counter_column(event), source, count > 0, "" if count else _NEVER_COUNTED)
            for event, count in self._counted.items()
        ]

    def add_notes(self, context: ImportContext) -> None:
        """Add import notes on bursts with impossible counts and on events that are mostly 0."""
        context.note_count(self._impossible, _IMPOSSIBLE)
        mostly_zero = [
            event
            for event, bursts in self._counted.items()
            if self._zeros[event] > _SUSPECT_ZERO_FRACTION * bursts
        ]
        if mostly_zero:
            most = f"over {_SUSPECT_ZERO_FRACTION:.0%} of the bursts"
            context.notes.append(
                f"events that are 0 in {most}, so perhaps never counted: {', '.join(mostly_zero)}"
            )
