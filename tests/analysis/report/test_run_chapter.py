"""The chapter on a run with bursts, checked against a made-up ring whose truth is known."""

import html
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter import InputError, load
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.report.opening import efficiency_block, losses_block
from solvemeter.analysis.report.page import render
from solvemeter.analysis.report.run_chapter import run_chapter
from solvemeter.analysis.report.time_sections import place_blocks
from solvemeter.analysis.traces.findings import Breakdown, CallSite, Extent
from solvemeter.analysis.traces.hotspots import Hotspot
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.span import Selection

from benchmarks.figures.streaming import write_synthetic_run
from support.commands import FIXTURES
from support.jobs import blocks_of
from support.ring import SENDER, write_ring


def column(block, heading):
    place = block.headings.index(heading)
    return [getattr(row[place], "value", row[place]) for row in block.rows]


@pytest.mark.slow
def test_the_page_opens_with_the_efficiency_and_three_losses_whose_names_stay_text():
    chapter = run_chapter(write_ring("ring.h5"), Tariff())
    efficiencies, losses = chapter.blocks[:2]
    # In each of four steps, ranks 0 and 1 together wait 0.5 s for rank 2. The ring draws 50 W.
    assert "Rank 2 computes longer" in losses.rows[1][0]
    assert losses.rows[1][1:] == [f"{SENDER} (ring.cpp:10)", "0.667 s (16.7%)", "33.3 J"]
    assert len(losses.rows) == 3
    assert all("(estimate)" in heading for heading in losses.headings[2:])
    assert [str(row[1]) for row in efficiencies.rows[:3]] == ["55.0%", "73.3%", "75.0%"]

    page = render([chapter])
    opening = html.unescape(page[page.index("<h1>") : page.index("<nav>")])
    assert all(text in opening for text in ("efficiency is 55%", SENDER, "33.3 J"))
    assert "<img src=x" not in page
    assert page.count("</script>") == len(re.findall("<script ", page)) == 2


def test_no_saving_of_energy_is_given_if_some_energy_is_missing():
    losses = run_chapter(write_ring("ring.h5", energy_complete=False), Tariff()).blocks[1]
    assert column(losses, "Energy saved (estimate)") == ["n/a"] * 3
    assert " J" not in losses.finding


_OF_MPI = {"load_balance": 0.8, "communication_efficiency": 0.5, "mpi_parallel_efficiency": 0.4}
_OF_OPENMP = ("parallel_efficiency", "serial_efficiency", "load_balance", "scheduling_efficiency")


@pytest.mark.parametrize(
    ("further", "tree"),
    [
        ({"threads": 1, "file_io_efficiency": 1.0}, "Parallel|>Load balance|>Communication"),
        ({"file_io_efficiency": 0.9}, "Parallel|>Load balance|>Communication|>File I/O"),
        (
            {"threads": 4} | {f"openmp_{name}": 0.5 for name in _OF_OPENMP},
            "Parallel|>MPI|>>Load balance|>>Communication"
            "|>OpenMP|>>Serial|>>Load balance|>>Scheduling",
        ),
        (
            {"threads": 4, "threads_estimated": True},
            "Parallel (estimate)|>MPI|>>Load balance|>>Communication",
        ),
        ({"parallel_efficiency": None}, "MPI|>Load balance|>Communication"),
    ],
)
def test_the_tree_has_the_factors_that_apply(further, tree):
    block = efficiency_block(Breakdown(_OF_MPI | {"parallel_efficiency": 0.2} | further))
    assert "|".join(row[0] for row in block.rows).replace(4 * "\xa0", ">") == tree


@pytest.mark.parametrize(
    ("selection", "steps"),
    [(Selection(), 4), (Selection("second half"), 2), (Selection(None, 1, 2), 1)],
)
def test_every_figure_from_bursts_covers_the_selection(selection, steps):
    chapter = run_chapter(write_ring("ring.h5"), Tariff(), selection=selection)
    blocks = blocks_of(chapter)
    # Rank 0 waits 0.2 s for its sender, and rank 1 waits 0.3 s in the reduction.
    in_mpi = column(blocks["Time in MPI"], "Time (s)")
    assert in_mpi == pytest.approx(steps * np.array([0.2, 0, 0.3, 0.85, 0]), abs=1e-6)
    assert column(blocks["Call sites"], "Calls") == [3 * steps] * 3
    assert column(blocks["MPI calls"], "Calls") == [3 * steps] * 3
    assert sum(column(blocks["Critical path"], "Time (s)")) == pytest.approx(steps)
    computing = column(blocks["Ranks"], "Computing (s)")
    assert computing == pytest.approx(steps * np.array([0.45, 0.45, 0.75]))
    matrix = blocks["Communication matrix"].figure.axes[0].images[0].get_array().filled(0)
    assert np.array_equal(matrix, steps * np.array([[0, 1000, 0], [0, 0, 2000], [3000, 0, 0]]))
    sizes = blocks["Message sizes"].figure.axes[1]
    assert [bar.get_height() for bar in sizes.patches] == [steps * n for n in (1000, 2000, 3000)]
    assert [label.get_text() for label in sizes.get_xticklabels()] == ["1 KiB", "2 KiB", "4 KiB"]
    assert np.diff(blocks["Timeline"].timeline["span"]) == pytest.approx(steps)
    assert any(str(selection) in note for note in chapter.notes) == bool(selection)


def test_the_counters_are_those_of_the_bursts_that_began_in_a_window():
    write_synthetic_run(path := Path("run.h5"), bursts=200, ranks=2)
    bursts = load(path).tables["bursts"].filter(pl.col("start_seconds").is_between(0.001, 0.002))
    chapter = run_chapter(path, Tariff(), selection=Selection(None, 0.001, 0.002))
    assert blocks_of(chapter)["Counters"].rows[0] == ["PAPI_TOT_INS", bursts["PAPI_TOT_INS"].sum()]


def test_a_selection_of_nothing_is_refused():
    with pytest.raises(InputError, match="no burst in the phase halo"):
        run_chapter(write_ring("ring.h5"), Tariff(), selection=Selection("halo"))


def test_hundreds_of_ranks_give_short_tables_and_a_matrix_with_all_bytes():
    blocks = blocks_of(run_chapter(write_ring("ring.h5", ranks=200, steps=2), Tariff()))
    assert max(len(block.rows) for block in blocks.values()) == 16
    assert blocks["Ranks"].rows[0][0] == 199
    assert "16 of the 200 ranks" in blocks["Ranks"].text
    matrix = blocks["Communication matrix"].figure.axes[0].images[0].get_array()
    assert (matrix.shape, matrix.sum()) == ((100, 100), 2 * 1000 * sum(range(201)))


def test_a_hotspots_share_is_of_all_functions_and_not_only_of_those_listed():
    known = {"seconds": 2.0, "file": "/src/a.c", "line": 7, "library": "/lib/libapp.so"}
    hotspots = [Hotspot(function=f"f{number}", **known) for number in range(40)]
    (block,) = place_blocks(Breakdown({}, hotspots=hotspots))
    assert list(map(str, block.rows[0])) == ["f0 (a.c:7)", "libapp.so", "2.000", "2.5%"]
    assert "15 longest of 40" in block.text


def test_the_critical_paths_rows_include_the_computation_that_ends_in_no_call():
    site = CallSite("MPI_Wait", "f", None, None, None, None, 1, 0.5, 0.0, 0.0, 1.0)
    path = {"useful_seconds": 3.5, "mpi_seconds": 0.5}
    *_, block = place_blocks(Breakdown({}, call_sites=[site], critical_path=path))
    assert (column(block, "Call"), column(block, "Time (s)")) == (["none", "MPI_Wait"], [3, 1])


def test_a_file_without_messages_says_what_it_cannot_answer():
    blocks = blocks_of(run_chapter(FIXTURES / "traced-v1.h5", Tariff()))
    assert "no record of messages" in blocks["Largest losses"].text
    missing = blocks["What the file cannot answer"].text.lower()
    assert all(name in missing for name in ("call sites", "critical path", "message sizes"))
    assert not {"Call sites", "Time in MPI", "Communication matrix"} & set(blocks)
    assert blocks["Ranks"].headings == ["Rank", "Node", "Computing (s)", "In MPI (s)"]


@pytest.mark.parametrize("efficiencies", [{}, _OF_MPI])
def test_the_opening_says_what_a_partial_record_covers(efficiencies):
    loss = Loss(kind="imbalance", description="", seconds=1)
    breakdown = Breakdown(efficiencies, Extent(None, 1, 3, 2, None, is_partial=True), [loss])
    finding = efficiency_block(breakdown).finding
    assert re.search("partial.* only 2.* s of the run from 1 s to 3 s", finding)
    assert "of the recorded part" in losses_block(breakdown, None).finding
