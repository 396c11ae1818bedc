"""Choosing the messages that a timeline draws as arrows."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from solvemeter.analysis.traces.span import Span
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of
from solvemeter.harness.storage.run_file import read_in_blocks

_MAX_ARROWS = 30_000
_COLUMNS = "source", "target", "bytes", "send_seconds", "receive_seconds"


@dataclass(frozen=True)
class Arrows:
    """Some rows of a run's table of messages, in order of sending, out of `total` messages."""

    messages: Table
    total: int

    @property
    def count(self) -> int:
        return len(self.messages["bytes"])


def choose_arrows(path: Path, ranks: Collection[int], span: Span | None) -> Arrows:
    """Return the messages between the given ranks, or a random sample if they are too many.

    With a span, only those count that were sent or received in it. A message of which one end was
    not recorded cannot be drawn.
    """
    kept = {name: np.empty(0, np.int32) for name in (*_COLUMNS, "lot")}
    random, total = np.random.default_rng(0), 0
    for block in read_in_blocks(path, "messages", _COLUMNS):
        ends = (block["source"], block["send_seconds"]), (block["target"], block["receive_seconds"])
        counts = np.ones(len(block["bytes"]), bool)
        if span:
            counts = span.contains(*ends[0]) | span.contains(*ends[1])
        total += int(counts.sum())
        for rank, seconds in ends:
            counts &= np.isin(rank, list(ranks)) & np.isfinite(seconds)
        # Each message draws a lot, and those with the lowest are kept.
        kept = joined([kept, rows_of(block | {"lot": random.random(len(counts))}, counts)])
        if len(kept["lot"]) > _MAX_ARROWS:
            kept = rows_of(kept, np.argpartition(kept["lot"], _MAX_ARROWS)[:_MAX_ARROWS])
    return Arrows(rows_of(kept, np.lexsort([kept["lot"], kept["send_seconds"]])), total)
