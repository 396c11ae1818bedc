"""The perf source's events by CPU, against libpfm's encodings of the vendors' names."""

import ctypes.util
import json
import os
import platform
import sys

import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import cpus, perf
from solvemeter.harness.counters.base import OnlySimilar

from support.commands import execute
from support.counters import describe_cpu, site_papi

ENCODE = """
import ctypes, json, struct, sys
pfm, codes = ctypes.CDLL(sys.argv[1]), []
if not pfm.pfm_initialize():
    for name in sys.argv[2:]:
        attr = ctypes.create_string_buffer(256)
        argument = ctypes.create_string_buffer(struct.pack("P32x", ctypes.addressof(attr)), 40)
        error = pfm.pfm_get_os_event_encoding(name.encode(), 8, 1, argument)
        codes.append(None if error else struct.unpack_from("I4xQ", attr))
print(json.dumps(codes))
"""
# Older versions of libpfm set the bits for mode, interrupt and enabling, which the kernel ignores.
CONTROL_BITS = 0x530000


def zen(refills, changes=":CHANGE_TO_X"):
    return {
        "PAPI_BR_INS": "RETIRED_BRANCH_INSTRUCTIONS",
        "PAPI_BR_MSP": "RETIRED_BRANCH_INSTRUCTIONS_MISPREDICTED",
        "PAPI_L1_DCM": f"REQUESTS_TO_L2_GROUP1:RD_BLK_L:RD_BLK_X:LS_RD_BLK_C_S{changes}",
        "zen::LOADS_DISPATCHED": "LS_DISPATCH:LD_DISPATCH:LD_ST_DISPATCH",
        "zen::STORES_DISPATCHED": "LS_DISPATCH:STORE_DISPATCH:LD_ST_DISPATCH",
        "zen::L1_DEMAND_REFILLS_FROM_DRAM": refills,
    }


FILLS = "DEMAND_DATA_CACHE_FILLS_FROM_SYSTEM"
INTEL = {
    "PAPI_LD_INS": "MEM_INST_RETIRED:ALL_LOADS",
    "PAPI_SR_INS": "MEM_INST_RETIRED:ALL_STORES",
    "PAPI_BR_INS": "BR_INST_RETIRED:ALL_BRANCHES",
    "PAPI_BR_MSP": "BR_MISP_RETIRED:COND",
    "PAPI_L1_DCM": "L1D:REPLACEMENT",
    "PAPI_L3_TCM": "LONGEST_LAT_CACHE:MISS",
}
NEOVERSE = {
    "PAPI_BR_INS": "BR_RETIRED",
    "PAPI_BR_MSP": "BR_MIS_PRED_RETIRED",
    "PAPI_L1_DCM": "L1D_CACHE_REFILL",
    **{f"arm::{name}": name for name in ("LD_SPEC", "ST_SPEC", "LL_CACHE_MISS_RD")},
}
ZEN2_REFILLS = "DATA_CACHE_REFILLS_FROM_SYSTEM:LS_MABRESP_LCL_DRAM:LS_MABRESP_RMT_DRAM"
NATIVE_NAMES = {
    "zen2": ("amd64_fam17h_zen2", zen(ZEN2_REFILLS)),
    "zen3": ("amd64_fam19h_zen3", zen(f"{FILLS}:MEM_IO_LCL:MEM_IO_RMT")),
    "zen4": ("amd64_fam19h_zen4", zen(f"{FILLS}:DRAM_IO_NEAR:DRAM_IO_FAR")),
    "zen5": ("amd64_fam1ah_zen5", zen(f"{FILLS}:DRAM_IO_NEAR:DRAM_IO_FAR", changes="")),
    "skx": ("skx", INTEL | {"PAPI_BR_MSP": "BR_MISP_RETIRED:CONDITIONAL"}),
    **{name: (name, INTEL) for name in ("icx", "spr", "gnr")},
    "adl": ("adl_glc", INTEL),
    **{name: (f"arm_{name}", NEOVERSE) for name in ("n1", "n2", "n3", "v1", "v2", "v3")},
}


@pytest.mark.parametrize("cpu", NATIVE_NAMES)
def test_each_raw_code_is_libpfms_for_the_vendors_event(sysfs, cpu):
    (pmu, natives), libpfm = NATIVE_NAMES[cpu], os.environ.get("SOLVEMETER_LIBPFM")
    if not (libpfm := libpfm or ctypes.util.find_library("pfm")):
        pytest.skip("libpfm is not installed")
    words = sys.executable, "-S", "-c", ENCODE, libpfm, *natives.values()
    encodings = json.loads(execute(*words, env={"LIBPFM_FORCE_PMU": pmu}).stdout)
    if not any(encodings):
        pytest.skip(f"{libpfm} was built without {pmu}")
    describe_cpu(sysfs.root, cpu)
    events = cpus.this_cpu().events
    assert {name: each.config for name, each in events.items() if each.type == cpus.RAW} == {
        name: config & ~CONTROL_BITS for name, (_, config) in zip(natives, encodings, strict=True)
    }


COMPARE = """
from solvemeter.errors import Unavailable
from solvemeter.harness.counters import cpus, papi
for name, own in cpus.this_cpu().events.items():
    try:
        if own.type == cpus.RAW and name.startswith("PAPI_"):
            print(name, own.config, *(each.config for each in papi.define(name).weights))
    except Unavailable:
        pass
"""


@pytest.mark.parametrize(
    ("cpu", "pmu"),
    [
        *(("bdw", "bdw_ep"), ("skx", "skx"), ("icx", "icx"), ("spr", "spr")),
        *((name, NATIVE_NAMES[name][0]) for name in ("zen2", "zen3", "zen4", "zen5")),
    ],
)
def test_each_raw_code_is_what_papi_defines_the_preset_by(sysfs, cpu, pmu):
    if platform.machine() != "x86_64":
        pytest.skip("libpfm has the tables of its own architecture only")
    variables = {"PAPI_DIR": str(site_papi()), "LIBPFM_FORCE_PMU": pmu}
    describe_cpu(sysfs.root, cpu)
    lines = execute(sys.executable, "-c", COMPARE, env=variables).stdout.splitlines()
    codes = {name: (int(own), int(its) & ~CONTROL_BITS) for name, own, its in map(str.split, lines)}
    assert "PAPI_BR_MSP" in codes
    assert {name: pair for name, pair in codes.items() if pair[0] != pair[1]} == {}


@pytest.mark.parametrize(
    ("cpu", "exact", "similar"),
    [
        ("gnr", "LD_INS SR_INS BR_INS L1_DCM L3_TCM", ""),
        ("zen2", "BR_INS L1_DCM", "LD_INS SR_INS L3_TCM"),
        ("v2", "BR_INS L1_DCM", "LD_INS SR_INS L3_TCM"),
        ("arl", "LD_INS SR_INS BR_INS L3_TCM", ""),
        ("knl", "LD_INS SR_INS BR_INS", ""),
        ("zen1", "BR_INS L1_DCM", ""),
        ("zen6", "BR_INS", ""),
        ("a64fx", "L1_DCM", ""),
        ("hygon", "", ""),
    ],
)
def test_a_preset_names_only_an_event_that_counts_it(sysfs, monkeypatch, cpu, exact, similar):
    monkeypatch.setattr(cpus.platform, "machine", lambda: "x86_64")
    describe_cpu(sysfs.root, cpu)
    found = {"exact": [], "similar": [], "absent": []}
    for preset in ("LD_INS", "SR_INS", "BR_INS", "L1_DCM", "L3_TCM"):
        try:
            perf.define(f"PAPI_{preset}")
            found["exact"].append(preset)
        except OnlySimilar as error:
            assert perf.define(error.similar).weights
            found["similar"].append(preset)
        except Unavailable:
            found["absent"].append(preset)
    assert (found["exact"], found["similar"]) == (exact.split(), similar.split())
