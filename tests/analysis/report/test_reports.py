import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import polars as pl
import pytest

from solvemeter import load
from solvemeter.analysis.report.chapters import Request, build_chapters

from support.commands import FIXTURES, refusal, solvemeter
from support.jobs import blocks_of
from support.logs import imported


def test_a_page_is_self_contained_and_users_text_stays_text():
    name = shutil.copy(FIXTURES / "run-v1.h5", "<script>$\\x$.h5")
    solvemeter("report --figures figures --figure-format pdf", name, FIXTURES / "dataset-v1.h5")
    page = Path("report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.{5})', page))
    assert page.count("<img") == len(list(Path("figures").glob("*.pdf"))) >= 4
    assert "--force" in refusal("report", name)


def test_a_runs_chapter_draws_the_power_that_was_measured():
    blocks = blocks_of(build_chapters([FIXTURES / "run-v1.h5"], Request())[0])
    assert {"Timeline", "Faults", "Energy by phase", "Counters", "POP efficiencies"} <= set(blocks)
    assert blocks["Power"].figure.axes[0].patches[0].get_data().values == pytest.approx(100)


def test_a_workloads_utilisation_and_offered_load():
    imported("swf", "; MaxProcs: 8\n1 0 60 120 4" + " -1" * 13 + "\n")
    blocks = blocks_of(build_chapters([Path("jobs.h5")], Request())[1])
    assert len(blocks) == 4
    used, offered = (
        axes.patches[0].get_data().values
        for axes in blocks["Utilisation and offered load"].figure.axes
    )
    np.testing.assert_allclose([used, offered], [[0, 50, 50, 0], [50, 50, 0, 0]])


def test_a_dataset_of_format_1_opens_whole_and_exports():
    tables = load(FIXTURES / "dataset-v1.h5").tables
    with h5py.File(FIXTURES / "dataset-v1.h5") as file:
        assert {name: list(file[name]) for name in file if name != "about"} == {
            n: t.columns for n, t in tables.items()
        }
    assert tables["jobs"]["status"].to_list() == ["passed", "unrecoverable"]
    solvemeter("export parquet -o tables", FIXTURES / "dataset-v1.h5")
    assert all(
        pl.read_parquet(f"tables/{name}.parquet").equals(table) for name, table in tables.items()
    )
    solvemeter("export csv -o jobs.csv", FIXTURES / "dataset-v1.h5")
    assert pl.read_csv("jobs.csv")["gflops"].null_count() == 1
