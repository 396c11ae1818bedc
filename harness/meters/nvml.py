"""NVIDIA GPUs, through NVML."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pynvml

from solvemeter.errors import Unavailable
from solvemeter.harness.meters.base import Meter, Search, Sensor, Unreadable

_UPDATE_SECONDS = 0.1
_NOT_OURS = "it is not wholly the job's, by CUDA_VISIBLE_DEVICES"

_READINGS: dict[str, Callable[[Any], float]] = {
    "energy": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    "power": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "temperature": lambda gpu: _celsius(gpu),
    "utilisation": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
}


def discover(search: Search) -> Meter:
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpus]
    except pynvml.NVMLError as error:
        raise Unavailable(str(error), "it needs an NVIDIA GPU and its driver") from None

    sensors, readers, own = [], [], job_gpus(search.gpus, uuids)
    left_out = {f"gpu{index}": _NOT_OURS for index in range(len(gpus)) if index not in own}
    for index in own:
        offered = [name for name in _READINGS if not math.isnan(_read(name, gpus[index]))]
        if not {"energy", "power"} & set(offered):
            left_out[f"gpu{index}"] = "it gives neither energy nor power"
        # Before Volta there is no energy counter, and power has to be integrated.
        for quantity in (name for name in offered if name != "power" or "energy" not in offered):
            gpu = f"gpu{index}"
            sensors.append(Sensor(f"{gpu}/{quantity}", quantity, gpu, _UPDATE_SECONDS))
            readers.append(partial(_read, quantity, gpus[index]))
    if not sensors:
        kind = Unreadable if gpus else Unavailable
        raise kind("the job has no whole GPU", "see CUDA_VISIBLE_DEVICES")
    return Meter(sensors, lambda: [read() for read in readers], _UPDATE_SECONDS, left_out)


def job_gpus(visible: str | None, uuids: list[str]) -> list[int]:
    """NVML ignores CUDA_VISIBLE_DEVICES. A MIG slice is left out: its GPU's energy is shared.

    >>> job_gpus("2, GPU-a", ["GPU-ab", "GPU-cd", "GPU-ef"]), job_gpus("", ["GPU-ab"])
    ([0, 2], [])
    """
    if visible is None:
        return list(range(len(uuids)))
    entries = [entry.strip() for entry in visible.split(",")]
    prefixes = tuple(entry for entry in entries if entry.startswith("GPU-"))
    return [i for i, uuid in enumerate(uuids) if str(i) in entries or uuid.startswith(prefixes)]


def _celsius(gpu: Any) -> float:
    """Old drivers have only the call that later ones deprecate."""
    try:
        return pynvml.nvmlDeviceGetTemperatureV(gpu, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError_FunctionNotFound:
        return pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)


def _read(quantity: str, gpu: Any) -> float:
    try:
        return float(_READINGS[quantity](gpu))
    except pynvml.NVMLError:
        return math.nan
