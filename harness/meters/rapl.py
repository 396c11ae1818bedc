"""The meter that reads RAPL's CPU and memory energy counters through Linux's powercap files."""

import math
import os
import re
from pathlib import Path

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import (
    DiscoverySettings,
    Meter,
    Sensor,
    Unreadable,
    file_meter,
    read_number,
)

UPDATE_SECONDS = 0.001
_COMPONENTS = {"package": "cpu", "dram": "memory", "psys": "platform"}


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the RAPL zones in /sys/class/powercap, or raise `Unavailable`."""
    root = sysfs() / "class/powercap"
    # The mmio zones duplicate the package zones, so they are used only if those are absent.
    zones = sorted(root.glob("intel-rapl:*")) or sorted(root.glob("intel-rapl-mmio:*"))
    if not zones:
        raise Unavailable(f"no RAPL zones in {root}", "on bare metal, modprobe intel_rapl_msr")
    if not any(os.access(zone / "energy_uj", os.R_OK) for zone in zones):
        remedy = f"as root: chmod a+r {root}/intel-rapl:*/energy_uj"
        raise Unreadable("energy_uj may only be read by root", remedy)
    named = {_full_name(zone): zone for zone in reversed(zones)}
    files = [(_sensor(name, zone), zone / "energy_uj", 1e-6) for name, zone in named.items()]
    return file_meter(files[::-1])


def _full_name(zone: Path) -> str:
    """Return a RAPL zone's name prefixed with its parents' names, such as package-0/dram."""
    name = read_text(zone / "name") or zone.name
    if zone.name.count(":") == 1:
        return name
    return f"{_full_name(zone.with_name(zone.name.rpartition(':')[0]))}/{name}"


def _sensor(name: str, zone: Path) -> Sensor:
    kind = name.rpartition("/")[2].partition("-")[0]
    wrap_joules = read_number(zone / "max_energy_range_uj", 1e-6)
    wrap = wrap_joules if 0 < wrap_joules < math.inf else None
    socket = re.sub(r"-die-\d+", "", name) if "-die-" in name else ""
    return Sensor(name, "energy", _COMPONENTS.get(kind, kind), UPDATE_SECONDS, wrap, socket)
