"""Setting of a node's CPU frequency and power cap, and their restoration however the job ends.

The previous values are saved to a record file before anything is changed. A record on a node that
no job has locked was therefore left by a job that died, and any process that finds it restores the
values.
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
from solvemeter.harness.launch.vendors import AGENT_FREQUENCY_VARIABLE, SLURM_FREQUENCY_VARIABLE
from solvemeter.harness.machine import node_name, read_text, sysfs
from solvemeter.harness.meters import limits as meter
from solvemeter.harness.meters.base import read_number
from solvemeter.harness.records.configuration import NO_LIMITS, PowerLimits
from solvemeter.locks import bind_on_this_host

RESTORE_COMMAND = (*SOLVEMETER, "restore")
# A batch system may give each job its own TMPDIR, and even its own /tmp and /dev/shm.
_RECORD_FOLDERS = ("/run/lock", "/var/tmp", "/dev/shm", "/tmp")
_LOCK_WAIT_SECONDS, _SETTLING_SECONDS, _POLL_SECONDS = 1.0, 1.0, 0.05
_CEILING_FILE = "scaling_max_freq"

# Sysfs files with the values to write to them, in order.
_Writes = list[tuple[Path, int]]


@contextmanager
def limits_applied(limits: PowerLimits) -> Iterator[None]:
    """Set this node's CPU frequency and power cap during the block, and restore them afterwards.

    Values that a dead job left behind are restored first, even if no limit is requested. A guard
    process restores the values if this process is killed. Raise `InputError` if the limits cannot
    be set, or if any is requested while another job has set limits on this node.
    """
    if limits == NO_LIMITS:
        restore_abandoned()
        yield
        return
    if not (lock := _lock_node(_LOCK_WAIT_SECONDS)):
        cause = f"another job is holding {node_name()} at a frequency or power cap"
        raise InputError(f"{cause}; wait until that job ends")
    with lock:
        unrestored = _restore()
        writes = _frequency_writes(limits.cpu_frequency_mhz) + _cap_writes(limits.power_cap_watts)
        with guarded(RESTORE_COMMAND):
            try:
                _write_record({str(path): read_text(path) for path, _ in writes} | unrestored)
                for path, value in writes:
                    _write(path, value)
                _require_frequencies(writes)
                yield
            finally:
                _restore()


def restore_abandoned(patience_seconds: float = 0) -> list[str]:
    """Restore the CPU frequencies and power caps that a dead job of this user left on this node.

    Return the sysfs files that could not be restored. Nothing is done, and the result is empty, if
    a running job keeps the node locked for longer than `patience_seconds`.
    """
    if not (_records() and (lock := _lock_node(patience_seconds))):
        return []
    with lock:
        return list(_restore())


def _frequency_writes(megahertz: float | None) -> _Writes:
    """Return the sysfs writes that fix every CPU at a frequency, with boost off if it matters.

    There are none if `megahertz` is None. The frequency itself is left to Slurm if its files are
    not writable and Slurm has been asked to set it. Raise `InputError` if the CPUs cannot be held
    at it.
    """
    if megahertz is None:
        return []
    if not (policies := meter.frequency_policies()):
        raise InputError(f"{node_name()} has no cpufreq, so its frequency cannot be set")
    steps, writes = {policy: _step_for(policy, megahertz) for policy in policies}, _Writes()
    for policy, kilohertz in steps.items():
        # Older kernels refuse a minimum above the maximum, even briefly, so the order matters.
        floor, ceiling = policy / "scaling_min_freq", policy / _CEILING_FILE
        order = (floor, ceiling) if kilohertz < read_number(floor) else (ceiling, floor)
        writes += [(path, kilohertz) for path in order if path.exists()]
    is_left_to_slurm = str(round(megahertz * 1000)) in map(
        os.environ.get, (SLURM_FREQUENCY_VARIABLE, AGENT_FREQUENCY_VARIABLE)
    )
    if is_left_to_slurm and not os.access(writes[0][0], os.W_OK):
        writes = []
    if meter.is_boost_on() and any(steps[each] >= meter.boosting_kilohertz(each) for each in steps):
        if not os.access(switch := meter.boost_switch(), os.W_OK):
            raise InputError(
                f"the CPUs of {node_name()} would boost beyond {megahertz:g} MHz; choose a lower "
                f"frequency, or ask for permission to write {switch}"
            )
        writes.append((switch, 0))
    return writes


def _step_for(policy: Path, megahertz: float) -> int:
    """Return the frequency in kHz to give a policy, which is within 1% of the requested one.

    Raise `InputError` if its CPUs have no such frequency, or reach it only by boosting.
    """
    lowest, base = read_number(policy / "cpuinfo_min_freq"), meter.base_kilohertz(policy)
    asked, steps = megahertz * 1000, meter.steps_kilohertz(policy)
    within = min(max(asked, lowest), base)
    nearest = sorted(steps or [round(within)], key=lambda step: abs(step - asked))
    if meter.matches_requested_limit(nearest[0], asked):
        return nearest[0]
    if within == asked:
        neighbours = " or ".join(f"{step / 1000:g}" for step in sorted(nearest[:2]))
        cause = f"the CPUs of {node_name()} have no step at {megahertz:g} MHz"
        raise InputError(f"{cause}; choose {neighbours}")
    span = f"{lowest / 1000:g} to {base / 1000:g} MHz"
    raise InputError(f"the CPUs of {node_name()} can be held at {span}, not {megahertz:g} MHz")


def _require_frequencies(writes: _Writes) -> None:
    """Raise `InputError` unless the kernel has adopted each frequency in `writes`.

    Linux accepts any frequency, and a moment later applies the nearest that other limits allow.
    """
    deadline = time.monotonic() + _SETTLING_SECONDS
    for path, kilohertz in (write for write in writes if write[0].name == _CEILING_FILE):
        while not meter.matches_requested_limit(read := read_number(path), kilohertz):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{node_name()} holds {path.parent.name} at {read / 1000:g} MHz, not "
                    f"{kilohertz / 1000:g} MHz; its firmware or its administrator has set a limit"
                )
            time.sleep(_POLL_SECONDS)


def _cap_writes(watts: float | None) -> _Writes:
    """Return the sysfs writes that set and enable a cap of `watts` on each CPU package.

    There are none if `watts` is None. Raise `InputError` if no package supports a cap.
    """
    if watts is None:
        return []
    if not (zones := meter.package_zones()):
        raise InputError(f"{node_name()} has no RAPL package that supports a power cap")
    switches = [zone / "enabled" for zone in zones if read_text(zone / "enabled") == "0"]
    return [(zone / meter.CAP_FILE, round(watts * 1e6)) for zone in zones] + [
        (switch, 1) for switch in switches
    ]


def _write(path: Path, value: int) -> None:
    try:
        path.write_text(f"{value}\n")
    except OSError as error:
        remedy = "; ask for write permission" if isinstance(error, PermissionError) else ""
        raise InputError(f"cannot set {path} on {node_name()}: {error.strerror}{remedy}") from None


def _restore() -> dict[str, str]:
    """Write the saved frequencies and power caps back to sysfs, and return those that failed.

    The result maps each sysfs file to its saved value. A file of saved limits is deleted once all
    of its values are restored.
    """
    failed: dict[str, str] = {}
    for record in _records():
        values = {}
        with suppress(OSError, json.JSONDecodeError):  # A truncated record precedes any change.
            values = json.loads(record.read_text())
        # The kernel may refuse a minimum frequency until the maximum is restored, so try twice.
        for name in [*reversed(values)] * 2:
            with suppress(OSError, KeyError):
                Path(name).write_text(f"{values[name]}\n")
                del values[name]
        failed |= values
        if not values:
            record.unlink(missing_ok=True)
    return failed


def _node_id() -> str:
    """Return an identifier of this node that changes at a reboot, which also resets its limits."""
    boot = read_text("/proc/sys/kernel/random/boot_id")
    identity = f"{node_name()}:{sysfs().absolute()}:{boot}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]


def _lock_node(patience_seconds: float) -> socket.socket | None:
    """Take the host-wide lock on the node's limits, or return None if it is not free in time."""
    deadline = time.monotonic() + patience_seconds
    while not (lock := bind_on_this_host(f"solvemeter-limits-{_node_id()}")):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return lock


def _record_paths() -> list[Path]:
    name = f"solvemeter-limits-{os.getuid()}-{_node_id()}.json"
    return [Path(folder, name) for folder in _RECORD_FOLDERS]


def _records() -> list[Path]:
    """Return the existing files of saved limits that this user owns.

    Ownership is checked because anyone can write to their directories, and a record names files
    that will be overwritten.
    """
    records = []
    for path in _record_paths():
        with suppress(OSError):
            records += [path] if path.lstat().st_uid == os.getuid() else []
    return records


def _write_record(values: dict[str, str]) -> None:
    """Save the previous sysfs values to a new file in the first directory where that succeeds.

    Earlier records are deleted once the new one is complete, so `values` must include what they
    could not restore. Raise `InputError` if no directory works.
    """
    earlier = _records()
    for path in _record_paths():
        with suppress(OSError):
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                json.dump(values, file)
            for record in earlier:
                record.unlink(missing_ok=True)
            return
    folders = ", ".join(_RECORD_FOLDERS)
    raise InputError(f"cannot record the settings of {node_name()} in any of {folders}")
