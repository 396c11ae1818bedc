"""A run's point-to-point traffic: who sent how much to whom, and in messages of which sizes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from solvemeter.analysis.traces.span import Span
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of
from solvemeter.harness.storage.run_file import read_in_blocks


class Route(Struct, frozen=True):
    """The messages that one rank sent to another."""

    source: int
    target: int
    messages: int
    bytes: int


class SizeClass(Struct, frozen=True):
    """The messages with more than half of `up_to_bytes`, and at most that many."""

    up_to_bytes: int
    messages: int
    bytes: int


class Traffic(NamedTuple):
    """A run's communication matrix, by source and then target, and its histogram of sizes."""

    routes: list[Route]
    sizes: list[SizeClass]


def find_traffic(path: Path, span: Span) -> Traffic:
    """Add up the messages that were sent within a span.

    A message whose send was not recorded counts if it was received within the span.
    """
    routes = sizes = {name: np.empty(0, np.int64) for name in ("key", "messages", "bytes")}
    columns = "source", "target", "bytes", "send_seconds", "receive_seconds"
    for block in read_in_blocks(path, "messages", columns):
        is_inside = span.contains(block["source"], block["send_seconds"])
        unsent = np.flatnonzero(np.isnan(block["send_seconds"]))
        is_inside[unsent] = span.contains(block["target"][unsent], block["receive_seconds"][unsent])
        block = block if is_inside.all() else rows_of(block, is_inside)
        each = {"messages": np.ones(len(block["bytes"]), np.int64), "bytes": block["bytes"]}
        route = block["source"].astype(np.int64) << 32 | block["target"]
        routes = _summed(joined([routes, each | {"key": route}]))
        up_to = np.where(block["bytes"] > 0, np.int64(1) << np.frexp(block["bytes"] - 1)[1], 0)
        sizes = _summed(joined([sizes, each | {"key": up_to}]))

    def rows(table: Table) -> list[list[int]]:
        return np.column_stack([table["key"], table["messages"], table["bytes"]]).tolist()

    return Traffic(
        [Route(key >> 32, key & 0xFFFFFFFF, *totals) for key, *totals in rows(routes)],
        [SizeClass(*row) for row in rows(sizes)],
    )


def _summed(table: Table) -> Table:
    """Return a table's sums of `messages` and `bytes` for each `key`, in the order of the keys."""
    table = rows_of(table, np.argsort(table["key"], kind="stable"))
    firsts = np.flatnonzero(np.diff(table["key"], prepend=-1))
    sums = {name: np.add.reduceat(table[name], firsts) for name in ("messages", "bytes")}
    return {"key": table["key"][firsts]} | sums
