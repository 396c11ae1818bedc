"""Paraver traces as old and new versions of Extrae write them."""

import gzip
from pathlib import Path

import pytest

from solvemeter import load
from solvemeter.analysis.formats.conversion import import_files
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.harness.storage.hdf5 import read_account

from support.bursts import HEADER, trace
from support.commands import shared_data


def counters_of(counts, labels=None):
    """Return the counters of a trace's one burst of 1 ms. Both arguments are by event type."""
    if labels:
        lines = (f"7  {event_type} {label}\n" for event_type, label in labels.items())
        Path("given.pcf").write_text("EVENT_TYPE\n" + "".join(lines))
    pairs = ":".join(f"{event_type}:{count}" for event_type, count in counts.items())
    records = f"2:1:1:1:1:0:42000050:0\n1:1:1:1:1:0:1000000:1\n2:1:1:1:1:1000000:{pairs}\n"
    tables = trace(HEADER + records).tables
    events = tables["events"].get_column("event", default=[])
    return {event: tables["bursts"][event].item() for event in events}


@pytest.mark.parametrize(
    ("event_type", "label", "name"),
    [
        (42000002, "PAPI_L2_DCM [L2D cache misses]", "PAPI_L2_DCM"),
        (42000002, "L2D cache misses (PAPI_L2_DCM)", "PAPI_L2_DCM"),
        (42000002, "(PAPI_L2_DCM) Level 2 data cache misses", "PAPI_L2_DCM"),
        (42000002, "Level 2 data cache misses", "PAPI_L2_DCM"),
        (42000002, None, "PAPI_L2_DCM"),
        (42000020, "DTLB misses [papi_tlb_dm]", "PAPI_TLB_DM"),
        (42000050, "PM_LD_MISS_L1 (L1 D cache load misses)", "PM_LD_MISS_L1"),
        (42001007, "L1 D cache load misses (PM_LD_MISS_L1)", "PM_LD_MISS_L1"),
        (42001007, "Loads (retired)", "Loads (retired)#42001007"),
        (42001007, "rank", "rank#42001007"),
        (44224275, "LONGEST_LAT_CACHE:MISS ([L3 cache (PAPI_L3_TCM)])", "LONGEST_LAT_CACHE:MISS"),
        (44000003, None, "extrae#44000003"),
        (46002188, "imc1::CAS_COUNT:RD:cpu=0 ([DRAM reads])", "imc1::CAS_COUNT:RD:cpu=0"),
        (42009999, "Active hardware counter set", None),
        (45224275, "Absolute LONGEST_LAT_CACHE:MISS", None),
        (46000001, "Total memory allocated with mmap", None),
    ],
)
def test_a_counters_name_comes_from_its_label_or_its_type(event_type, label, name):
    counters = counters_of({event_type: 7}, label and {event_type: label})
    assert counters == ({name: 7} if name else {})


def test_two_counters_never_share_a_column():
    labels = {42001001: "A_B (one)", 42001002: "A_B (two)", 42001003: "PAPI_TOT_INS"}
    counters = counters_of({42000050: 4, 42001001: 1, 42001002: 2, 42001003: 3}, labels)
    assert counters == {"A_B": 1, "A_B#42001002": 2, "PAPI_TOT_INS": 3, "PAPI_TOT_INS#42000050": 4}


def test_a_counter_outside_the_core_may_count_faster_than_any_core():
    nanojoules = {44000001: "rapl:::PACKAGE_ENERGY:PACKAGE0"}
    assert counters_of({42000050: 9, 44000001: 3 * 10**8}, nanojoules)["PAPI_TOT_INS"] == 9


def test_a_burst_in_which_the_set_of_counters_changes_has_no_counts():
    records = (
        "2:1:1:1:1:0:41999999:1:42000050:0:42000059:0\n1:1:1:1:1:0:900:1\n"
        "2:1:1:1:1:300:42000050:60:42000059:30\n2:1:1:1:1:301:41999999:2:42000055:0\n"
        "1:1:1:1:1:900:990:1\n2:1:1:1:1:900:42000050:120:42000055:9\n"
        "2:1:1:1:1:990:42000050:18:42000055:2\n"
    )
    assert trace(HEADER + records).tables["bursts"]["PAPI_TOT_INS"].to_list() == [None, 18]


def test_an_old_trace_has_microseconds_global_operations_and_a_record_for_each_counter():
    data = trace(
        "#Paraver (04/03/05 at 09:00):80000:0:1:1(1:0)\n"
        "2:0:1:1:1:0:42000050:0\n2:0:1:1:1:0:42000059:0\n1:0:1:1:1:0:60000:1\n"
        "4:0:1:1:1:60000:1:8:8:11:0\n"
        "2:0:1:1:1:60000:42000050:90000000\n2:0:1:1:1:60000:42000059:60000000\n"
        "1:0:1:1:1:60000:80000:13\n"
    )
    assert data.tables["bursts"].select("end_seconds", "ipc").row(0) == pytest.approx((0.06, 1.5))
    assert data.attributes["result"]["parallel_efficiency"] == pytest.approx(0.75)
    assert read_account(Path("trace.h5")).dropped["global operations"] == 1


@pytest.mark.parametrize(("labels", "is_named"), [("a.pcf.gz", False), ("other.pcf", True)])
def test_labels_may_be_compressed_or_have_another_name(labels, is_named):
    Path(labels).write_bytes(gzip.compress(b"EVENT_TYPE\n7 44000001 UOPS_ISSUED:ANY [Uops]\n"))
    records = "2:1:1:1:1:0:44000001:0\n1:1:1:1:1:0:9:1\n2:1:1:1:1:9:44000001:5\n"
    Path("a.prv").write_text(HEADER + records)
    import_files(
        "paraver", [Path("a.prv")] + [Path(labels)] * is_named, Path("a.h5"), ImportContext()
    )
    assert load("a.h5").tables["bursts"]["UOPS_ISSUED:ANY"].to_list() == [5]


def test_a_real_trace_of_extrae_4():
    data = trace(next(shared_data("paraver/lulesh").glob("*.prv")))
    assert data.tables["bursts"]["LONGEST_LAT_CACHE:MISS"].drop_nulls()[0] == 3560
    assert any("left out: 24 (skx_unc_imc" in note for note in data.attributes["result"]["notes"])
