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
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil
from msgspec import convert
from msgspec.structs import asdict

from solvemeter.errors import InputError
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.nodes.node_run import SampledNode, write_node_run
from solvemeter.harness.storage.atomic import require_writable, try_lock
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.result import Result

JOURNAL_VERSION = 1
_STOP_SECONDS = 60
_NOTES = {
    "running": "the monitor had not stopped; solvemeter monitor --stop adds its later samples",
    "recovered": "the monitor was killed; the run ends at its last sample",
}


def run_monitor(
    output: Path,
    options: MeasurementOptions,
    force: bool,
    seconds: float,
    started: Callable[[], None],
) -> None:
    """Sample until SIGTERM, SIGINT or `seconds`."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with _new_journal(output, force) as journal:
        header = {"journal_version": JOURNAL_VERSION, "node": node_name(), "pid": os.getpid()}
        header |= {"cpus": psutil.cpu_count(), "options": asdict(options)}
        journal.write(json.dumps(header) + "\n")
        lock = threading.Lock()

        def append(line: str) -> None:
            with lock:
                journal.write(line)

        sampler = Sampler(Search.of_this_process(options), append)
        began_ns = time.monotonic_ns()
        append(json.dumps(["origin", began_ns, time.time()]) + "\n")
        started()
        while (age := (time.monotonic_ns() - began_ns) / 1e9) < seconds:
            if age > 0.1:
                _write_output(output, "running")
            # Rewriting takes longer as the journal grows, so it is done more and more rarely.
            if stopping.wait(min(max(1, age / 4), seconds - age)):
                break
        ended_ns = time.monotonic_ns()
        sampler.stop()
        _write_output(output, "completed", ended_ns)
        _journal_path(output).unlink()


def stop_monitor(output: Path) -> None:
    """End the monitor that writes `output`, or finish the file of one that was killed."""
    path = _journal_path(output)
    if not path.exists():
        if output.is_file():
            return
        raise InputError(f"no monitor is writing {output}")
    with path.open("r+") as journal:
        if not try_lock(journal):
            header = _read_header(journal, path)
            if header["node"] != node_name():
                raise InputError(f"that monitor runs on {header['node']}; stop it there")
            os.kill(header["pid"], signal.SIGTERM)
            deadline = time.monotonic() + _STOP_SECONDS
            while not try_lock(journal):
                if time.monotonic() > deadline:
                    raise InputError(f"the monitor, process {header['pid']}, does not stop")
                time.sleep(0.02)
        if path.exists():
            _write_output(output, "recovered")
            path.unlink()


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


def _new_journal(output: Path, force: bool) -> IO[str]:
    path = _journal_path(output)
    require_writable(output, force or path.exists())
    journal = path.open("a", buffering=1)
    if not try_lock(journal):
        raise InputError(f"a monitor is writing {output} already; end it with --stop")
    if path.stat().st_size and not force:
        raise InputError(f"{path} holds the samples of a killed monitor; save them with --stop")
    journal.truncate(0)
    return journal


def _read_header(journal: IO[str], path: Path) -> dict[str, Any]:
    try:
        header = dict(json.loads(journal.readline()))
        if header["journal_version"] > JOURNAL_VERSION:
            raise InputError(f"{path} is from a newer solvemeter; upgrade to read it")
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{path} is not a monitor's journal; remove it") from None
    return header


def _write_output(output: Path, status: str, ended_ns: int | None = None) -> None:
    path, samples, origin, last_ns = _journal_path(output), NodeSamples(), None, 0
    with path.open(errors="replace") as journal:
        header = _read_header(journal, path)
        for line in journal:
            if line.startswith('["origin"') and line.endswith("\n"):
                origin = json.loads(line)[1:]
            last_ns = samples.add(line) or last_ns
    if origin is None:
        raise InputError(f"{path} ends before the monitor had started; remove it")
    origin_ns, origin_unix_seconds = origin
    seconds = max((ended_ns or last_ns) - origin_ns, 1) / 1e9
    write_node_run(
        output,
        [SampledNode(header["node"], header["cpus"], samples)],
        Timeline.of_one_phase("monitor", origin_unix_seconds, seconds),
        convert(header["options"], MeasurementOptions),
        Result(status=status, notes=(_NOTES[status],) if status in _NOTES else ()),
    )
