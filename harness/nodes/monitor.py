"""The `monitor` command, which samples one node until it is stopped."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording, recover, save_so_far, write_file
from solvemeter.harness.launch.signals import TERMINATING_SIGNALS, catching_signals
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes.agents import AgentSettings, sampling_this_node
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import SAMPLES, Spool, read_spools
from solvemeter.harness.storage.output import SavedResult
from solvemeter.locks import is_on_this_host, living_process, terminate

_STOP_SECONDS = 60


def run_monitor(
    path: Path,
    options: MeasurementOptions,
    force: bool,
    seconds: float,
    started: Callable[[], None],
    is_detached: bool,
) -> SavedResult:
    """Sample this node into the run file `path` until a signal arrives or `seconds` have passed.

    `started` is called once sampling has begun. The file is rewritten from time to time meanwhile.
    Return where the result was saved. Raise `InputError` if a monitor is already writing `path`, or
    if a killed one left samples and `force` is not set. With `is_detached`, any problem in saving
    is kept in the spool for `stop_monitor` to report.
    """
    for spool in _monitor_spools(path):
        if living_process(spool.header.owner):
            raise InputError(f"a monitor is already writing {path}; stop it with --stop")
        if not force and not spool.is_alive():
            remedy = "save them with --stop"
            raise InputError(f"{spool.folder} holds the samples of a killed monitor; {remedy}")
    with catching_signals(TERMINATING_SIGNALS) as signals, recording(path, force, options) as spool:
        spool.start_ticking()
        settings = AgentSettings(spool.header.output.token, options)
        with sampling_this_node(settings, spool.journal(node_name(), SAMPLES).write):
            spool.record(events.Launched(began := spool.now_seconds()))
            started()
            age = 0.0
            # Rewriting the file takes longer as the spool grows, so the interval grows too.
            while not signals.sleep(min(max(1, age / 4), seconds - age)):
                if (age := spool.now_seconds() - began) >= seconds:
                    break
                save_so_far(spool, "running")
            spool.record(events.Ended(spool.now_seconds(), "completed"))
        saved = write_file(spool)
        if saved.path and saved.problems and is_detached:
            spool.record(events.SavedElsewhere(saved))
        elif saved.path:
            spool.remove()
    return saved


def stop_monitor(path: Path) -> SavedResult:
    """Stop the monitor that writes `path`, or complete the file of a monitor that was killed.

    Return where the result was saved. Raise `InputError` if the monitor runs on another host or
    does not stop within a minute. If there is no monitor, return the existing file, or raise
    `HarnessError` if there is none.
    """
    spools = _monitor_spools(path)
    for owner in (spool.header.owner for spool in spools):
        if (process := living_process(owner)) and not terminate(owner, _STOP_SECONDS):
            cause = f"the monitor (process {process.pid}) did not stop in {_STOP_SECONDS} s"
            raise InputError(f"{cause}; kill it, and run --stop again")
    for spool in spools:
        if not is_on_this_host(spool.header.owner) and spool.is_alive():
            raise InputError(f"that monitor runs on {spool.header.node}; stop it there")
    return recover(path, has_ended=True)


def detach() -> Callable[[], None]:
    """Fork into the background, and return in the child a function that reports a successful start.

    The parent exits with 0 when that function is called, or with the child's exit code if the child
    exits first. The function also redirects the child's standard streams to /dev/null.
    """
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


def _monitor_spools(path: Path) -> list[Spool]:
    """Return only the monitors' spools for `path`, as --stop must not stop any other run."""
    spools = read_spools(path)
    return [
        each for each in spools if any(e.kind == "monitor" for e in each.recorded(events.Described))
    ]
