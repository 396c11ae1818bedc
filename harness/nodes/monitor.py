"""A node's sampler that others start and stop."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording, recover, save_so_far, write_file
from solvemeter.harness.launch.signals import ENDING, catching
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes.agents import Orders, sampling_this_node
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import SAMPLES, Spool, read_spools
from solvemeter.harness.storage.output import Kept
from solvemeter.locks import is_on_this_host, living_process

_STOP_SECONDS = 60


def run_monitor(
    path: Path,
    options: MeasurementOptions,
    force: bool,
    seconds: float,
    started: Callable[[], None],
    is_detached: bool,
) -> Kept:
    """Sample until a signal comes, or for `seconds`."""
    for spool in _spools(path):
        if living_process(spool.header.owner):
            raise InputError(f"a monitor is writing {path} already; end it with --stop")
        if not force and not spool.is_alive():
            remedy = "save them with --stop"
            raise InputError(f"{spool.folder} holds the samples of a killed monitor; {remedy}")
    with catching(ENDING) as signals, recording(path, force, options) as spool:
        spool.start_ticking()
        orders = Orders(spool.header.output.token, options)
        with sampling_this_node(orders, spool.journal(node_name(), SAMPLES).write):
            spool.record(events.Launched(began := spool.now_seconds()))
            started()
            age = 0.0
            # Rewriting takes longer as the spool grows, so it is done more and more rarely.
            while not signals.sleep(min(max(1, age / 4), seconds - age)):
                if (age := spool.now_seconds() - began) >= seconds:
                    break
                save_so_far(spool, "running")
            spool.record(events.Ended(spool.now_seconds(), "completed"))
        kept = write_file(spool)
        if kept.path and kept.problems and is_detached:
            spool.record(events.SavedElsewhere(kept))
        elif kept.path:
            spool.remove()
    return kept


def stop_monitor(path: Path) -> Kept:
    """End the monitor that writes `path`, or finish the file of one that was killed."""
    spools = _spools(path)
    for owner in (spool.header.owner for spool in spools):
        if process := living_process(owner):
            process.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            while living_process(owner):
                if time.monotonic() > deadline:
                    raise InputError(f"the monitor, process {process.pid}, does not stop")
                time.sleep(0.02)
    for spool in spools:
        if not is_on_this_host(spool.header.owner) and spool.is_alive():
            raise InputError(f"that monitor runs on {spool.header.node}; stop it there")
    return recover(path, has_ended=True)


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


def _spools(path: Path) -> list[Spool]:
    """Return the spools of monitors of that name. Any other run is not for --stop to end."""
    spools = read_spools(path)
    return [
        each for each in spools if any(e.kind == "monitor" for e in each.recorded(events.Described))
    ]
