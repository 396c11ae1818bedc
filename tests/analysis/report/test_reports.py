import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import h5py
import numpy as np
import polars as pl
import pytest

from solvemeter import load
from solvemeter.analysis.report.chapters import Request, build_chapters

from support.commands import FIXTURES, refusal, solvemeter
from support.jobs import blocks_of, dataset, sweep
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


@pytest.mark.slow
def test_a_pdf_figure_has_truetype_fonts_and_the_width_of_a_column():
    solvemeter("report --figures figures --figure-format pdf", FIXTURES / "run-v1.h5")
    figures = [path.read_bytes() for path in Path("figures").iterdir()]
    assert len(figures) >= 3
    for figure in figures:
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", figure)[1]) == 3.5 * 72
        assert b"/FontFile2" in figure  # This is the key of an embedded TrueType font.
        assert b"/Type3" not in figure


def test_an_svg_figure_has_the_width_that_was_asked_for():
    options = "--figures figures --figure-format svg --figure-width 7"
    solvemeter(f"report {options}", FIXTURES / "run-v1.h5")
    widths = {ElementTree.parse(path).getroot().get("width") for path in Path("figures").iterdir()}
    assert widths == {"504pt"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--figure-width 7", "needs --figures"), ("--figures f --figure-width 7in", "of inches")],
)
def test_a_figure_width_that_cannot_apply_is_refused(options, cause):
    assert cause in refusal(f"report {options}", FIXTURES / "run-v1.h5")


def test_a_report_names_the_machine_and_software_of_a_run_and_of_a_dataset():
    solvemeter("run --size 50 --grid 1x1 -o run.h5")
    provenance = load("run.h5").attributes["provenance"]
    assert re.fullmatch(r"\d+\.\d+\.\d+(\+g\w+(\.dirty)?)?", provenance["solvemeter_version"])
    assert solvemeter("--version").stdout.split()[-1] == provenance["solvemeter_version"]
    columns = {"CPU": "cpu", "MPI": "mpi", "BLAS": "blas", "solvemeter": "solvemeter_version"}
    summary = dict(blocks_of(build_chapters([Path("run.h5")], Request())[0])["Summary"].rows)
    assert summary.items() >= {title: provenance[name] for title, name in columns.items()}.items()

    rows = sweep(lambda job: 1.0, 3, cpu=["Zen"], mpi=["MPICH 4"], solvemeter_version=["0.2.0"])
    rows[0]["solvemeter_version"] = None
    blocks = blocks_of(build_chapters([dataset(rows)], Request())[0])
    assert dict(blocks["Machine and software"].rows) == {
        "CPU": "Zen",
        "MPI": "MPICH 4",
        "BLAS": "not recorded",
        "solvemeter": "0.2.0 (2 of 3 jobs); not recorded (1 of 3 jobs)",
    }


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
