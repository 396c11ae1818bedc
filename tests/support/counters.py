"""Stand-ins for a CPU's identity and its PMU, and the real PAPI 7 that the checks install."""

import os
from pathlib import Path

import pytest

from support.commands import execute
from support.programs import PROGRAMS
from support.sysfs import Sysfs

# The vendor, family and model on x86, and the register MIDR_EL1 on Arm.
CPUS = {
    **{"zen1": (2, 0x17, 0x01), "zen2": (2, 0x17, 0x31), "zen3": (2, 0x19, 0x01)},
    **{"zen4": (2, 0x19, 0x11), "zen5": (2, 0x1A, 0x02), "zen6": (2, 0x1A, 0x50)},
    **{"skx": (0, 6, 0x55), "icx": (0, 6, 0x6A), "spr": (0, 6, 0x8F), "gnr": (0, 6, 0xAD)},
    "bdw": (0, 6, 0x4F),
    **{"adl": (0, 6, 0x97), "arl": (0, 6, 0xC6), "knl": (0, 6, 0x57), "hygon": (9, 0x18, 0)},
    **{"n1": 0x413FD0C1, "v1": 0x411FD401, "n2": 0x410FD490, "v2": 0x410FD4F0},
    **{"v3": 0x410FD841, "n3": 0x410FD8E0, "a64fx": 0x461F0010},
}


def describe_cpu(root, name):
    """Write the identity of a CPU into a sysfs tree, as Linux does, and return the tree's root."""
    if isinstance(cpu := CPUS[name], int):
        Sysfs(root).write("devices/system/cpu/cpu0/regs/identification", midr_el1=f"{cpu:#018x}")
    else:
        alias = "cpu:type:x86,ven{:04X}fam{:04X}mod{:04X}:feature:,0000,0001".format(*cpu)
        Sysfs(root).write("devices/system/cpu", modalias=alias)
    return root


def simulated_pmu():
    """Build the library that, when it is preloaded, gives the kernel a PMU of six counters."""
    done = execute("cc", "-shared", "-fPIC", PROGRAMS / "pmu.c", "-o", "pmu.so", "-ldl")
    assert done.returncode == 0, done.stderr
    return Path("pmu.so").absolute()


def site_papi():
    """Return the prefix of the PAPI that SOLVEMETER_LIBPFM belongs to."""
    prefix = Path(os.environ.get("SOLVEMETER_LIBPFM", "/none/lib/none")).parents[1]
    if not (prefix / "lib/libpapi.so").exists():
        pytest.skip("SOLVEMETER_LIBPFM is not in an installation of PAPI")
    return prefix
