import re
import time
from pathlib import Path

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solvemeter.analysis.formats.swf import exporting as swf_export
from solvemeter.analysis.formats.swf.exporting import stated_processors
from solvemeter.errors import InputError

from support.commands import shared_data, solvemeter
from support.logs import account, imported, rows_of

T = 1_351_728_000
NETBATCH = f"""\
a,g1,u1,"sim, fast",{T},{T + 500},{T + 600},0,0,100,80,20,10,20,m1,3,{T + 400},2,1.5
a,g1,u1,"sim, fast",{T},{T + 10},{T + 110},1,0,100,0,0,10,20,m2,1,{T},2,1.5
b,g1,u2,other,{T + 200},{T + 100},{T + 90},0,0,0,70,0,10,20,m1,1,{T + 200},1,1
"""


def exported():
    notes = swf_export.write(Path("jobs.h5"), Path("out.swf"))
    return *split(Path("out.swf")), notes


def split(path):
    lines = path.read_text("ascii").splitlines()
    header = [line.strip() for line in lines if line.startswith(";")]
    return header, [list(map(float, line.split())) for line in lines if line[0] != ";"]


def test_netbatch_follows_the_archives_rules():
    imported("netbatch", NETBATCH)
    header, rows, notes = exported()
    assert rows == [
        [1, 0, 10, 100, 2, -1, 2**20, -1, -1, -1, 0, 1, 1, 1, -1, -1, -1, -1],
        [2, 200, 0, 0, 1, 70, 2**20, -1, -1, -1, 1, 2, 1, 2, -1, -1, -1, -1],
        [3, 400, 100, 100, 2, 50, 2**20, -1, -1, -1, 1, 1, 1, 1, -1, -1, 1, 290],
    ]
    assert {
        "; Version: 2.2",
        "; MaxJobs: 3",
        f"; UnixStartTime: {T}",
        "; EndTime: Thu Nov 01 00:10:00 UTC 2012",
    } <= set(header)
    assert [int(note.rpartition(" ")[2]) for note in notes[:10]] == [2, 1, 1, 1, 0, 1, 1, 1, 1, 1]
    assert "RSS, virtual memory, suspended time" in notes[10]


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y/%m/%d %H:%M:%S",
        "%d.%m.%Y %H:%M:%S",
        "%a %b %e %H:%M:%S %Y",
        "%d-%b-%Y %H:%M:%S",
    ],
)
def test_netbatch_with_a_header_and_dates(spelling):
    header = "Job,Group,User,Command,Submit,Start,End,Exit,a,b,c,d,e,f,Machine,g,h,i,Cores\n"
    dated = re.sub(
        r"\d{10}", lambda match: time.strftime(spelling, time.gmtime(int(match[0]))), NETBATCH
    )
    assert imported("netbatch", header + dated)[0].equals(imported("netbatch", NETBATCH)[0])


@pytest.mark.parametrize(
    ("old", "new", "cause"), [(",m2", "", "line 2: expected 19"), ("70", "x", "line 3: user_cpu")]
)
def test_a_bad_netbatch_line_is_named(old, new, cause):
    with pytest.raises(InputError, match=cause):
        imported("netbatch", NETBATCH.replace(f"{old},", f"{new},"))


def test_netbatch_with_decimal_commas_and_a_row_of_totals():
    saved = NETBATCH.replace(",", ";").replace("1.5", "1,5") + "Total" + ";" * 9 + "300" + ";" * 9
    jobs, notes = imported("netbatch", saved, skip_malformed=True)
    assert jobs["processors"].to_list() == [2, 2, 1]
    assert "line 4: the line has no times" in notes[-1]


@pytest.mark.parametrize("name", ["nasa-ipsc-1993.swf", "hpc2n-2002.swf"])
def test_real_logs_keep_every_field_and_their_header(name):
    imported("swf", shared_data(f"swf/{name}"))
    assert exported()[:2] == split(shared_data(f"swf/{name}"))


def test_the_log_with_21_columns_is_refused():
    with pytest.raises(InputError, match="line 1: the line has 21 columns"):
        imported("swf", shared_data("swf/wagap-2013-nonstandard.swf"))


fields = st.one_of(
    st.just(-1), st.integers(0, 10**11), st.integers(0, 10**7).map(lambda n: n / 1000)
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.lists(fields, min_size=18, max_size=18), min_size=1, max_size=4))
@pytest.mark.slow
def test_any_fields_survive(rows):
    rows.sort(key=lambda row: row[1])
    imported("swf", "".join(" ".join(map(str, row)) + "\n" for row in rows))
    assert exported()[1] == rows


def swf_lines(*lines):
    """Each is a job's number, submit, wait, run, processors and status."""
    return "".join(
        " ".join(map(str, [*line[:5], *[-1] * 5, line[5], *[-1] * 7])) + "\n" for line in lines
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [(1, 0, 10, 60, 4, 1), (1, 0, 10, 40, 4, 2), (1, -1, 7, 20, 4, 3)],
            [("completed", 60, 70)],
        ),
        ([(1, 0, 10, 40, 4, 2), (1, -1, 7, 20, 4, 4), (1, 0, 10, 60, 4, 0)], [("failed", 60, 70)]),
        ([(1, 0, 10, 40, 4, 2), (1, -1, 7, 20, 4, 3)], [("completed", 60, 77)]),
        ([(1, 0, 10, 40, 4, 2), (1, 55, 2, 20, 4, 4)], [("failed", 60, 77)]),
        ([(1, 0, 10, 40, 4, 2), (1, -1, 7, 20, 4, 5)], [("cancelled", 60, 77)]),
        (
            [(1, 0, 10, 40, 4, 2), (1, -1, 7, 20, 8, 3)],
            [("requeued", 40, 50), ("completed", 20, None)],
        ),
    ],
    ids=["summary", "summary last", "parts", "own submits", "cancelled", "other processors"],
)
def test_a_job_in_parts_counts_once_and_comes_back_in_parts(lines, expected):
    jobs, _ = imported("swf", log := swf_lines(*lines, (2, 100, 0, 5, 1, 1)))
    assert rows_of(jobs, "status runtime_seconds end_unix_seconds")[:-1] == expected
    assert account() == (len(lines) + 1, len(expected) + 1, len(lines) - len(expected), 0)
    assert exported()[1] == [list(map(float, line.split())) for line in log.splitlines()]


def test_the_machines_size_is_given_or_is_marked_as_a_lower_bound():
    jobs = [f"1|{T}|{T + 10}|8|n[1-2]", f"2|{T + 5}|{T + 20}|4|n2", f"3|{T + 10}|{T + 30}|6|n3"]
    imported("sacct", "JobID|Start|End|AllocCPUS|NodeList\n" + "\n".join(jobs))
    header, _, notes = exported()
    assert {"; MaxProcs: 12", "; MaxNodes: 3"} <= set(header)
    assert "MaxProcs is a lower bound, from what the jobs used" in notes
    assert stated_processors(pl.Series(header)) is None
    solvemeter("export swf jobs.h5 -o known.swf --max-procs 64 --max-nodes 8")
    header, _ = split(Path("known.swf"))
    assert (stated_processors(pl.Series(header)), "; MaxNodes: 8" in header) == (64, True)
