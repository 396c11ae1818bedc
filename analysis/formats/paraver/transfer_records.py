"""The records of an exported Paraver trace for messages and collective operations.

    3:SENDER:logical send:physical send:RECEIVER:logical receive:physical receive:bytes:tag

As in Extrae's traces, a message is sent logically when the sending call begins and physically when
that call returns, and the record has its place in the file by the latter. It is received logically
when the receive is posted, and physically when the call that completes the receive returns.
"""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.transfers import collective_shares, whole_messages
from solvemeter.analysis.traces.reading import burst_frames, in_nanoseconds
from solvemeter.harness.storage.run_file import count_rows

_CALL = np.dtype([(name, "i8") for name in ("rank", "thread", "begin", "returned")])
_PACKED = pl.col("packed").cast(pl.Int64) * paraver.IS_PACKED


def transfer_records(
    source: Path, ranks: pl.DataFrame, calls: Mapping[str, int], folder: Path
) -> Iterator[pl.DataFrame]:
    """Yield blocks of a run's records of transfers, as `time`, `task`, `thread`, `number`, `text`.

    `ranks` has the `task` and `cpu` of each `rank`, and `calls` the number of each MPI function.
    The times of all calls are put in a temporary file in `folder`, and are looked up there.
    """
    if not (count_rows(source, "messages") or count_rows(source, "collectives")):
        return
    with tempfile.TemporaryFile(dir=folder) as file:
        made = _Calls(source, ranks, file)
        yield from (_message_records(messages, made) for messages in whole_messages(source))
        yield from (_share_records(shares, made, calls) for shares in collective_shares(source))


class _Calls:
    """The place and times of the MPI call after each of a run's bursts, kept in a file."""

    def __init__(self, source: Path, ranks: pl.DataFrame, file: IO[bytes]) -> None:
        self._ranks, self._file = ranks["rank", "task", "cpu"].cast(pl.Int64), file
        end = pl.col("end_seconds")
        for bursts in burst_frames(source, ("rank", "thread", "end_seconds", "call_seconds")):
            calls = bursts.select(
                "rank",
                thread="thread" if "thread" in bursts.columns else pl.lit(0),
                begin=in_nanoseconds(end),
                returned=in_nanoseconds(end + pl.col("call_seconds").fill_null(0)),
            )
            file.write(calls.cast(pl.Int64).to_numpy(order="c").data)
        file.flush()

    def of(self, rows: pl.Series) -> pl.Series:
        """Return a structure for each row of the bursts, with null fields for the row -1.

        It has the call's `task`, `thread`, `location`, and the times `begin` and `returned`.
        """
        # The mapping ends with this function, so that the pages that it read are given back.
        calls = pl.DataFrame(np.asarray(np.memmap(self._file, _CALL, "r")[rows.to_numpy()]))
        calls = calls.join(self._ranks, "rank", "left", maintain_order="left")
        calls = calls.with_columns(location=paraver_location())
        return calls.select(pl.when(rows >= 0).then(pl.struct(pl.all()))).to_series()


def paraver_location() -> pl.Expr:
    """Format a record's CPU, application, task and thread from the columns of those names."""
    return pl.format("{}:1:{}:{}", "cpu", "task", pl.col("thread") + 1)


def _message_records(messages: pl.DataFrame, calls: _Calls) -> pl.DataFrame:
    """Return each message's record, after an event record with what the former has no field for."""
    ends = ("send", "send_done", "receive", "receive_done")
    messages = messages.with_columns(**{end: calls.of(messages[f"{end}_burst"]) for end in ends})
    send, send_done, posted, received = (pl.col(end).struct for end in ends)
    events = _events(
        send,
        send["returned"],
        {
            paraver.MESSAGE_COMMUNICATOR: pl.col("communicator") + 1,
            paraver.FLAGS: _PACKED + pl.col("synchronous") * paraver.IS_SYNCHRONOUS,
            paraver.COMPLETING_CALL: (send_done["begin"] + 1).fill_null(0),
            paraver.RECEIVING_CALL: received["begin"] + 1,
        },
    )
    fields = (
        *(send["location"], send["begin"], send["returned"], received["location"]),
        posted["begin"].fill_null(received["begin"]),
        pl.max_horizontal(received["returned"], send["begin"]),
        *(pl.col("bytes").cast(pl.Int64, strict=False).fill_null(0).clip(0), pl.col("tag")),
    )
    text = pl.format("{}\n3" + ":{}" * len(fields), events, *fields)
    return messages.select(send["task"], send["thread"], "number", time=send["returned"], text=text)


def _share_records(shares: pl.DataFrame, calls: _Calls, codes: Mapping[str, int]) -> pl.DataFrame:
    """Return an event record for each rank's share in a collective operation."""
    shares = shares.with_columns(at=calls.of(shares["burst"]), done=calls.of(shares["done_burst"]))
    at, done = pl.col("at").struct, pl.col("done").struct
    text = _events(
        at,
        at["begin"],
        {
            paraver.SENT_BYTES: pl.col("sent_bytes"),
            paraver.RECEIVED_BYTES: pl.col("received_bytes"),
            paraver.COMMUNICATOR: pl.col("communicator") + 1,
            paraver.IS_ROOT: pl.when(pl.col("rank") == pl.col("root")).then(1),
            paraver.OPERATION: pl.col("operation") + 1,
            paraver.FUNCTION: pl.col("call").replace_strict(codes, return_dtype=pl.Int64),
            paraver.FLAGS: _PACKED,
            paraver.COMPLETING_CALL: (done["begin"] + 1).fill_null(0),
        },
    )
    return shares.select(at["task"], at["thread"], "number", time=at["begin"], text=text)


def _events(
    call: "pl.expr.struct.ExprStructNameSpace", time: pl.Expr, values: Mapping[int, pl.Expr]
) -> pl.Expr:
    """Format an event record on a call's thread, with the values by type that are not null."""
    pairs = (pl.format(f"{event_type}:{{}}", value) for event_type, value in values.items())
    fields = pl.lit("2"), call["location"], time, *pairs
    return pl.concat_str(fields, separator=":", ignore_nulls=True)
