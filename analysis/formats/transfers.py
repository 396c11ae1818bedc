"""A run's messages, collective operations and communicators, as all trace exports need them."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from solvemeter.analysis.traces.reading import table_frames
from solvemeter.harness.records.rank_lists import ranks_in
from solvemeter.harness.storage.run_file import read_run

#: The collective operations in which only the root sends, and those in which only it receives.
FROM_ROOT = ("MPI_Bcast", "MPI_Scatter", "MPI_Scatterv")
TO_ROOT = ("MPI_Reduce", "MPI_Gather", "MPI_Gatherv")
_HAS_BOTH_ENDS = (pl.col("send_burst") >= 0) & (pl.col("receive_done_burst") >= 0)


def whole_messages(path: Path) -> Iterator[pl.DataFrame]:
    """Yield in blocks the messages whose send and receive were both recorded.

    The column `number` has each message's row in the table.
    """
    return (frame.filter(_HAS_BOTH_ENDS) for frame in _numbered(path, "messages"))


def notes_on_messages(path: Path) -> list[str]:
    """Return a note that counts the messages that an export leaves out, if there are any."""
    frames = table_frames(path, "messages", _HAS_BOTH_ENDS.meta.root_names())
    count = sum(len(frame.filter(~_HAS_BOTH_ENDS)) for frame in frames)
    return [f"messages whose send or receive was not recorded, left out: {count:,}"] * bool(count)


def collective_shares(path: Path) -> Iterator[pl.DataFrame]:
    """Yield in blocks the ranks' shares in collective operations whose start was recorded.

    The column `number` has each share's row in the table. A run stores only the larger of the bytes
    sent and received, so `sent_bytes` and `received_bytes` have that wherever data goes both ways.
    """
    call, is_root = pl.col("call").cast(pl.String), pl.col("rank") == pl.col("root")
    from_root, to_root = call.is_in(FROM_ROOT), call.is_in(TO_ROOT)
    size = pl.col("bytes").cast(pl.Int64, strict=False).fill_null(0).clip(0)
    for frame in _numbered(path, "collectives"):
        yield frame.filter(pl.col("burst") >= 0).with_columns(
            call,
            sent_bytes=size * ~((from_root & ~is_root) | (to_root & is_root)),
            received_bytes=size * ~((from_root & is_root) | (to_root & ~is_root)),
        )


def read_members(path: Path) -> list[list[int]]:
    """Return the run's ranks in each of its communicators, in their order there.

    An intercommunicator has the ranks of both its groups. Equal lists are one and the same object.
    """
    texts = read_run(path, ["communicators"]).tables["communicators"].get("members", ())
    members = {text: ranks_in(text) for text in set(texts)}
    return [members[text] for text in texts]


def _numbered(path: Path, table: str) -> Iterator[pl.DataFrame]:
    first = 0
    for frame in table_frames(path, table):
        yield frame.with_columns(number=pl.int_range(first, first + len(frame)))
        first += len(frame)
