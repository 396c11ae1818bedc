"""Linux's hwmon: energy and power in one meter, temperatures and fans in a slower one."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import Meter, Search, Sensor, file_meter, read_number
from solvemeter.harness.meters.hwmon_roles import Channel, assign_roles


def discover(search: Search) -> Meter:
    channels = [
        channel
        for channel in _channels(r"energy\d+_input|power\d+_(average|input)")
        if not _repeats_another(channel.path)
    ]
    if not channels:
        raise Unavailable(
            f"no energy or power sensors in {sysfs() / 'class/hwmon'}",
            "if the firmware has a power meter, modprobe acpi_power_meter",
        )
    assign_roles(channels)
    files = [(_sensor(channel), channel.path, 1e-6) for channel in channels if channel.is_sampled]
    left_out = {channel.name: channel.left_out for channel in channels if channel.left_out}
    return replace(file_meter(files), left_out=left_out)


def discover_climate(search: Search) -> Meter:
    files = [
        (Sensor(channel.name, "fan"), channel.path, 1.0)
        if channel.path.name.startswith("fan")
        else (Sensor(channel.name, "temperature"), channel.path, 1e-3)
        for channel in _channels(r"(temp|fan)\d+_input")
    ]
    if not files:
        raise Unavailable("no temperature or fan sensors", "modprobe coretemp or k10temp")
    return file_meter(files, least_interval_seconds=1.0)


def _channels(pattern: str) -> Iterator[Channel]:
    folders = (sysfs() / "class/hwmon").glob("hwmon*")
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name)):
        driver = read_text(folder / "name") or read_text(folder / "device/name")
        paths = {path.name: path for path in (*folder.glob("device/*"), *folder.glob("*"))}
        for path in (paths[name] for name in sorted(paths) if re.fullmatch(pattern, name)):
            label = read_text(_beside(path, "label")) or read_text(_beside(path, "oem_info"))
            name = f"{folder.name}/{driver}/{path.name.partition('_')[0]} {label}"
            yield Channel(name.strip(), driver, label, path, folder)


def _repeats_another(path: Path) -> bool:
    """A power's mean is better than its value of the moment, unless only that can be read."""
    mean, moment = _beside(path, "average"), _beside(path, "input")
    if not (mean.exists() and moment.exists()):
        return False
    return path == (mean if math.isnan(read_number(mean)) else moment)


def _sensor(channel: Channel) -> Sensor:
    if channel.path.name.startswith("energy"):
        return Sensor(channel.name, "energy", channel.component, 0.001)
    window_seconds = read_number(_beside(channel.path, "average_interval"), 1e-3)
    update_seconds = window_seconds if window_seconds > 0 else 1.0
    return Sensor(channel.name, "power", channel.component, update_seconds)


def _beside(path: Path, item: str) -> Path:
    return path.with_name(f"{path.name.partition('_')[0]}_{item}")
