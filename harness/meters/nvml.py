"""The meter for NVIDIA GPUs, which reads energy, temperature and utilisation through NVML."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from solvemeter.errors import Unavailable
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, Unreadable

_UPDATE_SECONDS = 0.1
_NOT_IN_JOB = "CUDA_VISIBLE_DEVICES does not give the job this whole GPU"

_READINGS: dict[str, Callable[[Any], float]] = {
    "energy": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    "power": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "temperature": lambda gpu: _celsius(gpu),
    "utilisation": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
}


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the job's NVIDIA GPUs, or raise `Unavailable`."""
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpus]
    except pynvml.NVMLError as error:
        raise Unavailable(str(error), "this meter needs an NVIDIA GPU and its driver") from None

    sensors, readers, own = [], [], _job_gpus(search.gpus, uuids)
    left_out = {f"gpu{index}": _NOT_IN_JOB for index in range(len(gpus)) if index not in own}
    for index in own:
        offered = [name for name in _READINGS if not math.isnan(_read(name, gpus[index]))]
        if not {"energy", "power"} & set(offered):
            left_out[f"gpu{index}"] = "it gives neither energy nor power"
        # GPUs older than Volta have no energy counter, so their power is sampled instead.
        for quantity in (name for name in offered if name != "power" or "energy" not in offered):
            gpu = f"gpu{index}"
            sensors.append(Sensor(f"{gpu}/{quantity}", quantity, gpu, _UPDATE_SECONDS))
            readers.append(partial(_read, quantity, gpus[index]))
    if own and not sensors:
        raise Unreadable("the job's GPUs report neither energy nor power", "check their driver")
    if not sensors:
        kind = Unreadable if gpus else Unavailable
        raise kind("the job has no whole GPU", "check CUDA_VISIBLE_DEVICES")
    return Meter(sensors, lambda: [read() for read in readers], _UPDATE_SECONDS, left_out)


def discover_power(search: DiscoverySettings) -> Meter:
    """Return a meter for the power of the GPUs that `discover` reads by their energy counters.

    It serves to check those counters. Raise `Unavailable` if there are none.
    """
    counted = [each.component for each in discover(search).sensors if each.quantity == "energy"]
    gpus = {name: pynvml.nvmlDeviceGetHandleByIndex(int(name[3:])) for name in counted}
    gpus = {name: gpu for name, gpu in gpus.items() if not math.isnan(_read("power", gpu))}
    if not gpus:
        raise Unavailable("no GPU reports both its energy and its power")
    sensors = [Sensor(f"{name}/power", "power", name, _UPDATE_SECONDS) for name in gpus]
    return Meter(sensors, lambda: [_read("power", gpu) for gpu in gpus.values()], _UPDATE_SECONDS)


def _job_gpus(visible: str | None, uuids: list[str]) -> list[int]:
    """Return the indices of the GPUs that `visible`, the value of CUDA_VISIBLE_DEVICES, selects.

    NVML itself ignores that variable. `uuids` lists the node's GPUs, and None selects them all. A
    MIG slice selects nothing, because its GPU's energy is shared with other slices.

    >>> _job_gpus("2, GPU-a", ["GPU-ab", "GPU-cd", "GPU-ef"]), _job_gpus("", ["GPU-ab"])
    ([0, 2], [])
    """
    if visible is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in visible.split(",")]
    prefixes = tuple(entry for entry in entries if entry.startswith("GPU-"))
    return [i for i, uuid in enumerate(uuids) if str(i) in entries or uuid.startswith(prefixes)]


def _celsius(gpu: Any) -> float:
    """Return a GPU's temperature, falling back on the deprecated NVML call for old drivers."""
    try:
        return pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError_FunctionNotFound:
        return pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)


def _read(quantity: str, gpu: Any) -> float:
    try:
        return float(_READINGS[quantity](gpu))
    except pynvml.NVMLError:
        return math.nan
