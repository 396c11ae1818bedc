"""The meter that reads RAPL through perf's `power` PMU, where the kernel corrects counter wraps."""

import os
import sys
import weakref

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, Unreadable, read_number
from solvemeter.harness.meters.rapl import UPDATE_SECONDS

_COMPONENTS = {"pkg": "cpu", "ram": "memory", "cores": "core", "gpu": "uncore", "psys": "platform"}


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the RAPL energy events of perf, or raise `Unavailable`."""
    pmu = sysfs() / "bus/event_source/devices/power"
    events = {name: pmu / f"events/energy-{name}" for name in _COMPONENTS}
    events = {name: path for name, path in events.items() if path.exists()}
    if not events:
        raise Unavailable(f"no energy events in {pmu}", "on bare metal, modprobe rapl")

    sensors, counters = [], []
    for name, path in events.items():
        config = int(read_text(path).partition("=")[2], 0)
        cpus = _cpus(read_text(pmu / "cpumask"))
        for cpu in cpus[:1] if name == "psys" else cpus:
            try:
                descriptor = perf.open_for_cpu(int(read_text(pmu / "type")), config, cpu)
            except Unavailable as error:
                raise Unreadable(str(error), error.remedy) from None
            counters.append((descriptor, read_number(path.with_suffix(".scale"))))
            topology = sysfs() / f"devices/system/cpu/cpu{cpu}/topology"
            package = read_text(topology / "physical_package_id")
            part, socket = _COMPONENTS[name], f"{name}-{package}" if package else ""
            sensors.append(Sensor(f"{name}@cpu{cpu}", "energy", part, UPDATE_SECONDS, None, socket))

    def read() -> list[float]:
        return [int.from_bytes(os.read(fd, 8), sys.byteorder) * scale for fd, scale in counters]

    for descriptor, _ in counters:
        weakref.finalize(read, os.close, descriptor)
    return Meter(sensors, read)


def _cpus(mask: str) -> list[int]:
    """Expand a kernel CPU list such as "0-3,8" into CPU numbers."""
    spans = ([int(end) for end in part.split("-")] for part in mask.split(","))
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]
