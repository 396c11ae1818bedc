"""Sending to rank 0, at the end of a run, the records that could not be written to the spool.

There are none unless a host does not see the spool, its disk is full, or the program has deleted
the spool's directory.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from mpi4py import MPI

from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.spool.directory import BURSTS, EVENTS, Spool, file_name
from solvemeter.harness.spool.events import HandedIn
from solvemeter.harness.spool.overflow import is_overflow_file, remove_overflow_file

_BLOCK_BYTES = 2**22


def gather_missing_records(
    recorder: Recorder, comm: MPI.Intracomm, assembles: bool
) -> dict[str, list[str]]:
    """Gather on rank 0 the events, samples and bursts that are missing from the spool.

    Collective. Rank 0 stores the bursts, and returns the missing lines by their journal's file
    name. Set `assembles` if rank 0 will write the run's file itself; its own lines then stay where
    they are.
    """
    recorder.spool.flush()
    recorder.spool.overflow.is_closed = comm.rank > 0
    lines = _gather_lines(recorder.spool, comm, keeps_own=assembles and comm.rank == 0)
    for move in _gather_bursts(recorder, comm):
        lines[file_name(recorder.name, EVENTS)].append(move.line())
    return lines


def _choose_senders(comm: MPI.Intracomm, names: list[str]) -> dict[str, int]:
    """Return, for each file that any rank lists in `names`, the lowest such rank. Collective."""
    senders: dict[str, int] = {}
    for rank, of_rank in enumerate(comm.allgather(names)):
        for name in of_rank:
            senders.setdefault(name, rank)
    return senders


def _gather_lines(spool: Spool, comm: MPI.Intracomm, keeps_own: bool) -> dict[str, list[str]]:
    """Gather on rank 0 the lines that are missing from the spool's journals. Collective.

    The lines are returned by their journal's file name; other ranks get none. A rank with
    `keeps_own` sends nothing, and any other closes its journals.
    """
    journals = {} if keeps_own else dict(spool.journals)
    elsewhere = [name for name, journal in journals.items() if journal.has_lines_elsewhere()]
    senders = _choose_senders(comm, elsewhere)
    own = {
        name: missing
        for name, journal in journals.items()
        if (missing := journal.take_missing(of_all_writers=senders.get(name) == comm.rank))
    }
    gathered = defaultdict[str, list[str]](list)
    for of_rank in comm.gather(own) or ():
        for name, missing in of_rank.items():
            gathered[name] += missing
    return gathered


def _gather_bursts(recorder: Recorder, comm: MPI.Intracomm) -> list[HandedIn]:
    """Send to rank 0 each file of bursts that it cannot see. Collective.

    Rank 0 returns events that say where it stored each file, and other ranks return none. A sender
    deletes its file if that is an overflow file, kept outside the spool.
    """
    spool, file, name = recorder.spool, recorder.bursts.file, recorder.bursts.file_name
    in_doubt = []
    if file:
        os.close(os.dup(file.fileno()))  # A network file system writes a file back on any close.
        if is_overflow_file(Path(name)) or not os.access(spool.folder / name, os.F_OK):
            in_doubt.append(name)
    senders = _choose_senders(comm, in_doubt)
    if not senders:
        return []
    seen = [each for each in senders if comm.rank == 0 and os.access(spool.folder / each, os.F_OK)]
    for each in comm.bcast(seen):
        del senders[each]
    if comm.rank == 0 and senders:
        return list(_store_bursts(recorder, comm, senders))
    if file and senders.get(name) == comm.rank:
        for block in chain(_blocks(file), [b""]):
            comm.ssend(block, 0)
        remove_overflow_file(Path(name))
    return []


def _store_bursts(
    recorder: Recorder, comm: MPI.Intracomm, senders: dict[str, int]
) -> Iterator[HandedIn]:
    """Receive files of bursts on rank 0, append them to one file, and yield where each begins.

    `senders` maps each file's name to the rank that has it. Write errors are ignored here, since
    the assembler notices a log that is incomplete.
    """
    own, path = recorder.bursts.file, Path(os.devnull)
    for place in recorder.spool.places_for(file_name("_handed-in", BURSTS)):
        with suppress(OSError):
            place.touch(0o600)
            path = place
            break
    with path.open("ab", 0) as store:
        for name, rank in senders.items():
            yield HandedIn(name, recorder.spool.name_of(path), store.tell())
            received = iter(partial(comm.recv, source=rank), b"")
            for block in _blocks(own) if own and rank == 0 else received:
                with suppress(OSError):
                    store.write(block)


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    with suppress(OSError):
        file.seek(0)
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")
