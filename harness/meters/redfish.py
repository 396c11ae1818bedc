"""The meter that reads the node's power from its management controller (BMC) through Redfish.

This module finds the node's chassis and its best reading, and redfish_client.py talks to the BMC.
The classes hold the properties that are used from DMTF's schemas of the same names.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec
from msgspec import Struct, field

from solvemeter.errors import Unavailable
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, Unreadable

if TYPE_CHECKING:
    from solvemeter.harness.meters.redfish_client import Bmc

#: The environment variable that names the settings file.
SETTINGS_VARIABLE = "SOLVEMETER_REDFISH"
_INTERVAL_SECONDS = 1.0
_SYSTEMS, _CHASSIS = "/redfish/v1/Systems", "/redfish/v1/Chassis"
# The quantity of each ReadingType, and the factor that converts it to watts or joules.
_READING_TYPES = {
    "Power": ("power", 1.0),
    "EnergyJoules": ("energy", 1.0),
    "EnergyWh": ("energy", 3600.0),
    "EnergykWh": ("energy", 3.6e6),
}
# The other types of chassis hold several nodes, as an Enclosure does, or a part of one.
_NODE_TYPES = ("RackMount", "StandAlone", "Blade", "Sled", "Cartridge")
# The other physical contexts name a part of the chassis, such as CPUSubsystem.
_WHOLE_CONTEXTS = (None, "Chassis", "Intake")
_NAME_A_CHASSIS = "name the node's own as chassis in the settings file"


class _Link(Struct):
    path: str = field(name="@odata.id")


class _Status(Struct, rename="pascal", frozen=True):
    state: str | None = None


class _Links(Struct, rename="pascal", frozen=True):
    chassis: tuple[_Link, ...] = ()
    computer_systems: tuple[_Link, ...] = ()


class _Collection(Struct, rename="pascal"):
    members: tuple[_Link, ...]


class _ComputerSystem(Struct, rename="pascal"):
    links: _Links = _Links()


class _Chassis(Struct, rename="pascal"):
    id: str
    chassis_type: str | None = None
    links: _Links = _Links()
    environment_metrics: _Link | None = None
    power: _Link | None = None
    sensors: _Link | None = None


class _Sensor(Struct, rename="pascal"):
    """A Sensor resource, or the excerpt of one that another resource holds."""

    reading: float | None = None
    reading_type: str | None = None
    sensing_interval: str | None = None
    data_source_uri: str | None = None
    status: _Status | None = None


class _EnvironmentMetrics(Struct):
    Power: _Sensor | None = field(default=None, name="PowerWatts")
    EnergyJoules: _Sensor | None = None
    EnergykWh: _Sensor | None = None


class _PowerControl(Struct, rename="pascal"):
    power_consumed_watts: float | None = None
    physical_context: str | None = None
    status: _Status | None = None


class _Power(Struct, rename="pascal"):
    power_control: tuple[_PowerControl, ...] = ()


#: A reading that a chassis may offer: its name, its ReadingType, and a function that gets it.
_Source = tuple[str, str, Callable[[], _Sensor]]


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter for the BMC that the user's settings file names, or raise `Unavailable`."""
    if not (settings_path := os.environ.get(SETTINGS_VARIABLE)):
        remedy = "set it to a file with the BMC's address, user and password"
        raise Unavailable(f"{SETTINGS_VARIABLE} is not set", remedy)
    # Every rank imports this module, and few need the libraries for HTTP and TLS.
    from solvemeter.harness.meters.redfish_client import RETRY_SECONDS, Bmc, MayPass

    bmc = Bmc(Path(settings_path))
    try:
        sensor, get_value = _find_reading(bmc)
    except MayPass:
        time.sleep(RETRY_SECONDS[0])
        sensor, get_value = _find_reading(bmc)

    def read() -> list[float]:
        """Read the sensor, or else switch to the settings file's new version and return NaN."""
        nonlocal bmc, get_value
        if not bmc.is_outdated:
            return [get_value()]
        new_sensor, get_new_value = _find_reading(new_bmc := Bmc(Path(settings_path)))
        # One power can continue another, but the step from one counter to another is no energy.
        if new_sensor.name != sensor.name and "energy" in (sensor.quantity, new_sensor.quantity):
            reason = f"the settings now lead to {new_sensor.name} instead of {sensor.name}"
            raise Unreadable(reason, "restart the measurement")
        bmc, get_value = new_bmc, get_new_value
        return [math.nan]

    return Meter([sensor], read, _INTERVAL_SECONDS)


def _find_reading(bmc: "Bmc") -> tuple[Sensor, Callable[[], float]]:
    """Return the best sensor that has a value, and a function that reads it in watts or joules."""
    from solvemeter.harness.meters.redfish_client import BadResource

    chassis, failures, impossible = _find_chassis(bmc), [], ""
    for name, reading_type, get in _sources(bmc, chassis):
        quantity, scale = _READING_TYPES[reading_type]
        is_counter = quantity == "energy"
        sensor = Sensor(f"{chassis.id}/{name}", quantity, "node", may_be_coarse=is_counter)
        try:
            value = _value(first := get())
        except BadResource as failure:
            failures.append(failure)
            continue
        # A BMC that lacks a sensor reports null, 0, or the largest number that its field holds.
        if not is_counter and value >= sensor.max_watts:
            impossible = f", as its reading of {value:,.0f} W is impossible"
        elif value > 0:
            break
    else:
        reason = f"{bmc.name} reports neither the power nor the energy of the chassis {chassis.id}"
        remedy = "if one of its Sensors does, name it as sensor in the settings file"
        raise failures[0] if failures else Unreadable(reason + impossible, remedy)
    sensor = replace(sensor, update_seconds=_update_seconds(bmc, first))
    return sensor, lambda: _value(get()) * scale


def _find_chassis(bmc: "Bmc") -> _Chassis:
    """Return the chassis that the settings name, or else the only one that can be the node.

    Raise `Unreadable` if that is in doubt, as a wrong chassis would give a plausible wrong power.
    """
    if bmc.settings.chassis:
        return bmc.get(f"{_CHASSIS}/{quote(bmc.settings.chassis, safe='')}", _Chassis)
    systems = bmc.get(_SYSTEMS, _Collection).members
    links = bmc.get(systems[0].path, _ComputerSystem).links.chassis if len(systems) == 1 else ()
    candidates = links or bmc.get(_CHASSIS, _Collection).members
    nodes = [
        chassis
        for chassis in (bmc.get(link.path, _Chassis) for link in candidates if len(systems) == 1)
        if chassis.chassis_type in _NODE_TYPES
        and len(chassis.links.computer_systems) in ((0, 1) if links else (1,))
    ]
    if len(nodes) != 1:
        names = ", ".join(link.path.rstrip("/").rpartition("/")[2] for link in candidates)
        reason = f"{bmc.name} does not show which chassis is this node, out of: {names or 'none'}"
        raise Unreadable(reason, _NAME_A_CHASSIS)
    return nodes[0]


def _sources(bmc: "Bmc", chassis: _Chassis) -> Iterator[_Source]:
    """Yield the readings that may give a chassis's total, best first.

    Power comes before energy, because a BMC does not say how large its counter's steps are, and a
    whole kWh lasts a node for hours.
    """
    if name := bmc.settings.sensor:
        folder = chassis.sensors.path if chassis.sensors else f"{_CHASSIS}/{chassis.id}/Sensors"
        path = f"{folder.rstrip('/')}/{quote(name, safe='')}"
        if (reading_type := bmc.get(path, _Sensor).reading_type) not in _READING_TYPES:
            remedy = f"name a sensor whose ReadingType is one of {', '.join(_READING_TYPES)}"
            raise Unreadable(f"{path} measures neither power nor energy", remedy)
        yield name, reading_type, lambda: bmc.get(path, _Sensor)
        return

    def metric(link: _Link, reading_type: str) -> Callable[[], _Sensor]:
        return lambda: getattr(bmc.get(link.path, _EnvironmentMetrics), reading_type) or _Sensor()

    if metrics := chassis.environment_metrics:
        yield "PowerWatts", "Power", metric(metrics, "Power")
    if power := chassis.power:
        yield "PowerConsumedWatts", "Power", lambda: _chassis_power(bmc.get(power.path, _Power))
    if metrics:
        yield from ((name, name, metric(metrics, name)) for name in ("EnergyJoules", "EnergykWh"))


def _chassis_power(power: _Power) -> _Sensor:
    """Return the power of the whole chassis, with no reading if it is in doubt which that is."""
    controls = [each for each in power.power_control if each.physical_context in _WHOLE_CONTEXTS]
    controls = [each for each in controls if each.physical_context == "Chassis"] or controls
    if len(controls) != 1:
        return _Sensor()
    return _Sensor(controls[0].power_consumed_watts, status=controls[0].status)


def _value(sensor: _Sensor) -> float:
    """Return a sensor's reading, or NaN if that is null or the sensor is not enabled."""
    is_enabled = not sensor.status or sensor.status.state in (None, "Enabled")
    return sensor.reading if is_enabled and sensor.reading is not None else math.nan


def _update_seconds(bmc: "Bmc", sensor: _Sensor) -> float:
    """Return the time between a sensor's updates if it declares one, but at least 1 s."""
    with suppress(msgspec.ValidationError, Unreadable):
        if sensor.data_source_uri:
            sensor = bmc.get(sensor.data_source_uri, _Sensor)
        declared = msgspec.convert(sensor.sensing_interval, timedelta).total_seconds()
        return max(declared, _INTERVAL_SECONDS)
    return _INTERVAL_SECONDS
