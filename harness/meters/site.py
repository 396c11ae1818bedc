"""The meter that runs the user's --meter-command, which prints lines such as `node 412 W`."""

import math
import re
import shlex

from solvemeter.errors import Unavailable
from solvemeter.harness.meters.base import (
    DiscoverySettings,
    Meter,
    Sensor,
    is_whole_watt_hours,
    run_command,
)

_UPDATE_SECONDS = 0.25
_FORMAT_REMEDY = "print one reading a line, such as: node 412.5 W"
_UNKNOWN_COMPONENT = "only node, cpu, memory and gpu are known as parts of a node"
_SCALES = {
    "energy": {"j": 1.0, "kj": 1e3, "wh": 3600.0, "kwh": 3.6e6},
    "power": {"w": 1.0, "watts": 1.0, "kw": 1e3},
    "temperature": {"c": 1.0, "°c": 1.0},
    "fan": {"rpm": 1.0},
    "utilisation": {"%": 1.0},
}
_UNITS = {unit: (kind, scale) for kind, units in _SCALES.items() for unit, scale in units.items()}
_GAP = r"[\s,;:=|\"]"
_READING = re.compile(
    rf"{_GAP}*([a-z][\w./-]*){_GAP}+([-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?){_GAP}*([a-z°%]+){_GAP}*"
)
_COMPONENT = re.compile(r"(node|cpu|memory)(\d*)|(gpu)(\d*)")


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the readings that --meter-command prints, or raise `Unavailable`."""
    command = shlex.split(search.options.meter_command or "")
    if not command:
        raise Unavailable("no meter command was given", "pass --meter-command")
    output = run_command(command)
    first_readings = _parse_readings(output)
    keys = list(first_readings)
    for line in output.splitlines():
        if _COMPONENT.match(line.lower().strip(' "')) and not _parse_readings(line):
            raise Unavailable(f"cannot read the line {line.strip()!r}", _FORMAT_REMEDY)
    if not keys:
        raise Unavailable(f"{command[0]} printed no readings", _FORMAT_REMEDY)

    readings = first_readings

    def read() -> list[float]:
        nonlocal readings
        readings = _parse_readings(run_command(command))
        return [readings.get(key, math.nan) for key in keys]

    def has_grown() -> bool:
        """Return whether there are new readings, of which none covers an earlier one's energy."""
        latest = list(readings)
        is_kept = (_component(*key, keys) == _component(*key, latest) for key in keys)
        return set(latest) > set(keys) and all(is_kept)

    # A power reading follows a run better than a counter of whole Wh, but worse than a fine one.
    outdone = [
        (name, "energy")
        for name in _names_in_watt_hours(output)
        if (name, "power") in keys and is_whole_watt_hours(first_readings[name, "energy"])
    ]
    counted = [key for key in keys if key not in outdone]
    sensors = [
        Sensor(
            f"{name}/{quantity}",
            quantity,
            _component(name, quantity, counted) if (name, quantity) in counted else "",
            _UPDATE_SECONDS,
            may_be_coarse=quantity == "energy",
        )
        for name, quantity in keys
    ]
    left_out = {
        sensor.name: "another reading covers it"
        if _COMPONENT.fullmatch(name)
        else _UNKNOWN_COMPONENT
        for sensor, (name, quantity) in zip(sensors, keys, strict=True)
        if quantity in ("energy", "power") and not sensor.component
    }
    return Meter(sensors, read, _UPDATE_SECONDS, left_out, has_grown=has_grown)


def _parse_readings(output: str) -> dict[tuple[str, str], float]:
    """Parse a meter command's output into values keyed by name and quantity.

    Values are converted to the standard unit of their quantity. Other lines are ignored.

    >>> _parse_readings("PDU 7\\nNode: 0.4 kW")
    {('node', 'power'): 400.0}
    """
    readings = {}
    for line in output.lower().splitlines():
        if (match := _READING.fullmatch(line)) and match[3] in _UNITS:
            quantity, scale = _UNITS[match[3]]
            readings[match[1], quantity] = float(match[2]) * scale
    return readings


def _names_in_watt_hours(output: str) -> list[str]:
    """Return the names of the readings that a meter command prints in Wh or kWh."""
    matches = map(_READING.fullmatch, output.lower().splitlines())
    return [match[1] for match in matches if match and match[3] in ("wh", "kwh")]


def _component(name: str, quantity: str, keys: list[tuple[str, str]]) -> str:
    """Return the component that a named reading measures, or "" if it must not be counted.

    `keys` has the (name, quantity) of every reading. A reading is not counted if its name is
    unknown, or if another reading in `keys` covers the same energy.

    >>> [_component("gpu", "power", [("gpu0", other)]) for other in ("power", "temperature")]
    ['', 'gpu0']
    """
    match = _COMPONENT.fullmatch(name)
    if not match or (quantity == "power" and (name, "energy") in keys):
        return ""
    if match[3]:
        has_numbered = any(re.fullmatch(r"gpu\d+", n) and q in ("energy", "power") for n, q in keys)
        return name if match[4] else "" if has_numbered else "gpu0"
    has_total = match[2] and ((match[1], "energy") in keys or (match[1], "power") in keys)
    return "" if has_total else match[1]
