"""Tables of hardware counters."""

from pathlib import Path

import pytest

from solvemeter import load
from solvemeter.errors import InputError

from support.bursts import table
from support.commands import FIXTURES, refusal, result_of, solvemeter

CLEAN = """application,seconds,concurrency,PAPI_TOT_INS,PAPI_TOT_CYC,PAPI_L3_TCM
heat,0.5,4,3000,1500,30
wave,1.5,,15403121780966,7701560890483,
"""
COLUMNS = "application", "seconds", "node_concurrency", "ipc", "l3_misses_per_instruction"
ROWS = [("heat", 0.5, 4, 2, 0.01), ("wave", 1.5, None, 2, None)]


def rows_of(path):
    return load(path).tables["bursts"].select(COLUMNS).rows()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN + "Total,2,4,15403121783966,7701560891983,30\n",
        "\ufeffCounters of May\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace("PAPI_TOT", "papi_tot").replace("seconds", "Seconds"),
        f"# {CLEAN}# The end\n",
        CLEAN.replace("application", '"# application"'),
        f"# Counts of PAPI_TOT_INS, PAPI_TOT_CYC, and more\n#{CLEAN}",
        "# " + CLEAN.replace(",,", ",nan,").replace(",\n", ",<not counted>\n").replace(",", " "),
        *(CLEAN.replace(",\n", f",{cell}\n") for cell in ("<not supported>", "na", "#N/A")),
    ],
)
def test_a_table_as_people_save_it(text):
    assert rows_of(table(text)) == ROWS


@pytest.mark.parametrize("title", ["", "PAPI_TOT_INS, by application\n"])
def test_a_table_of_two_columns(title):
    rows = rows_of(table(f"{title}PAPI_TOT_INS,PAPI_TOT_CYC\n8,2\n3,6\n"))
    assert rows == [("given", None, None, 4, None), ("given", None, None, 0.5, None)]


def test_a_stored_table_opens_whole_and_has_no_timeline():
    path = FIXTURES / "counters-v1.h5"
    assert rows_of(path) == ROWS
    assert "2 applications" in solvemeter("show", path).stdout
    assert "no timeline" in refusal("export paraver -o t.prv", path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("PAPI_TOT_INS", "instructions", "no header line with the column papi_tot_ins"),
        ("PAPI_L3_TCM", "papi_tot_cyc", "two columns named papi_tot_cyc"),
        (",30\n", ",-30\n", "line 2: PAPI_L3_TCM is below 0"),
        (",4,", ",0,", "line 2: concurrency is below 1"),
        (",30\n", ",many\n", "line 2: papi_l3_tcm is 'many'"),
        ("wave", "# PAPI_TOT_CYC,application,PAPI_TOT_INS\nwave", "line 3: expected 6 fields"),
        ("wave", "", "line 3: the row names no application"),
        (CLEAN[CLEAN.index("heat") :], "", "no rows"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(old, new, cause):
    with pytest.raises(InputError, match=cause):
        table(CLEAN.replace(old, new))
    assert not Path("table.h5").exists()


def test_what_is_absent_impossible_or_unused_is_said():
    Path("heat.csv").write_text("host,PAPI_TOT_INS,PAPI_TOT_CYC,PAPI_BR_INS\na,9,3,2\na,9,3,10\n")
    notes = " ".join(result_of("import counters heat.csv -o t.h5")["notes"])
    assert rows_of("t.h5") == [("heat", None, None, 3, None), ("heat", None, None, None, None)]
    for words in ("not used: host", "weighted by cycles", "stored without counters: 1"):
        assert words in notes
    solvemeter("import counters heat.csv -o u.h5 --application other")
    assert rows_of("u.h5")[0][0] == "other"
