"""Sending rank 0 what could not be written to the spool, when a run ends.

That is nothing at all, unless a host does not see the spool, its disk is full, or the program has
deleted the spool's folder.
"""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import BinaryIO

from mpi4py import MPI

from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.spool.events import HandedIn
from solvemeter.harness.spool.folder import BURSTS, EVENTS, file_name

_BLOCK_BYTES = 2**22


def hand_in(recorder: Recorder, comm: MPI.Intracomm, assembles: bool) -> dict[str, list[str]]:
    """Collective. Return on rank 0 the lines that the spool lacks, by the names of their journals.

    If rank 0 `assembles` the file itself, its own lines stay where they are.
    """
    spool, file, bursts = recorder.spool, recorder.bursts.file, recorder.bursts.file_name
    spool.flush()
    journals = {} if assembles and comm.rank == 0 else dict(spool.journals)
    lacking = [name for name, journal in journals.items() if journal.is_deleted()]
    if file:
        os.close(os.dup(file.fileno()))  # A network file system writes a file back on any close.
        lacking += [] if os.access(spool.folder / bursts, os.F_OK) else [bursts]
    # Of the ranks that share such a file, the last sends it.
    senders = {name: rank for rank, names in enumerate(comm.allgather(lacking)) for name in names}

    lines, gathered = {}, defaultdict[str, list[str]](list)
    for name, journal in journals.items():
        if missing := list(journal.lines() if senders.get(name) == comm.rank else journal.waiting):
            lines[name] = missing
        journal.waiting.clear()
        journal.close()
    for of_rank in comm.gather(lines) or ():
        for name, missing in of_rank.items():
            gathered[name] += missing
    senders = {name: rank for name, rank in senders.items() if name.endswith(BURSTS)}
    if comm.rank == 0 and senders:
        moves = _store_bursts(recorder, comm, senders)
        gathered[file_name(recorder.name, EVENTS)] += (move.line() for move in moves)
    elif file and senders.get(bursts) == comm.rank:
        for block in chain(_blocks(file), [b""]):
            comm.ssend(block, 0)
    return gathered


def _store_bursts(
    recorder: Recorder, comm: MPI.Intracomm, senders: dict[str, int]
) -> Iterator[HandedIn]:
    """Receive each file of bursts into one of the spool, or else into a temporary one."""
    path, own = recorder.spool.folder / file_name("_handed-in", BURSTS), recorder.bursts.file
    try:
        store: BinaryIO = path.open("ab", 0)
        into = path.name
    except OSError:
        store = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        into = f"/proc/{os.getpid()}/fd/{store.fileno()}"
    recorder.open_files.append(store)
    for name, rank in senders.items():
        yield HandedIn(name, into, store.tell())
        received = iter(partial(comm.recv, source=rank), b"")
        for block in _blocks(own) if own and rank == 0 else received:
            with suppress(OSError):  # The assembler notices a file that is cut short.
                store.write(block)
    os.close(os.dup(store.fileno()))


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with suppress(OSError):
        file.seek(0)
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
