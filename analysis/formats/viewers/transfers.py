"""The steps of a run's messages and collective operations, sorted by the calls that make them."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from solvemeter.analysis.formats.transfers import collective_shares, whole_messages
from solvemeter.analysis.traces.reading import in_nanoseconds, in_windows
from solvemeter.kernels.edges import Kind

#: The kinds of step that happen when a call begins. The others happen when it returns.
AT_CALL_BEGIN = (
    *(Kind.SEND, Kind.NONBLOCKING_SEND, Kind.RECEIVE_POSTED),
    *(Kind.COLLECTIVE_BEGIN, Kind.COLLECTIVE_POSTED),
)
_SCHEMA: dict[Any, Any] = {
    **{"burst": pl.Int64, "kind": pl.Int8, "number": pl.Int64, "send_ns": pl.Int64},
    **{"sent_bytes": pl.Int64, "received_bytes": pl.Int64, "peer": pl.Int32},
    **{"communicator": pl.Int32, "tag": pl.Int64},
}


def steps_by_block(
    path: Path, block_starts: np.ndarray, operations: Mapping[str, int], folder: Path
) -> Iterator[pl.DataFrame]:
    """Yield for each block of a run's bursts the steps of the transfers that its calls make.

    A step has its `burst`, its `kind` and the fields of a `TRANSFER`. `block_starts` has the first
    row of each block. `operations` has a code for each collective function to include. The steps
    are sorted through a temporary file in `folder`.
    """
    steps = chain(_message_steps(path), _collective_steps(path, operations) if operations else ())
    for block in in_windows(steps, "burst", block_starts[1:], folder):
        yield pl.DataFrame(schema=_SCHEMA) if block is None else block


def _message_steps(path: Path) -> Iterator[pl.DataFrame]:
    # A send whose completion is unknown is written as a blocking one, so no request stays open.
    send_done, posted = pl.col("send_done_burst"), pl.col("receive_burst")
    sends_later = (send_done >= 0) & (send_done != pl.col("send_burst"))
    receives_later = (posted >= 0) & (posted != pl.col("receive_done_burst"))
    size = pl.col("bytes").cast(pl.Int64, strict=False).fill_null(0).clip(0)
    for messages in whole_messages(path):
        messages = messages.with_columns(send_ns=in_nanoseconds(pl.col("send_seconds")))
        sends = messages.with_columns(peer="target", sent_bytes=size, received_bytes=0)
        receives = messages.with_columns(peer="source", sent_bytes=0, received_bytes=size)
        yield _steps(sends, ~sends_later, send_burst=Kind.SEND)
        yield _steps(
            sends, sends_later, send_burst=Kind.NONBLOCKING_SEND, send_done_burst=Kind.SEND_DONE
        )
        yield _steps(receives, ~receives_later, receive_done_burst=Kind.RECEIVE)
        yield _steps(
            receives,
            receives_later,
            receive_burst=Kind.RECEIVE_POSTED,
            receive_done_burst=Kind.NONBLOCKING_RECEIVE,
        )


def _collective_steps(path: Path, operations: Mapping[str, int]) -> Iterator[pl.DataFrame]:
    code = pl.col("call").replace_strict(operations, default=None, return_dtype=pl.Int64)
    is_blocking = pl.col("done_burst") == pl.col("burst")
    for shares in collective_shares(path):
        shares = shares.with_columns(peer="root", tag=code, send_ns=0).drop_nulls("tag")
        yield _steps(
            shares, is_blocking, burst=Kind.COLLECTIVE_BEGIN, done_burst=Kind.COLLECTIVE_END
        )
        yield _steps(
            shares, ~is_blocking, burst=Kind.COLLECTIVE_POSTED, done_burst=Kind.COLLECTIVE_DONE
        )


def _steps(transfers: pl.DataFrame, is_chosen: pl.Expr, **kinds: Kind) -> pl.DataFrame:
    """Return steps for the chosen transfers. `kinds` has the step for each column of bursts."""
    chosen = transfers.filter(is_chosen)
    steps = (
        chosen.with_columns(burst=column, kind=int(kind)).select(*_SCHEMA).cast(_SCHEMA)
        for column, kind in kinds.items()
    )
    return pl.concat(steps).filter(pl.col("burst") >= 0)
