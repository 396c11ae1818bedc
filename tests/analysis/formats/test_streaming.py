"""What is read in blocks must be what is read whole."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter import InputError, load
from solvemeter.analysis.formats.conversion import export_file
from solvemeter.analysis.report.run_chapter import counters_block
from solvemeter.analysis.traces import reading
from solvemeter.analysis.traces.reading import sample_bursts
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.harness.storage import hdf5

from benchmarks.figures.streaming import write_synthetic_run
from support.bursts import HEADER, stacked_rows, table, trace


@pytest.fixture
def run(monkeypatch):
    write_synthetic_run(Path("run.h5"), bursts=6000, ranks=10)
    monkeypatch.setattr(hdf5, "_BLOCK_ROWS", 700)
    return Path("run.h5")


def test_a_trace_is_in_order_and_the_same_however_it_is_cut_into_windows(run, monkeypatch):
    def exported(source):
        return export_file("paraver", source, Path("run.prv"), None, True)[0][0].read_text()

    at_once = exported(run)
    times = [int(line.split(":")[5]) for line in at_once.splitlines()[1:]]
    assert (len(times), times) == (5 * 6000, sorted(times))
    assert f":{times[-1]}_ns:" in at_once.partition("\n")[0]
    monkeypatch.setattr(reading, "WINDOW_BURSTS", 500)
    assert len(reading.window_edges_seconds(run)) > 9
    assert exported(run) == at_once

    # An imported trace has its ranks mixed, and no times of calls.
    columns = ["rank", "start_seconds", "end_seconds", "call", "PAPI_L3_TCM"]
    imported = trace(Path("run.prv")).tables["bursts"][columns].sort(columns)
    again = trace(exported(Path("trace.h5")), "again.h5").tables["bursts"][columns].sort(columns)
    assert len(imported) == 6000 and again.equals(imported)


def test_a_sample_has_the_whole_runs_concurrency_and_stands_for_all_of_it(run):
    bursts, sample = load(run).tables["bursts"], sample_bursts(run, 1500)
    both = sample.join(bursts, ["rank", "start_seconds"], suffix="_whole")
    assert len(both) == len(sample) == pytest.approx(1500, rel=0.15)
    for name in ("node_concurrency", "ipc"):
        np.testing.assert_allclose(both[name], both[f"{name}_whole"], 1e-8)
    assert sample["stands_for"].sum() == pytest.approx(6000, rel=0.1)
    cycles = (sample["PAPI_TOT_CYC"] * sample["stands_for"]).sum()
    assert cycles == pytest.approx(bursts["PAPI_TOT_CYC"].sum(), rel=0.05)


def test_a_tables_sample_keeps_its_small_applications():
    rows = pl.concat([stacked_rows(1, 3000), stacked_rows(2, 20)[20:]])
    counts = dict(sample_bursts(table(rows), 200)["application"].value_counts().rows())
    assert counts == {"app0": pytest.approx(100, rel=0.3), "app1": 20}


def test_counters_are_summed_over_all_blocks(run):
    sweep = load(run).tables["bursts"].filter(phase="sweep")
    instructions, cycles = sweep["PAPI_TOT_INS"].sum(), sweep["PAPI_TOT_CYC"].sum()
    block = counters_block(run, ["PAPI_TOT_INS", "PAPI_TOT_CYC"])
    assert block.headings == ["", "set-up", "sweep"]
    assert [row[2] for row in block.rows] == [instructions, cycles, instructions / cycles]


def test_a_run_whose_bursts_have_columns_but_no_rows_makes_no_trace():
    write_synthetic_run(Path("run.h5"), bursts=0, ranks=1)
    with pytest.raises(InputError, match="has no bursts"):
        export_file("paraver", Path("run.h5"), Path("run.prv"), None, False)


def test_a_trace_without_counters_still_shows_its_bursts(capsys):
    trace(f"{HEADER}1:1:1:1:1:0:500:1\n")
    print_file(Path("trace.h5"), as_json=False)
    assert "1 with wall and CPU time only" in capsys.readouterr().out
