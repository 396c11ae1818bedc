"""The meter for HPE Cray's pm_counters: the energy of the node, its CPUs, memory and GPUs."""

import re
from collections.abc import Sequence

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, file_meter, read_number

# `*_energy` would also match capped_energy and overshoot_energy, which are not components.
_ENERGY_FILE = re.compile(r"(?:(cpu|memory)_|accel(\d*)_)?energy")
_READ_ATTEMPTS = 3


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for Cray's pm_counters, or raise `Unavailable` if this node has none."""
    root = sysfs() / "cray/pm_counters"
    if not (root / "energy").exists():
        raise Unavailable(f"no {root}", "only HPE Cray compute nodes have it")
    scan_hz = read_number(root / "raw_scan_hz")
    update_seconds = 1 / scan_hz if scan_hz > 0 else 0.1

    sensors = [Sensor("startup", "epoch")] if (root / "startup").exists() else []
    for name in sorted(path.name for path in root.iterdir()):
        if name == "accel_energy" and (root / "accel0_energy").exists():
            continue
        if match := _ENERGY_FILE.fullmatch(name):
            part, gpu = match.groups()
            component = part or ("node" if gpu is None else f"gpu{gpu or 0}")
            sensors.append(Sensor(name, "energy", component, update_seconds))
        elif name.endswith("_temp"):
            sensors.append(Sensor(name, "temperature"))
    files = file_meter([(sensor, root / sensor.name, 1.0) for sensor in sensors])

    def read_one_scan() -> Sequence[float]:
        """Read all counter files, and retry if the hardware updated them during the reading."""
        for _ in range(_READ_ATTEMPTS):
            freshness, values = read_text(root / "freshness"), files.read()
            if read_text(root / "freshness") == freshness:
                break
        return values

    return Meter(sensors, read_one_scan)
