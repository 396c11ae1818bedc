"""LIKWID's CSV. The layouts are those that LIKWID 5.2 prints, with counts that are made up."""

from pathlib import Path

import pytest

from solvemeter import load
from solvemeter.analysis.formats.counters.importing import import_counter_files
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.errors import InputError

from support.bursts import table

INFO = """\
STRUCT,Info,3,,,
CPU name:,Some Xeon,,,,
CPU type:,Intel Icelake SP processor,,,,
CPU clock:,2.4 GHz,,,,
"""
GROUP = f"""{INFO}\
TABLE,Group 1 Raw,MEM,6,,
Event,Counter,HWThread 0,HWThread 1,,
INSTR_RETIRED_ANY,FIXC0,4000,1.000000e+03,,
CPU_CLK_UNHALTED_CORE,FIXC1,2000,2000,,
L2_TRANS_ALL_REQUESTS,PMC0,30,-,,
PWR_PKG_ENERGY,PWR0,71.5000,0,,
CAS_COUNT_RD,MBOX0C0,11,0,,
CAS_COUNT_RD,MBOX1C0,12,0,,
TABLE,Group 1 Raw STAT,MEM,2,,
Event,Counter,Sum,Min,Max,Avg
INSTR_RETIRED_ANY STAT,FIXC0,5000,1000,4000,2500
CPU_CLK_UNHALTED_CORE STAT,FIXC1,4000,2000,2000,2000
TABLE,Group 1 Metric,MEM,2,,
Metric,HWThread 0,HWThread 1,,,
Runtime (RDTSC) [s],1.5000,1.2500,,,
CPI,0.5000,2,,,
TABLE,Group 1 Metric STAT,MEM,1,,
Metric,Sum,Min,Max,Avg,
Runtime (RDTSC) [s] STAT,2.7500,1.2500,1.5000,1.3750,
"""


def region(name, seconds, instructions):
    return f"""{INFO}\
TABLE,Region {name},Group 1 Raw,Custom,4
Region Info,Core 3,
RDTSC Runtime [s],{seconds},
call count,20,
Event,Counter,Core 3
Runtime (RDTSC) [s],TSC,{seconds}
ACTUAL_CPU_CLOCK,FIXC1,150
RETIRED_INSTRUCTIONS,PMC0,{instructions}
CPU_CLOCKS_UNHALTED,PMC1,100
"""


def rows_of(text, *columns):
    return load(table(text)).tables["bursts"].select(columns).rows()


@pytest.mark.parametrize(
    "text",
    [
        GROUP,
        f"-----\nCPU name:\tSome Xeon\n-----\nThe program's output, 1,2\n{GROUP}Done, in 2 s\n",
        GROUP.replace(",", ";").replace(".", ","),
        '"' + GROUP.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    ],
)
def test_each_thread_is_a_row_and_the_statistics_are_none(text):
    natives = ("L2_TRANS_ALL_REQUESTS", "CAS_COUNT_RD:MBOX0C0", "CAS_COUNT_RD:MBOX1C0")
    assert rows_of(text, "measured_on", "seconds", "ipc", *(f"likwid::{n}" for n in natives)) == [
        ("HWThread 0", 1.5, 2, 30, 11, 12),
        ("HWThread 1", 1.25, 0.5, None, None, None),
    ]
    attributes = load("table.h5").attributes
    assert attributes["provenance"]["cpu"] == "Some Xeon"
    assert "PWR_PKG_ENERGY" in attributes["result"]["notes"][0]


def test_groups_and_regions_stay_apart():
    second = GROUP.replace("Group 1", "Group 2").replace("4000,1.0", "6000,1.0")
    assert rows_of(GROUP + second, "ipc") == [(2,), (0.5,), (3,), (0.5,)]
    text = region("copy", 0.25, 300) + region("a,b", 2, "1.844674e+19")
    rows = rows_of(text, "region", "seconds", "ipc", "likwid::ACTUAL_CPU_CLOCK")
    assert rows == [("copy", 0.25, 3, 150), ("a,b", 2, None, 150)]


def test_a_counter_with_an_option_gets_no_presets_name():
    text = region("copy", 1, 300) + "RETIRED_BRANCH_INSTR,PMC2:EDGEDETECT,9\n"
    columns = "branch_ratio", "likwid::RETIRED_BRANCH_INSTR:PMC2:EDGEDETECT"
    assert rows_of(text, *columns) == [(None, 9)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GROUP.replace("30,-", "30"), "line 9: expected 2 values"),
        (GROUP.replace("30,-", "30,many"), "'many' is not a number"),
        (GROUP[: GROUP.index("PWR_PKG")], "line 5: the file ends inside the table"),
        ("# HWThreads,0\n# GID,MetricsCount,CpuCount,CPI\n1,1,1,0.5,2.0\n", "without -t"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        table(text)


def test_files_of_different_cpus_are_not_pooled():
    Path("a.csv").write_text(GROUP)
    Path("b.csv").write_text(GROUP.replace("Some Xeon", "Some EPYC"))
    with pytest.raises(InputError, match="Some EPYC and Some Xeon"):
        import_counter_files([Path("a.csv"), Path("b.csv")], Path("both.h5"), ImportContext())
