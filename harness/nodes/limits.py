"""Holding a node at a CPU frequency and a power cap, and putting it back however the job ends.

The values from before are first written to a record. A record on a node that no job holds is
therefore that of a job that died, and whoever finds it restores it.
"""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.launch.processes import SOLVEMETER, guarded
from solvemeter.harness.launch.vendors import ASKED_KILOHERTZ, ASKED_OF_OTHER_STEPS
from solvemeter.harness.machine import node_name, read_text, sysfs
from solvemeter.harness.meters import limits as meter
from solvemeter.harness.meters.base import read_number
from solvemeter.harness.records.configuration import NO_LIMITS, PowerLimits
from solvemeter.locks import bind_on_this_host

RESTORE_COMMAND = (*SOLVEMETER, "restore")
# A batch system may give each job its own TMPDIR, and even its own /tmp and /dev/shm.
_RECORD_FOLDERS = ("/run/lock", "/var/tmp", "/dev/shm", "/tmp")
_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.05

_Writes = list[tuple[Path, int]]


@contextmanager
def holding(limits: PowerLimits) -> Iterator[None]:
    """Hold this node at the limits. Raises `InputError` where it cannot be set."""
    if limits == NO_LIMITS:
        restore_abandoned()
        yield
        return
    if not (hold := _take_node(_PATIENCE_SECONDS)):
        raise InputError(f"another job is holding the frequency or power of {node_name()}")
    with hold:
        unrestored = _restore()
        writes = _frequency_writes(limits.cpu_frequency_mhz) + _cap_writes(limits.power_cap_watts)
        with guarded(RESTORE_COMMAND):
            try:
                _write_record({str(path): read_text(path) for path, _ in writes} | unrestored)
                for path, value in writes:
                    _write(path, value)
                yield
            finally:
                _restore()


def restore_abandoned(patience_seconds: float = 0) -> list[str]:
    """Undo what a dead job of this user has left. Return the files that could not be restored."""
    if not (_records() and (hold := _take_node(patience_seconds))):
        return []
    with hold:
        return list(_restore())


def _frequency_writes(megahertz: float | None) -> _Writes:
    if megahertz is None:
        return []
    if not (policies := meter.frequency_policies()):
        raise InputError(f"{node_name()} has no cpufreq, so its frequency cannot be set")
    kilohertz, writes = round(megahertz * 1000), _Writes()
    for policy in policies:
        least, most = (read_number(policy / f"cpuinfo_{end}_freq") for end in ("min", "max"))
        if kilohertz < least or kilohertz > most:
            span = f"{least / 1000:g} to {most / 1000:g} MHz"
            raise InputError(f"the CPUs of {node_name()} run at {span}, not at {megahertz:g}")
        # Older kernels refuse a floor above the ceiling, even for a moment.
        floor, ceiling = policy / "scaling_min_freq", policy / "scaling_max_freq"
        order = (floor, ceiling) if kilohertz < read_number(floor) else (ceiling, floor)
        writes += [(path, kilohertz) for path in order if path.exists()]
    is_left_to_slurm = str(kilohertz) in map(
        os.environ.get, (ASKED_KILOHERTZ, ASKED_OF_OTHER_STEPS)
    )
    return [] if is_left_to_slurm and not os.access(writes[0][0], os.W_OK) else writes


def _cap_writes(watts: float | None) -> _Writes:
    if watts is None:
        return []
    if not (zones := meter.package_zones()):
        raise InputError(f"{node_name()} has no RAPL package that takes a power cap")
    switches = [zone / "enabled" for zone in zones if read_text(zone / "enabled") == "0"]
    return [(zone / meter.CAP_FILE, round(watts * 1e6)) for zone in zones] + [
        (switch, 1) for switch in switches
    ]


def _write(path: Path, value: int) -> None:
    try:
        path.write_text(f"{value}\n")
    except OSError as error:
        remedy = "; ask for the right to write it" if isinstance(error, PermissionError) else ""
        raise InputError(f"cannot set {path} on {node_name()}: {error.strerror}{remedy}") from None


def _restore() -> dict[str, str]:
    """Write back the recorded values. Return those that failed, whose record is kept."""
    failed: dict[str, str] = {}
    for record in _records():
        values = {}
        with suppress(OSError, json.JSONDecodeError):  # It was cut short before any change.
            values = json.loads(record.read_text())
        # A floor may be refused until its ceiling is back, so each gets a second chance.
        for name in [*reversed(values)] * 2:
            with suppress(OSError, KeyError):
                Path(name).write_text(f"{values[name]}\n")
                del values[name]
        failed |= values
        if not values:
            record.unlink(missing_ok=True)
    return failed


def _node_id() -> str:
    """Return a name for this node's settings, which a reboot resets."""
    boot = read_text("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(os.fsencode(f"{node_name()}:{sysfs().absolute()}:{boot}")).hexdigest()[
        :16
    ]


def _take_node(patience_seconds: float) -> socket.socket | None:
    deadline = time.monotonic() + patience_seconds
    while not (hold := bind_on_this_host(f"solvemeter-limits-{_node_id()}")):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return hold


def _record_paths() -> list[Path]:
    name = f"solvemeter-limits-{os.getuid()}-{_node_id()}.json"
    return [Path(folder, name) for folder in _RECORD_FOLDERS]


def _records() -> list[Path]:
    """Return this user's records. Their folders are everyone's, and they name files to write."""
    records = []
    for path in _record_paths():
        with suppress(OSError):
            records += [path] if path.lstat().st_uid == os.getuid() else []
    return records


def _write_record(values: dict[str, str]) -> None:
    """Write the record into the first folder that takes it. An earlier one may stay beside it."""
    for path in _record_paths():
        with suppress(OSError):
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                json.dump(values, file)
            return
    folders = ", ".join(_RECORD_FOLDERS)
    raise InputError(f"cannot record the settings of {node_name()} in any of {folders}")
