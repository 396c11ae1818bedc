"""A node's sampler that others start and stop.

Each sample is appended to a journal beside the output, which the monitor keeps locked. So a monitor
that is killed loses nothing, and a free lock shows that it is gone.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from msgspec import convert
from msgspec.structs import asdict, replace

from solvemeter.errors import InputError, StorageError
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.nodes.node_run import SampledNode, write_node_run
from solvemeter.harness.spool.journal import SampleFile
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.hdf5 import LEAST_MEASUREMENT_BYTES
from solvemeter.harness.storage.output import Kept, Output, claiming, naming_failure
from solvemeter.harness.storage.result import Result
from solvemeter.locks import try_lock

JOURNAL_VERSION = 1
_STOP_SECONDS = 60
_NOTES = {
    "running": "the monitor had not stopped; solvemeter monitor --stop adds its later samples",
    "recovered": "the monitor was killed; the run ends at its last sample",
}


def run_monitor(
    path: Path,
    options: MeasurementOptions,
    force: bool,
    seconds: float,
    started: Callable[[], None],
) -> Kept:
    """Sample until SIGTERM, SIGINT or `seconds`."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with _claiming(path, force) as output, closing(SampleFile(_journal_path(path))) as journal:
        header = {"journal_version": JOURNAL_VERSION, "node": node_name(), "pid": os.getpid()}
        header |= {"cpus": psutil.cpu_count(), "options": asdict(options)}
        journal.append(json.dumps(header) + "\n")
        sampler = Sampler(Search.of_this_process(options), journal.append)
        began_ns = time.monotonic_ns()
        journal.append(json.dumps(["origin", began_ns, time.time()]) + "\n")
        started()
        while (age := (time.monotonic_ns() - began_ns) / 1e9) < seconds:
            if age > 0.1 and (output.force or not path.exists()):
                with suppress(StorageError):  # The last write says so, if it fails too.
                    with output.writing() as draft:
                        _write_run(journal, "running", None, draft)
                    output = replace(output, force=True)
            # Rewriting takes longer as the journal grows, so it is done more and more rarely.
            if stopping.wait(min(max(1, age / 4), seconds - age)):
                break
        ended_ns = time.monotonic_ns()
        sampler.stop()
        kept = output.keep(partial(_write_run, journal, "completed", ended_ns))
        if not kept.problems:
            journal.path.unlink()
        elif kept.path:  # A detached monitor has no other way to say where its file is.
            with suppress(OSError):
                journal.path.write_text(json.dumps(header | {"kept": asdict(kept)}) + "\n")
    return kept


def stop_monitor(path: Path) -> Kept:
    """End the monitor that writes `path`, or finish the file of one that was killed."""
    journal = SampleFile(_journal_path(path))
    if not journal.path.exists():
        if path.is_file():
            return Kept(str(path))
        raise InputError(f"no monitor is writing {path}")
    with journal.path.open("r+") as lock:
        if not try_lock(lock):
            header = _read_header(journal)
            if header["node"] != node_name():
                raise InputError(f"that monitor runs on {header['node']}; stop it there")
            os.kill(header["pid"], signal.SIGTERM)
            deadline = time.monotonic() + _STOP_SECONDS
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise InputError(f"the monitor, process {header['pid']}, does not stop")
                time.sleep(0.02)
        if not journal.path.exists():
            return Kept(str(path))
        if told := _read_header(journal).get("kept"):
            kept = convert(told, Kept)
        else:
            with claiming(path, force=True, least_bytes=0) as output:
                kept = output.keep(partial(_write_run, journal, "recovered", None))
        if kept.path:
            journal.path.unlink()
    return kept


def detach() -> Callable[[], None]:
    """Returns in a child. The parent waits for the call of what is returned, or for an error."""
    reading_end, writing_end = os.pipe()
    if child := os.fork():
        os.close(writing_end)
        has_started = os.read(reading_end, 1)
        sys.exit(0 if has_started else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.setsid()

    def leave_terminal() -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        os.write(writing_end, b"1")

    return leave_terminal


def _journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.samples")


@contextmanager
def _claiming(path: Path, force: bool) -> Iterator[Output]:
    """The output, and an empty journal that is locked."""
    journal_path, busy = _journal_path(path), f"a monitor is writing {path} already"
    with ExitStack() as journal_lock:  # It is freed last, since --stop waits for it.
        if journal_path.is_file():
            with journal_path.open("r+") as earlier:
                if not try_lock(earlier):
                    raise InputError(f"{busy}; end it with --stop")
            if journal_path.stat().st_size and not force:
                remedy = "save them with --stop"
                raise InputError(f"{journal_path} holds the samples of a killed monitor; {remedy}")
        with claiming(path, force, LEAST_MEASUREMENT_BYTES) as output:
            with naming_failure(journal_path):
                journal = journal_lock.enter_context(journal_path.open("a"))
            if not try_lock(journal):
                raise InputError(f"{busy}; end it with --stop")
            journal.truncate(0)
            yield output


def _read_header(journal: SampleFile) -> dict[str, Any]:
    try:
        header = dict(json.loads(next(journal.lines(), "")))
        if header["journal_version"] > JOURNAL_VERSION:
            raise InputError(f"{journal.path} is from a newer solvemeter; upgrade to read it")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        problem = "is damaged, or not a monitor's journal"
        raise InputError(f"{journal.path} {problem}; remove it") from None
    return header


def _write_run(journal: SampleFile, status: str, ended_ns: int | None, path: Path) -> None:
    header, samples, origin, last_ns = _read_header(journal), NodeSamples(), None, 0
    unreadable = 0
    for line in islice(journal.lines(), 1, None):
        try:
            record = json.loads(line)
            origin = record[1:] if record[0] == "origin" else origin
            last_ns = samples.add_record(record) or last_ns
        except (ValueError, LookupError, TypeError):
            unreadable += line.endswith("\n")  # A kill may have cut the last one short.
    if origin is None:
        raise InputError(f"{journal.path} ends before the monitor had started; remove it")
    origin_ns, origin_unix_seconds = origin
    seconds = max((ended_ns or last_ns) - origin_ns, 1) / 1e9
    notes = [_NOTES[status]] if status in _NOTES else []
    if unreadable:
        notes.append(f"the journal is damaged, and {unreadable:,} of its lines were passed over")
    write_node_run(
        path,
        [SampledNode(header["node"], header["cpus"], samples)],
        Timeline.of_one_phase("monitor", origin_unix_seconds, seconds),
        convert(header["options"], MeasurementOptions),
        Result(status=status, notes=tuple(notes)),
    )
