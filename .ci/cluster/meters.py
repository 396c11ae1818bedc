"""Drives each mock host's RAPL package: host1 draws 100 W, host2 200 W, and so on."""

import os
import sys
import time
from pathlib import Path

RANGE_MICROJOULES = 3 * 10**9  # So that the counters wrap every few seconds.

state, count = Path(sys.argv[1]), int(sys.argv[2])
zones = [state / f"host{n}/sys/class/powercap/intel-rapl:0" for n in range(1, count + 1)]
for zone in zones:
    zone.mkdir(parents=True)
    (zone / "name").write_text("package-0\n")
    (zone / "max_energy_range_uj").write_text(f"{RANGE_MICROJOULES}\n")

try:  # A meter that waited for a busy core would show energy that is tens of milliseconds old.
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
except PermissionError:
    os.nice(-10)
while True:
    for number, zone in enumerate(zones, 1):
        microjoules = int(time.monotonic() * 100 * number * 1e6) % RANGE_MICROJOULES
        (zone / "next").write_text(f"{microjoules}\n")
        (zone / "next").replace(zone / "energy_uj")
    time.sleep(0.004)
