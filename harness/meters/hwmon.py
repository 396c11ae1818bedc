"""Linux's hwmon: energy and power in one meter, temperatures and fans in a slower one.

What each of hwmon's energy and power channels measures, by its driver and its label.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from solvemeter.errors import Unavailable
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import (
    Meter,
    Search,
    Sensor,
    file_meter,
    measured_by,
    read_number,
)

# Grace's levels nest: module (with the GPU), then socket (with memory), then the rails.
_LABELS = {
    r"esocket\d+": "cpu",
    r"(total )?module( input)? power.*": "module",
    r"grace power.*|total( input)? power.* socket \d+": "socket",
    r"cpu( rail)?( input)? power.*": "cpu",
    r"dram( rail)?( input)? power.*": "memory",
    r"(sysio|io|soc)( rail)?( input)? power.*": "io",
}
_CPU_DRIVERS = ("amd_hsmp_hwmon", "amd_hsmp", "fam15h_power")
_GPU_DRIVERS = ("amdgpu", "i915", "xe")
_GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_MI300A = "0x74a0"  # Its PCI device id.
_PART_OF_A_NODE = re.compile(
    r"(?<![a-z])(socket|rail|module|cpu|gpu|core|soc|dram|ddr|dimm|mem|memory|io|fan)s?(?![a-z])"
)
# NVIDIA's firmware passes other quantities off as power.
_NOT_POWER = re.compile(r"energy|throttle|samples|limit|\bcap\b")


@dataclass
class Channel:
    """It has a `component`, or a reason why it is `left_out`."""

    name: str
    driver: str
    label: str
    path: Path
    folder: Path
    component: str = ""
    left_out: str = ""
    is_sampled: bool = True

    @property
    def socket(self) -> str | None:
        match = re.search(r"socket ?(\d+)", self.label.lower())
        return match[1] if match else None

    def leave_out(self, reason: str, is_sampled: bool = True) -> None:
        self.component, self.left_out, self.is_sampled = "", reason, is_sampled


def assign_roles(channels: list[Channel]) -> None:
    """Channels with the same component will be added up, so none may contain another."""
    for channel in channels:
        if channel.driver not in _GPU_DRIVERS:
            _assign_by_label(channel)
    _assign_gpus([channel for channel in channels if channel.driver in _GPU_DRIVERS])
    by_component = defaultdict(list)
    for channel in (channel for channel in channels if channel.component):
        by_component[channel.component].append(channel)
    sockets = {channel.socket for channel in channels if channel.component} - {None}
    for members in by_component.values():
        _leave_out_repeats(members)
        seen = {channel.socket for channel in members if channel.component}
        if None not in seen and (lacking := sorted(map(str, sockets - seen))):
            for channel in members:
                channel.leave_out(
                    f"socket {lacking[0]} has no such sensor, so the sum would be short"
                )


def _assign_by_label(channel: Channel) -> None:
    label = " ".join(channel.label.lower().split())
    known = next((part for words, part in _LABELS.items() if re.fullmatch(words, label)), "")
    if label.startswith("ecore"):
        channel.leave_out("a core lies inside its socket", is_sampled=False)
    elif channel.driver == "power_meter" and _NOT_POWER.search(label):
        channel.leave_out("its label says that it is not the power drawn", is_sampled=False)
    elif known or channel.driver in _CPU_DRIVERS:
        channel.component = known or "cpu"
    elif channel.driver == "power_meter" and not _PART_OF_A_NODE.search(label):
        channel.component = "node"
    else:
        channel.leave_out("it is not known which part of the node it measures")


def _assign_gpus(channels: list[Channel]) -> None:
    """They are numbered in the order of the PCI bus, after NVIDIA's."""
    by_device = defaultdict(list)
    for channel in channels:
        by_device[channel.folder].append(channel)
    first_number = len(list(sysfs().glob("bus/pci/drivers/nvidia/*:*")))
    folders = sorted(by_device, key=lambda folder: (folder / "device").resolve().name)
    for number, folder in enumerate(folders, first_number):
        whole, *others = by_device[folder]
        for channel in others:
            channel.leave_out(f"it lies inside {whole.name}")
        reading = read_number(whole.path)
        if math.isnan(reading) or (reading == 0 and whole.path.name.startswith("power")):
            whole.leave_out("it gives no reading", is_sampled=False)
        elif read_text(folder / "device/device") == _MI300A:
            whole.component = "module"
        elif read_text(folder / "in1_label") == "vddnb":  # Only an APU has this voltage.
            whole.leave_out("the GPU is part of the CPU's package, which it measures too")
        elif variable := _narrowing_variable(whole.driver):
            whole.leave_out(f"{variable} gives the job some GPUs, and sysfs does not show which")
        else:
            whole.component = f"gpu{number}"


def _narrowing_variable(driver: str) -> str | None:
    names = map(read_text, sysfs().glob("class/hwmon/hwmon*/name"))
    gpus = sum(name == driver for name in names)
    for variable in _GPU_VARIABLES if driver == "amdgpu" else ("ZE_AFFINITY_MASK",):
        visible = os.environ.get(variable)
        if visible is not None and len(re.findall(r"\d[^,]*", visible)) < gpus:
            return variable
    return None


def _leave_out_repeats(members: list[Channel]) -> None:
    """One driver speaks for a component, with counters if it has them, and once for each socket."""
    first = min(members, key=lambda channel: not channel.path.name.startswith("energy"))
    by_socket: dict[str, Channel] = {}
    for channel in members:
        is_alike = channel.driver == first.driver and channel.path.name[0] == first.path.name[0]
        other = by_socket.setdefault(channel.socket or channel.name, channel) if is_alike else first
        if channel.component == "node" and channel is not first:
            channel.leave_out(f"it may be another supply than {first.name}, or the same one")
        elif other is not channel:
            channel.leave_out(measured_by(other.name))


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
