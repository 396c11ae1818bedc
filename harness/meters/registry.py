"""Every kind of meter, by name."""

from collections.abc import Callable

from solvemeter.harness.meters import (
    cray,
    hwmon,
    ipmi,
    job_cpu,
    limits,
    load,
    nvml,
    rapl,
    rapl_perf,
    site,
)
from solvemeter.harness.meters.base import Meter, Search
from solvemeter.harness.storage.configuration import NO_LIMITS

Discovery = Callable[[Search], Meter]

ENERGY_METERS: dict[str, Discovery] = {
    "site": site.discover,
    "cray": cray.discover,
    "nvml": nvml.discover,
    "rapl": rapl.discover,
    "rapl-perf": rapl_perf.discover,
    "hwmon": hwmon.discover,
    "ipmi": ipmi.discover,
}
OTHER_METERS: dict[str, Discovery] = {"climate": hwmon.discover_climate, "load": load.discover}


def chosen_meters(search: Search) -> dict[str, Discovery]:
    names = list(ENERGY_METERS if search.options.meters is None else search.options.meters)
    if search.options.meter_command:
        names.append("site")
    reading_back = {} if search.limits == NO_LIMITS else {limits.NAME: limits.discover}
    of_job = {job_cpu.NAME: lambda _: meter} if (meter := search.job_cpu) else {}
    return {name: ENERGY_METERS[name] for name in names} | OTHER_METERS | reading_back | of_job
