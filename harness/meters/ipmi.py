"""The meter that reads the node's power from its management controller (BMC) through IPMI DCMI."""

import re
import shutil

from solvemeter.errors import Unavailable
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor, Unreadable, run_command

_COMMAND = ("ipmitool", "dcmi", "power", "reading")


def discover(search: DiscoverySettings) -> Meter:
    """Return a meter that reads the node's power with ipmitool, or raise `Unavailable`."""
    if not shutil.which(_COMMAND[0]):
        raise Unavailable("ipmitool is not installed", "install it, with access to /dev/ipmi0")
    try:
        parse_watts(run_command(_COMMAND))
    except Unavailable as error:
        raise type(error)(str(error), error.remedy or "grant access to /dev/ipmi0") from None
    sensor = Sensor("dcmi", "power", "node", update_seconds=1.0)
    return Meter([sensor], lambda: [parse_watts(run_command(_COMMAND))], min_interval_seconds=1.0)


def parse_watts(output: str) -> float:
    """Extract the instantaneous power from ipmitool's output, or raise `Unavailable`."""
    watts = re.search(r"Instantaneous power reading:\s*(\d+)\s*Watts", output, re.IGNORECASE)
    # A BMC reports a plausible power even when its measurement is turned off.
    if not re.search(r"Power reading state is:\s*activated", output, re.IGNORECASE):
        raise Unreadable("the BMC's power reading is deactivated", "turn on DCMI power readings")
    if not watts:
        raise Unavailable("ipmitool printed no instantaneous power reading")
    return float(watts[1])
