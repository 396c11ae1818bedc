"""Holding a node at a CPU frequency and a power cap, and putting it back however the job ends.

What was there before is first written to a record, which its holder keeps locked. So a record that
nobody has locked is that of a job that died, and whoever finds it restores it.
"""

import hashlib
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from msgspec.structs import asdict, replace

from solvemeter.errors import InputError
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.launch.srun import ASKED_KILOHERTZ, ASKED_OF_OTHER_STEPS
from solvemeter.harness.machine import node_name, read_text, sysfs
from solvemeter.harness.meters import limits as meter
from solvemeter.harness.meters.base import read_number
from solvemeter.harness.nodes.node_run import SampledNode
from solvemeter.harness.storage.configuration import NO_LIMITS, PowerLimits
from solvemeter.harness.storage.result import CommandResult
from solvemeter.locks import try_lock

RESTORE_COMMAND = (*SOLVEMETER, "restore")
# It waits, as nobody's child, for a line. The end of its input without one means a death.
_GUARD = """trap '' HUP INT TERM; exec 3<&0; (read -r _ <&3 || exec "$@") &"""
_LARGEST_SILENT_DEVIATION = 0.01

_Writes = list[tuple[Path, int]]


@contextmanager
def holding(limits: PowerLimits) -> Iterator[None]:
    """Raises `InputError` where this node cannot be set."""
    restore_abandoned()
    if limits == NO_LIMITS:
        yield
        return
    writes = _frequency_writes(limits.cpu_frequency_mhz) + _cap_writes(limits.power_cap_watts)
    with _open_record() as record:
        if not try_lock(record):
            raise InputError(f"another job is holding the frequency or power of {node_name()}")
        with _guarded():
            try:
                json.dump([(str(path), read_text(path)) for path, _ in writes], record)
                record.flush()
                for path, value in writes:
                    _write(path, value)
                yield
            finally:
                _restore(record)


def restore_abandoned() -> None:
    if _record_path().exists():
        with suppress(InputError), _open_record() as record:
            if try_lock(record):
                _restore(record)


def with_limits_as_read(
    result: CommandResult, asked: PowerLimits, nodes: Sequence[SampledNode]
) -> CommandResult:
    """Each is that of the node which stayed furthest from what was asked."""
    for name, wanted in asdict(asked).items():
        if wanted is None:
            continue
        by_node = {node.name: _nearest_reading(node, name, wanted) for node in nodes}
        host, read = max(by_node.items(), key=lambda item: abs(item[1] - wanted))
        result = replace(result, **{name: read if math.isfinite(read) else None})
        if not is_as_asked(read, wanted):
            found = f"{read:g}" if math.isfinite(read) else "none"
            note = f"{name} was to be {wanted:g}, but {host} had {found}"
            result = replace(result, notes=(*result.notes, note))
    return result


def is_as_asked(read: float, asked: float) -> bool:
    return abs(read / asked - 1) <= _LARGEST_SILENT_DEVIATION


def _nearest_reading(node: SampledNode, name: str, wanted: float) -> float:
    series = node.samples.series.get((meter.NAME, name))
    readings = filter(math.isfinite, series.values if series else ())
    return min(readings, key=lambda value: abs(value - wanted), default=math.inf)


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


def _restore(record: IO[str]) -> None:
    record.seek(0)
    with suppress(json.JSONDecodeError):  # It is empty, or was cut short before any change.
        for path, text in reversed(json.load(record)):
            with suppress(OSError):
                Path(path).write_text(f"{text}\n")
    record.truncate(0)


def _record_path() -> Path:
    node = hashlib.sha256(os.fsencode(f"{node_name()}:{sysfs()}")).hexdigest()[:12]
    return Path(tempfile.gettempdir(), f"solvemeter-limits-{os.getuid()}-{node}.json")


@contextmanager
def _open_record() -> Iterator[IO[str]]:
    """Its folder is everyone's, and it names files to write, so it must be this user's own."""
    path = _record_path()
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    with os.fdopen(descriptor, "a+") as record:
        if os.fstat(descriptor).st_uid != os.getuid():
            raise InputError(f"{path} belongs to another user; set TMPDIR to another folder")
        yield record


@contextmanager
def _guarded() -> Iterator[None]:
    """If this process is killed within the block, another restores the node."""
    command, quiet = ["sh", "-c", _GUARD, "guard", *RESTORE_COMMAND], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as guard:
        guard.wait()
        try:
            yield
        finally:
            guard.communicate(b"\n")
