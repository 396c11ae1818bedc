"""Finding a PAPI, and what it defines. PAPI starts once in a process, so each case has its own."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi

from support.commands import execute, result_of
from support.counters import site_papi

DEFINE = """
import json, sys
from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi

def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Unavailable as error:
        return str(error)

def weights(event):
    return {f"{each.config:#x}": weight for each, weight in papi.define(event).weights.items()}

print(json.dumps([outcome(papi.version), *(outcome(weights, event) for event in sys.argv[1:])]))
"""


def asked(*events, **variables):
    return json.loads(execute(sys.executable, "-c", DEFINE, *events, env=variables).stdout)


@pytest.mark.parametrize(
    ("variable", "below_prefix"),
    [
        ("LD_LIBRARY_PATH", "lib"),
        ("PATH", "bin"),
        ("SOLVEMETER_LIBPAPI", "lib/libpapi.so"),
        ("SOLVEMETER_PAPI_HINT", "lib"),
    ],
)
def test_a_sites_papi_is_found_as_a_module_offers_it(monkeypatch, variable, below_prefix):
    value = str(site_papi() / below_prefix)
    monkeypatch.delenv("SOLVEMETER_LIBPFM")
    assert asked(**{variable: value})[0].startswith("PAPI 7.")


def test_python_papi_serves_where_the_sites_papi_cannot_be_loaded(tmp_path):
    if not (find_spec("pypapi") and os.environ.get("SOLVEMETER_LIBPFM")):
        pytest.skip("it needs python-papi and SOLVEMETER_LIBPFM")
    (tmp_path / "libpapi.so").write_text("not a library")
    assert asked("perf::PAGE-FAULTS", LD_LIBRARY_PATH=str(tmp_path)) == ["PAPI 6.0.0", {"0x2": 1}]
    (reason,) = asked(SOLVEMETER_LIBPAPI=str(tmp_path / "libpapi.so"))
    assert reason.startswith(f"PAPI cannot be loaded: {tmp_path}/libpapi.so")


def broken_papi(statement):
    """Build a library that runs a statement of C as it is loaded, and return its path."""
    Path("papi.c").write_text(f"__attribute__((constructor)) void start(void) {{ {statement}; }}")
    assert execute("cc", "-shared", "-fPIC", "papi.c", "-o", "libpapi.so").returncode == 0
    return Path("libpapi.so").absolute()


def test_a_papi_that_crashes_is_named_and_does_not_end_the_run():
    path = broken_papi("*(volatile int *)0 = 0")
    variables = {"LD_LIBRARY_PATH": str(path.parent)}
    result = result_of("run --size 50 --grid 1x1 -o r.h5", env=variables)
    cause = f"PAPI crashed as it started (Segmentation fault): {path}"
    assert f"counters of rank 0: {cause}" in result["notes"]


def test_a_papi_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(papi, "_TRIAL_SECONDS", 0.2)
    with pytest.raises(Unavailable, match=r"PAPI did not start in 0\.2 s: .*libpapi\.so"):
        papi._Library(broken_papi("for (;;) continue"), is_bundled=False)


def test_a_derived_preset_is_the_weighted_sum_that_the_vendor_documents():
    events = "PAPI_DP_OPS", "PAPI_BR_NTK", "PAPI_BR_PRC", "rapl:::PACKAGE_ENERGY:PACKAGE0"
    _, flops, not_taken, predicted, energy = asked(
        *events, PAPI_DIR=str(site_papi()), LIBPFM_FORCE_PMU="icx"
    )
    # These are FP_ARITH_INST_RETIRED for doubles: scalar, and of 128, 256 and 512 bits.
    assert flops == {"0x1c7": 1, "0x4c7": 2, "0x10c7": 4, "0x40c7": 8}
    assert not_taken == {"0x10c4": 1}
    assert predicted == {"0x11c4": 1, "0x11c5": -1}
    assert "only events of the CPU's cores" in energy


@pytest.mark.parametrize(
    "formula", ["N0|N1|*|", "N0|N1|/|", "N0|2|/|N1|+|", "N0|#|*|", "N0|1|+|", ""]
)
def test_a_formula_that_is_no_sum_of_events_is_refused(formula):
    with pytest.raises(Unavailable, match="sum of events"):
        papi.weights_of(formula, 2)


def test_a_preset_that_papi_defines_by_a_speculative_event_gets_that_events_name(monkeypatch):
    class Neoverse:
        def look_up(self, event):
            return [{"PAPI_LD_INS": "LD_SPEC"}.get(event, event)], "N0"

        def encode(self, native):
            return native

    monkeypatch.setattr(papi, "_library", Neoverse)
    with pytest.raises(Unavailable, match="closest event on this CPU is arm::LD_SPEC"):
        papi.define.__wrapped__("PAPI_LD_INS")
    assert papi.define.__wrapped__("arm::LD_SPEC").weights == {"LD_SPEC": 1}
