"""The counters of imported bursts, checked on their way into the file."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.traces.events import are_impossible
from solvemeter.harness.records.result import EventRow, counter_column
from solvemeter.harness.storage.hdf5 import Table

_SUSPECT_SHARE_OF_ZEROS = 0.99
_NEVER_COUNTED = "no burst of the import has a count"
_IMPOSSIBLE = "bursts with counts that no CPU can give, so without counters"


class CheckedCounters:
    """Turns counts into columns of the bursts, and remembers what was doubtful about them."""

    def __init__(self) -> None:
        self._known, self._zeros, self._impossible = Counter[str](), Counter[str](), 0

    @property
    def names(self) -> Collection[str]:
        """The events that have a column so far."""
        return self._known.keys()

    def columns(self, counts: Mapping[str, np.ndarray], bursts: int) -> Table:
        """Return a batch's columns. A burst with one impossible count loses all its counts."""
        is_impossible, table = are_impossible(counts, bursts), {}
        self._impossible += int(is_impossible.sum())
        for event, values in counts.items():
            kept = np.where(is_impossible, np.nan, values)
            table[f"counters/{counter_column(event)}"] = kept
            self._known[event] += int(np.isfinite(kept).sum())
            self._zeros[event] += int(np.sum(kept == 0))
        return table

    def events(self, source: str) -> list[EventRow]:
        """Return the rows of the table of events."""
        return [
            EventRow(counter_column(event), source, count > 0, "" if count else _NEVER_COUNTED)
            for event, count in self._known.items()
        ]

    def add_notes(self, reading: Reading) -> None:
        reading.count(self._impossible, _IMPOSSIBLE)
        idle = [e for e, n in self._known.items() if self._zeros[e] > _SUSPECT_SHARE_OF_ZEROS * n]
        if idle:
            share = f"over {_SUSPECT_SHARE_OF_ZEROS:.0%} of the bursts"
            reading.notes.append(f"0 in {share}, so perhaps never counted: {', '.join(idle)}")
