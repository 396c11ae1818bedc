"""The events that the perf source counts under each of PAPI's names, by CPU.

The codes and model numbers follow Linux's tools/perf/pmu-events and libpfm. An event that is a
different quantity from the preset has a name of its own. docs/explanation/counters.md says what
each one counts.
"""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from solvemeter.harness.counters.base import PerfEvent

HARDWARE, SOFTWARE, CACHE, RAW = 0, 1, 3, 4


class Cpu(NamedTuple):
    """A kind of CPU, with its events by name.

    `similar` maps a preset that the CPU lacks to the name of its closest event.
    """

    name: str
    events: Mapping[str, PerfEvent]
    similar: Mapping[str, str] = {}


#: The kernel's generic events that mean the same on every CPU that has them.
ANY_CPU = Cpu(
    "an unknown CPU",
    {
        "PAPI_TOT_CYC": PerfEvent(HARDWARE, 0),
        "PAPI_TOT_INS": PerfEvent(HARDWARE, 1),
        "PAPI_REF_CYC": PerfEvent(HARDWARE, 9),
        "perf::CPU-CLOCK": PerfEvent(SOFTWARE, 0),
        "perf::TASK-CLOCK": PerfEvent(SOFTWARE, 1),
        "perf::PAGE-FAULTS": PerfEvent(SOFTWARE, 2),
        "perf::MINOR-FAULTS": PerfEvent(SOFTWARE, 5),
        "perf::MAJOR-FAULTS": PerfEvent(SOFTWARE, 6),
    },
)
# The kernel's other generic events. Each CPU below takes those that count the preset there.
_GENERIC = {
    "PAPI_L3_TCM": PerfEvent(HARDWARE, 3),
    "PAPI_BR_INS": PerfEvent(HARDWARE, 4),
    "PAPI_BR_MSP": PerfEvent(HARDWARE, 5),
    "PAPI_LD_INS": PerfEvent(CACHE, 0),
    "PAPI_SR_INS": PerfEvent(CACHE, 1 << 8),
    "PAPI_L1_DCM": PerfEvent(CACHE, 1 << 16),
}


# The names that those events have where they only resemble the preset.
_GENERIC_NAMES = {
    "PAPI_BR_MSP": "perf::BRANCH-MISSES",
    "PAPI_LD_INS": "perf::L1-DCACHE-LOADS",
    "PAPI_L1_DCM": "perf::L1-DCACHE-LOAD-MISSES",
}


def _with_generic(name: str, presets: str, similar: str = "", **codes: int) -> Cpu:
    """Return a CPU with generic events for `presets`, and with raw `codes` for other presets.

    For the presets in `similar`, the generic event is only the closest one.
    """
    events = {f"PAPI_{preset}": _GENERIC[f"PAPI_{preset}"] for preset in presets.split()}
    names = {f"PAPI_{preset}": _GENERIC_NAMES[f"PAPI_{preset}"] for preset in similar.split()}
    events |= {event: _GENERIC[preset] for preset, event in names.items()}
    events |= {preset: PerfEvent(RAW, code) for preset, code in codes.items()}
    return Cpu(name, {**ANY_CPU.events, **events}, names)


def _with_raw(name: str, codes: Mapping[str, int], **similar: tuple[str, int]) -> Cpu:
    """Return a CPU with raw codes for presets, and with a similar event for each of some others."""
    raw = {e: PerfEvent(RAW, code) for e, code in (*codes.items(), *similar.values())}
    names = {preset: event for preset, (event, _) in similar.items()}
    return Cpu(name, {**ANY_CPU.events, **raw}, names)


def _zen(name: str, l1_misses: int) -> Cpu:
    return _with_raw(
        name,
        {"PAPI_BR_INS": 0xC2, "PAPI_BR_MSP": 0xC3, "PAPI_L1_DCM": l1_misses},
        PAPI_LD_INS=("zen::LOADS_DISPATCHED", 0x0529),
        PAPI_SR_INS=("zen::STORES_DISPATCHED", 0x0629),
        PAPI_L3_TCM=("zen::L1_DEMAND_REFILLS_FROM_DRAM", 0x4843),
    )


def _intel(name: str, mispredicted_conditionals: int) -> Cpu:
    codes = {"PAPI_LD_INS": 0x81D0, "PAPI_SR_INS": 0x82D0, "PAPI_BR_INS": 0xC4}
    codes |= {"PAPI_L1_DCM": 0x0151, "PAPI_L3_TCM": 0x412E}
    return _with_raw(name, {**codes, "PAPI_BR_MSP": mispredicted_conditionals})


_ICE_LAKE = _intel("Intel Ice Lake to Granite Rapids", 0x11C5)
_NEOVERSE = _with_raw(
    "Arm Neoverse",
    {"PAPI_BR_INS": 0x21, "PAPI_BR_MSP": 0x22, "PAPI_L1_DCM": 0x03},
    PAPI_LD_INS=("arm::LD_SPEC", 0x70),
    PAPI_SR_INS=("arm::ST_SPEC", 0x71),
    PAPI_L3_TCM=("arm::LL_CACHE_MISS_RD", 0x37),
)
# A CPU has the events of the first pattern that matches what `_identity` returns.
_CPUS = {
    "intel-6-(4E|5E|55|8E|9E|A5|A6)": _intel("Intel Skylake to Comet Lake", 0x01C5),
    # Ice Lake to Rocket Lake; Sapphire, Emerald and Granite Rapids.
    "intel-6-(6A|6C|7D|7E|8C|8D|A7|8F|CF|AD|AE)": _ICE_LAKE,
    # Alder, Raptor and Meteor Lake are hybrid. The kernel counts raw events on their P-cores only.
    "intel-6-(97|9A|B7|BA|BF|AA|AC|B5)": _ICE_LAKE,
    "intel-6-(2A|2D|3A|3E)": _with_generic(
        "Intel Sandy and Ivy Bridge", "LD_INS SR_INS BR_INS BR_MSP L1_DCM L3_TCM"
    ),
    "intel-6-(3C|3F|45|46|3D|47|4F|56)": _with_generic(
        "Intel Haswell and Broadwell", "LD_INS SR_INS BR_INS L1_DCM L3_TCM", PAPI_BR_MSP=0x01C5
    ),
    # Sierra and Clearwater Forest, and Arrow, Lunar and Panther Lake.
    "intel-6-(AF|DD|C5|C6|BD|CC)": _with_generic(
        "this Intel CPU", "LD_INS SR_INS BR_INS L3_TCM", similar="BR_MSP"
    ),
    "intel-.*": _with_generic("this Intel CPU", "LD_INS SR_INS BR_INS", similar="BR_MSP"),
    "amd-17-[12]?.": _with_generic("AMD Zen 1", "BR_INS BR_MSP L1_DCM"),
    "amd-1[79]-.*": _zen("AMD Zen 2 to 4", l1_misses=0xE860),
    "amd-1A-[12467]?.": _zen("AMD Zen 5", l1_misses=0xE060),
    "amd-.*": _with_generic("this AMD CPU", "BR_INS BR_MSP"),
    # N1, V1, N2, V2, V3AE, V3 and N3, and Microsoft's Cobalt 100, which is an N2.
    "arm-(41-(D0C|D40|D49|D4F|D83|D84|D8E)|6D-D49)": _NEOVERSE,
    "arm-.*|aarch64": _with_generic("this Arm CPU", "L1_DCM"),
    "ppc64le": _with_generic("POWER", "BR_INS BR_MSP", similar="LD_INS L1_DCM"),
}
_X86_VENDORS = {0: "intel", 2: "amd"}


def this_cpu() -> Cpu:
    """Return the kind of CPU that this node has."""
    identity = _identity()
    return next((cpu for ids, cpu in _CPUS.items() if re.fullmatch(ids, identity)), ANY_CPU)


def _identity() -> str:
    """Return this CPU's identity, such as `amd-19-11` or `arm-41-D4F`, or else its architecture.

    The numbers are hexadecimal: the family and model on x86, and the implementer and part on Arm.
    """
    # A trace imports this module on each host, so it avoids the slow import of `machine.sysfs`.
    folder = Path(os.environ.get("SOLVEMETER_SYSFS") or "/sys", "devices/system/cpu")
    with suppress(OSError, ValueError):
        midr = int((folder / "cpu0/regs/identification/midr_el1").read_text(), 16)
        return f"arm-{midr >> 24 & 0xFF:X}-{midr >> 4 & 0xFFF:X}"
    with suppress(OSError, ValueError, KeyError):
        alias = (folder / "modalias").read_text()
        numbers = re.findall("(?:ven|fam|mod)([0-9A-F]{4})", alias)
        vendor, family, model = (int(number, 16) for number in numbers)
        return f"{_X86_VENDORS[vendor]}-{family:X}-{model:X}"
    return platform.machine()
