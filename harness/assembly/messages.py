"""Writing a run's tables of communicators, messages and collective operations."""

from collections import defaultdict

import numpy as np

from solvemeter.harness.assembly.matching import Matching
from solvemeter.harness.interception.calls import CALL_NAMES, FILE_CODES
from solvemeter.harness.storage.hdf5 import Table, joined, named_codes, rows_of
from solvemeter.harness.storage.run_file import RunWriter

#: The waits of each rank in collective file I/O, as pairs of when each began and its seconds.
FileWaits = dict[int, list[tuple[float, float]]]


def write_messages(writer: RunWriter, matching: Matching) -> FileWaits:
    """Write the tables `communicators`, `messages` and `collectives`.

    Return how long the ranks waited for each other in collective file I/O, since that time is no
    cost of the file system.
    """
    writer.append("communicators", matching.contexts.table())
    of_files = []
    for messages, shares in matching.rounds():
        # What the correction of the clocks has left of an impossible order is removed here.
        is_early = messages["receive_seconds"] < messages["send_seconds"]
        messages["receive_seconds"][is_early] = messages["send_seconds"][is_early]
        writer.append("messages", messages)
        collectives = {name: shares[name] for name in ("operation", "rank", "communicator")}
        collectives |= {"call": named_codes(shares["tag"], CALL_NAMES), "root": shares["peer"]}
        collectives |= {name: shares[name] for name in ("bytes", "burst", "done_burst", "packed")}
        writer.append("collectives", collectives | {"own_bytes": shares["own_bytes"]})
        is_timed = np.isfinite(shares["done_seconds"] - shares["start_seconds"])
        of_files.append(rows_of(shares, np.isin(shares["tag"], FILE_CODES) & is_timed))
    return _waits_for_last(joined(of_files)) if of_files else {}


def _waits_for_last(shares: Table) -> FileWaits:
    """Return how long each share in a collective operation waited for the last rank to arrive.

    A rank that left before that one arrived has not waited for it.
    """
    operations = np.unique(shares["operation"], return_inverse=True)[1]
    began, last = shares["start_seconds"], np.full(len(operations), -np.inf)
    np.maximum.at(last, operations, began)
    seconds = np.where(last[operations] <= shares["done_seconds"], last[operations] - began, 0)
    waits = defaultdict(list)
    for rank, start, length in zip(shares["rank"].tolist(), began, seconds, strict=True):
        waits[rank].append((start, length))
    return waits
