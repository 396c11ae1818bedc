"""The meters for Linux's hwmon: one for energy and power, a slower one for temperatures and fans.

hwmon does not say which part of a node a channel measures, so that is inferred from the channel's
driver and label.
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
    DiscoverySettings,
    Meter,
    Sensor,
    file_meter,
    measured_by,
    read_number,
)

# On NVIDIA Grace these nest: a module contains the GPU and the socket, and the socket contains
# the CPU, memory and I/O rails.
_COMPONENTS_BY_LABEL = {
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
_MI300A = "0x74a0"  # The PCI device id of AMD's MI300A, whose sensor covers both CPU and GPU.
_PART_OF_A_NODE = re.compile(
    r"(?<![a-z])(socket|rail|module|cpu|gpu|core|soc|dram|ddr|dimm|mem|memory|io|fan)s?(?![a-z])"
)
# NVIDIA's firmware also exposes other quantities as power channels, with these words in the label.
_NOT_POWER = re.compile(r"energy|throttle|samples|limit|\bcap\b")


@dataclass
class _Channel:
    """An hwmon input file, with the component that it measures or why it is left out."""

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
        """Exclude the channel from energy totals. With `is_sampled`, it is still recorded."""
        self.component, self.left_out, self.is_sampled = "", reason, is_sampled


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for hwmon's energy and power sensors, or raise `Unavailable`."""
    channels = [
        channel
        for channel in _find_channels(r"energy\d+_input|power\d+_(average|input)")
        if not _is_redundant_power_file(channel.path)
    ]
    if not channels:
        raise Unavailable(
            f"no energy or power sensors in {sysfs() / 'class/hwmon'}",
            "if the firmware has a power meter, modprobe acpi_power_meter",
        )
    _assign_components(channels)
    files = [(_sensor(channel), channel.path, 1e-6) for channel in channels if channel.is_sampled]
    left_out = {channel.name: channel.left_out for channel in channels if channel.left_out}
    return replace(file_meter(files), left_out=left_out)


def discover_climate(search: DiscoverySettings) -> Meter:
    """Return a meter for hwmon's temperatures and fan speeds, or raise `Unavailable`."""
    files = [
        (Sensor(channel.name, "fan"), channel.path, 1.0)
        if channel.path.name.startswith("fan")
        else (Sensor(channel.name, "temperature"), channel.path, 1e-3)
        for channel in _find_channels(r"(temp|fan)\d+_input")
    ]
    if not files:
        raise Unavailable("no temperature or fan sensors", "modprobe coretemp or k10temp")
    return file_meter(files, min_interval_seconds=1.0)


def _find_channels(pattern: str) -> Iterator[_Channel]:
    """Yield the hwmon channels whose file names match the regular expression `pattern`."""
    folders = (sysfs() / "class/hwmon").glob("hwmon*")
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder.name)):
        driver = read_text(folder / "name") or read_text(folder / "device/name")
        paths = {path.name: path for path in (*folder.glob("device/*"), *folder.glob("*"))}
        for path in (paths[name] for name in sorted(paths) if re.fullmatch(pattern, name)):
            label = read_text(_sibling_file(path, "label")) or read_text(
                _sibling_file(path, "oem_info")
            )
            name = f"{folder.name}/{driver}/{path.name.partition('_')[0]} {label}"
            yield _Channel(name.strip(), driver, label, path, folder)


def _is_redundant_power_file(path: Path) -> bool:
    """Return whether to skip an hwmon power file because its channel has a better one.

    A channel may offer both an average and an instantaneous power. The average is used if it can be
    read.
    """
    mean, instantaneous = _sibling_file(path, "average"), _sibling_file(path, "input")
    if not (mean.exists() and instantaneous.exists()):
        return False
    return path == (mean if math.isnan(read_number(mean)) else instantaneous)


def _sensor(channel: _Channel) -> Sensor:
    if channel.path.name.startswith("energy"):
        return Sensor(channel.name, "energy", channel.component, 0.001)
    window_seconds = read_number(_sibling_file(channel.path, "average_interval"), 1e-3)
    update_seconds = window_seconds if window_seconds > 0 else 1.0
    return Sensor(channel.name, "power", channel.component, update_seconds)


def _sibling_file(path: Path, item: str) -> Path:
    """Return another file of the same hwmon channel, such as power1_label for power1_input."""
    return path.with_name(f"{path.name.partition('_')[0]}_{item}")


def _assign_components(channels: list[_Channel]) -> None:
    """Assign each hwmon channel to the component that it measures, or leave it out.

    Channels of the same component will be summed, so none of them may contain another, and together
    they must cover every socket.
    """
    for channel in channels:
        if channel.driver not in _GPU_DRIVERS:
            _assign_by_label(channel)
    _assign_gpus([channel for channel in channels if channel.driver in _GPU_DRIVERS])
    by_component = defaultdict(list)
    for channel in (channel for channel in channels if channel.component):
        by_component[channel.component].append(channel)
    sockets = {channel.socket for channel in channels if channel.component} - {None}
    for members in by_component.values():
        _leave_out_duplicates(members)
        seen = {channel.socket for channel in members if channel.component}
        if None not in seen and (lacking := sorted(map(str, sockets - seen))):
            for channel in members:
                channel.leave_out(
                    f"socket {lacking[0]} has no such sensor, so the sum would be too low"
                )


def _assign_by_label(channel: _Channel) -> None:
    label = " ".join(channel.label.lower().split())
    known = next(
        (
            part
            for label_pattern, part in _COMPONENTS_BY_LABEL.items()
            if re.fullmatch(label_pattern, label)
        ),
        "",
    )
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


def _assign_gpus(channels: list[_Channel]) -> None:
    """Assign hwmon channels to GPUs, which are numbered in PCI bus order after any NVIDIA GPUs.

    Only the first channel of each GPU is used. A GPU is left out if it gives no reading, is part of
    the CPU's package, or may not belong to the job. An MI300A counts as the component `module`.
    """
    by_device = defaultdict(list)
    for channel in channels:
        by_device[channel.folder].append(channel)
    first_number = len(list(sysfs().glob("bus/pci/drivers/nvidia/*:*")))
    folders = sorted(by_device, key=lambda folder: (folder / "device").resolve().name)
    for number, folder in enumerate(folders, first_number):
        main, *others = by_device[folder]
        for channel in others:
            channel.leave_out(f"it lies inside {main.name}")
        reading = read_number(main.path)
        if math.isnan(reading) or (reading == 0 and main.path.name.startswith("power")):
            main.leave_out("it gives no reading", is_sampled=False)
        elif read_text(folder / "device/device") == _MI300A:
            main.component = "module"
        elif read_text(folder / "in1_label") == "vddnb":  # Only an APU has this voltage.
            main.leave_out("the GPU is part of the CPU's package, which it measures too")
        elif variable := _gpu_restricting_variable(main.driver):
            main.leave_out(f"{variable} gives the job some GPUs, and sysfs does not show which")
        else:
            main.component = f"gpu{number}"


def _gpu_restricting_variable(driver: str) -> str | None:
    """Return the environment variable that hides some of a driver's GPUs from the job, if any."""
    names = map(read_text, sysfs().glob("class/hwmon/hwmon*/name"))
    gpus = sum(name == driver for name in names)
    for variable in _GPU_VARIABLES if driver == "amdgpu" else ("ZE_AFFINITY_MASK",):
        visible = os.environ.get(variable)
        if visible is not None and len(re.findall(r"\d[^,]*", visible)) < gpus:
            return variable
    return None


def _leave_out_duplicates(members: list[_Channel]) -> None:
    """Leave out the channels of one component that would count the same energy twice.

    Only one driver is kept, preferably one with energy counters, and only one channel per socket.
    The component `node` keeps only one channel in all.
    """
    first = min(members, key=lambda channel: not channel.path.name.startswith("energy"))
    by_socket: dict[str, _Channel] = {}
    for channel in members:
        is_alike = channel.driver == first.driver and channel.path.name[0] == first.path.name[0]
        other = by_socket.setdefault(channel.socket or channel.name, channel) if is_alike else first
        if channel.component == "node" and channel is not first:
            channel.leave_out(f"it may measure the same power supply as {first.name}")
        elif other is not channel:
            channel.leave_out(measured_by(other.name))
