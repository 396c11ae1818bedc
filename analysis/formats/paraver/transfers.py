"""The tables of messages, collective operations and communicators of an imported Paraver trace.

A message names its calls only by their times, which may lie far ahead in the trace. So transfers
wait in temporary files until all calls are known.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.formats.paraver.trace import Burst, Communication, Trace
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.formats.transfers import FROM_ROOT, TO_ROOT
from solvemeter.analysis.traces.span import runs_of
from solvemeter.harness.records.rank_lists import describe_ranks
from solvemeter.harness.storage.hdf5 import Table, named_codes, rows_of
from solvemeter.harness.storage.run_file import RunWriter

_BLOCK_ROWS = 2**17
_BLOCKING_SENDS = tuple(
    f"MPI_{name}" for name in ("Send", "Bsend", "Rsend", "Ssend", "Sendrecv", "Sendrecv_replace")
)
_SYNCHRONOUS_SENDS = "MPI_Ssend", "MPI_Issend"
_RECEIVES = "MPI_Recv", "MPI_Irecv", "MPI_Sendrecv", "MPI_Sendrecv_replace"
# No rank leaves these before all have entered them.
_SYNCHRONISING = "MPI_Barrier", "MPI_Allreduce", "MPI_Allgather", "MPI_Alltoall"
# The events that solvemeter's own traces add to a message. `is_own` says whether it has them.
_ADDED = {
    "communicator": paraver.MESSAGE_COMMUNICATOR,
    "flags": paraver.FLAGS,
    "completing": paraver.COMPLETING_CALL,
    "receiving": paraver.RECEIVING_CALL,
}
_MESSAGE = ("source", "target", "sent", "posted", "received", "bytes", "tag", "is_own", *_ADDED)
_SHARE = ("operation", "communicator", "call", "root", "rank", "bytes", "burst", "done", "flags")
_UNFINISHED = (
    "nonblocking sends whose completion is not in the trace, so that their waits for a late "
    "receiver count as transfer"
)
_CALL = ("begin", "returned", "row", "function")


class _Share(NamedTuple):
    """A rank's share in a collective operation: its call's burst, and its events by type."""

    rank: int
    row: int
    burst: Burst
    events: Mapping[int, int]


class _Rows:
    """A table of numbers with the named columns, which is written to a file and then read."""

    def __init__(self, names: Sequence[str], file: IO[bytes]) -> None:
        self._names, self._file = names, file

    def append(self, *values: float) -> None:
        self._file.write(array("d", values))

    def blocks(self) -> Iterator[Table]:
        self._file.seek(0)
        while content := self._file.read(_BLOCK_ROWS * 8 * len(self._names)):
            columns = np.frombuffer(content).reshape(-1, len(self._names)).T
            yield dict(zip(self._names, columns, strict=True))


class Transfers:
    """A collector of a trace's MPI calls, messages and collective operations.

    `files` are two empty temporary files.
    """

    def __init__(self, trace: Trace, context: ImportContext, files: Sequence[IO[bytes]]) -> None:
        self._trace, self._context = trace, context
        self._messages, self._shares = _Rows(_MESSAGE, files[0]), _Rows(_SHARE, files[1])
        self._calls: dict[int, array[float]] = defaultdict(lambda: array("d"))
        self._functions: dict[str, int] = {}
        self._rows: dict[tuple[int, int], int] = {}
        self._members: list[list[int]] = []
        self._started = Counter[tuple[int, int]]()
        self._open: dict[tuple[int, int], list[_Share]] = defaultdict(list)
        self._operations = self._message_count = self._overlap_balance = 0
        self._problem: str | None = None

    def add_message(self, record: Communication) -> None:
        ranks, added = self._trace.ranks, record.events
        self._messages.append(
            *(ranks[record.sender], ranks[record.receiver], record.sent, record.posted),
            *(record.received, record.size, record.tag, bool(added)),
            *(added.get(event_type, 0) for event_type in _ADDED.values()),
        )

    def add_call(self, burst: Burst, row: int) -> None:
        """Add the MPI call that ends the burst in a given row of the table of bursts."""
        rank, name = self._trace.ranks[burst.thread], self._name(burst.call)
        returned = np.inf if burst.returned is None else burst.returned
        self._calls[rank].extend((burst.end, returned, row, self._code(name)))
        if burst.call_type == paraver.COLLECTIVE and not (burst.shares or self._trace.is_own):
            self._problem = f"the trace does not name the communicator of every {name}"
        for events in burst.shares:
            self._add_share(_Share(rank, row, burst, events))

    def write(self, writer: RunWriter) -> list[str]:
        """Write the table of messages, and those of the collective operations if they are whole.

        Return a note that says why they are not, if the trace has MPI calls.
        """
        if self._trace.is_own:  # An operation of an interrupted run may lack some shares.
            for key in list(self._open):
                self._finish(key)
        calls = _Calls(self._calls)
        problem = self._why_incomplete()
        for block in self._messages.blocks():
            messages = self._message_table(block, calls)
            if problem:
                messages["communicator"][:] = -1
            writer.append("messages", messages)
        has_receives = len(self._calls) > 1 and self._functions.keys() & _RECEIVES
        if has_receives and not (self._message_count or self._trace.is_own):
            problem = "the trace has receives but no communication records"
        if not self._calls:
            return []
        if problem:
            return [f"{problem}, so waits and a replay cannot be computed"]
        self._read_communicators()
        sizes, members = list(map(len, self._members)), list(map(describe_ranks, self._members))
        writer.append("communicators", {"size": sizes, "members": members})
        for block in self._shares.blocks():
            writer.append("collectives", self._share_table(block, calls))
        return []

    def _why_incomplete(self) -> str | None:
        """Return why the trace's collective operations cannot be matched, or None if they can."""
        if not self._trace.communicators:
            return "the trace lists no communicators"
        if any(number > 1 for *_, number in self._trace.nodes) and not self._trace.is_own:
            return "each of the processes' threads is imported as a rank"
        if not self._problem and (self._open or self._overlap_balance < 0):
            return "the ranks' collective operations do not line up, as in a trace that was cut"
        return self._problem

    def _read_communicators(self) -> None:
        """Number the communicators, which precede all records, unless that has been done."""
        if not self._rows:
            self._rows = {key: row for row, key in enumerate(self._trace.communicators)}
            self._members = list(self._trace.communicators.values())

    def _add_share(self, share: _Share) -> None:
        """Add a share to its operation, which is a member's n-th on the communicator."""
        self._read_communicators()
        row = self._rows.get((share.burst.thread[0], share.events.get(paraver.COMMUNICATOR, 0)))
        name = self._name(share.burst.call)
        if row is None:
            self._problem = f"the trace does not list the communicator of every {name}"
        elif name.startswith("MPI_I") and paraver.OPERATION not in share.events:
            self._problem = f"the trace does not say which call completes each {name}"
        elif not self._problem:
            self._started[row, share.rank] += 1
            key = row, share.events.get(paraver.OPERATION, self._started[row, share.rank])
            self._open[key].append(share)
            if len(self._open[key]) == len(self._members[row]):
                self._finish(key)

    def _finish(self, key: tuple[int, int]) -> None:
        """Store the shares of one operation. The first of `key` is the row of its communicator."""
        shares, members = self._open.pop(key), self._members[key[0]]
        names = {self._name(each.events.get(paraver.FUNCTION, each.burst.call)) for each in shares}
        name = names.pop()
        if names or not {each.rank for each in shares} <= set(members):
            self._problem = "the ranks' collective operations do not line up"
        if name in _SYNCHRONISING and not self._trace.is_own:
            # The clocks may disagree, so only a majority of such operations proves a mismatch.
            first_return = min(each.burst.returned or np.inf for each in shares)
            overlaps = max(each.burst.end for each in shares) <= first_return
            self._overlap_balance += 1 if overlaps else -1
        root = self._root(name, shares, members)
        for rank, row, burst, events in shares:
            size = max(events.get(paraver.SENT_BYTES, 0), events.get(paraver.RECEIVED_BYTES, 0))
            done = events.get(paraver.COMPLETING_CALL, burst.end + 1) - 1
            common = self._operations, key[0], self._code(name), root
            self._shares.append(*common, rank, size, row, done, events.get(paraver.FLAGS, 0))
        self._operations += 1

    def _root(self, name: str, shares: list[_Share], members: list[int]) -> int:
        """Return the rank of an operation's root, or -1 if it has none or that is not known."""
        roots = [each for each in shares if each.events.get(paraver.IS_ROOT)]
        if len(roots) != 1 or name not in (*FROM_ROOT, *TO_ROOT):
            return -1
        # In a gather or scatter, Extrae marks the task whose rank in the world equals the root's
        # rank in the communicator.
        rank, task = roots[0].rank, roots[0].burst.thread[1]
        is_reliable = self._trace.is_own or name in ("MPI_Bcast", "MPI_Reduce")
        return rank if is_reliable or members[task - 1 : task] == [rank] else -1

    def _share_table(self, shares: Table, calls: "_Calls") -> Table:
        table = {name: shares[name].astype(np.int32) for name in ("rank", "communicator", "root")}
        done = calls.at(table["rank"], shares["done"])
        return {name: shares[name].astype(np.int64) for name in ("operation", "bytes", "burst")} | {
            **table,
            "call": named_codes(shares["call"], list(self._functions)),
            "done_burst": done["row"].astype(np.int64),
            "packed": shares["flags"].astype(np.int64) & paraver.IS_PACKED > 0,
        }

    def _message_table(self, block: Table, calls: "_Calls") -> Table:
        """Return the rows of the table of messages for a block of communication records."""
        source, target = block["source"].astype(np.int32), block["target"].astype(np.int32)
        is_own, flags = block["is_own"] > 0, block["flags"].astype(np.int64)
        send, posted = calls.at(source, block["sent"]), calls.at(target, block["posted"])
        received = calls.at(
            target, np.where(is_own, block["receiving"] - 1, block["received"]), ~is_own
        )
        is_blocking, is_synchronous = (
            np.isin(send["function"], [self._functions.get(name, -2) for name in names])
            for names in (_BLOCKING_SENDS, _SYNCHRONOUS_SENDS)
        )
        send_done = np.where(is_blocking, send["row"], -1)
        send_done = np.where(is_own, calls.at(source, block["completing"] - 1)["row"], send_done)
        sent = np.where(send["row"] < 0, block["sent"], send["begin"])
        arrived = np.where(
            np.isfinite(received["returned"]), received["returned"], block["received"]
        )
        rows = send["row"], send_done, posted["row"], received["row"]
        columns = ("send_burst", "send_done_burst", "receive_burst", "receive_done_burst")
        communicators = block["communicator"].clip(0, len(self._trace.communicators))
        messages: dict[str, Any] = {
            **{"source": source, "target": target},
            "tag": block["tag"].clip(-(2**31), 2**31 - 1).astype(np.int32),
            "communicator": communicators.astype(np.int32) - 1,
            "bytes": block["bytes"].astype(np.int64),
            "send_seconds": sent * self._trace.tick_seconds,
            "receive_seconds": np.maximum(arrived, sent) * self._trace.tick_seconds,
            **{name: each.astype(np.int64) for name, each in zip(columns, rows, strict=True)},
            "synchronous": np.where(is_own, flags & paraver.IS_SYNCHRONOUS > 0, is_synchronous),
            "packed": flags & paraver.IS_PACKED > 0,
        }
        # Extrae also draws the dependencies of tasks and the copies to GPUs as communications.
        processes = self._trace.process_of_rank
        is_message = (send["row"] >= 0) | (processes[source] != processes[target])
        self._message_count += int(is_message.sum())
        self._context.merged["communications, kept as messages"] += int(is_message.sum())
        self._context.dropped["communications outside MPI"] += int((~is_message).sum())
        self._trace.tally[_UNFINISHED] += int(((send["row"] >= 0) & ~is_blocking & ~is_own).sum())
        return rows_of(messages, is_message)

    def _name(self, call: int) -> str:
        return self._trace.labels.calls.get(call, paraver.UNNAMED_CALL)

    def _code(self, function: str) -> int:
        return self._functions.setdefault(function, len(self._functions))


class _Calls:
    """The MPI calls of each rank in time order, given as a flat array of the fields of `_CALL`."""

    def __init__(self, by_rank: dict[int, "array[float]"]) -> None:
        self._by_rank: dict[int, NDArray[np.float64]] = {}
        for rank, numbers in by_rank.items():
            calls = np.frombuffer(numbers).reshape(-1, len(_CALL))
            calls[:] = calls[np.argsort(calls[:, 0], kind="stable")]
            self._by_rank[rank] = calls

    def at(self, ranks: NDArray[np.int32], times: NDArray[Any], is_end: Any = False) -> Table:
        """Return the fields of the call that each rank is in at each time. None has the `row` -1.

        Where one call returns just as the next begins, `is_end` chooses the first.
        """
        found = np.full((len(ranks), len(_CALL)), [np.nan, np.nan, -1, -1])
        order, is_end = np.argsort(ranks, kind="stable"), np.broadcast_to(is_end, len(ranks))
        for rank, rows in runs_of(ranks[order]):
            if rank not in self._by_rank:
                continue
            own, calls = order[rows], self._by_rank[rank]
            places = np.searchsorted(calls[:, 0], times[own], "right") - 1
            places -= is_end[own] & (places > 0) & (calls[places - 1, 1] == times[own])
            is_inside = (places >= 0) & (times[own] <= calls[places, 1])
            found[own[is_inside]] = calls[places[is_inside]]
        return dict(zip(_CALL, found.T, strict=True))
