"""Linux's hwmon: energy and power in one meter, temperatures and fans in a slower one."""

import re
from collections.abc import Iterator
from pathlib import Path

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import Meter, Search, Sensor, file_meter, read_number

# Grace's levels nest: module (with the GPU), then socket (with memory), then CPU and I/O rails.
_LABELS = {
    "Esocket": "cpu",
    "Module Power": "module",
    "Grace Power": "socket",
    "CPU Power": "cpu",
    "SysIO Power": "io",
}


def discover(search: Search) -> Meter:
    files: list[tuple[Sensor, Path, float]] = []
    for chip, name, path in _channels(r"energy\d+_input|power\d+_(average|input)"):
        channel = path.name.partition("_")[0]
        is_repeat = path.name.endswith("_input") and _beside(path, "average").exists()
        label = read_text(_beside(path, "label")) or read_text(_beside(path, "oem_info"))
        if is_repeat or label.startswith("Ecore"):
            continue
        component = next((part for start, part in _LABELS.items() if label.startswith(start)), "")
        # A second ACPI meter may be another supply or the same one; only the first is the node.
        if not component and chip == "power_meter":
            component = "" if any(sensor.component == "node" for sensor, *_ in files) else "node"
        if channel.startswith("energy"):
            files.append((Sensor(name, "energy", component, 0.001), path, 1e-6))
        else:
            window_seconds = read_number(_beside(path, "average_interval"), 1e-3)
            update_seconds = window_seconds if window_seconds > 0 else 1.0
            files.append((Sensor(name, "power", component, update_seconds), path, 1e-6))
    if not files:
        raise Unavailable(
            f"no energy or power sensors in {sysfs() / 'class/hwmon'}",
            "if the firmware has a power meter, modprobe acpi_power_meter",
        )
    return file_meter(files)


def discover_climate(search: Search) -> Meter:
    files = [
        (Sensor(name, "fan"), path, 1.0)
        if path.name.startswith("fan")
        else (Sensor(name, "temperature"), path, 1e-3)
        for _, name, path in _channels(r"(temp|fan)\d+_input")
    ]
    if not files:
        raise Unavailable("no temperature or fan sensors", "modprobe coretemp or k10temp")
    return file_meter(files, least_interval_seconds=1.0)


def _channels(pattern: str) -> Iterator[tuple[str, str, Path]]:
    """The driver's name, a unique name for the channel, and its file."""
    for folder in sorted((sysfs() / "class/hwmon").glob("hwmon*")):
        chip = read_text(folder / "name") or read_text(folder / "device/name")
        paths = {path.name: path for path in (*folder.glob("device/*"), *folder.glob("*"))}
        for path in (paths[name] for name in sorted(paths) if re.fullmatch(pattern, name)):
            label = read_text(_beside(path, "label"))
            name = f"{folder.name}/{chip}/{path.name.partition('_')[0]} {label}"
            yield chip, name.strip(), path


def _beside(path: Path, item: str) -> Path:
    return path.with_name(f"{path.name.partition('_')[0]}_{item}")
