import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from solvemeter import load
from solvemeter.analysis.report import timeline
from solvemeter.analysis.report.chapters import Request, build_chapters, write_report
from solvemeter.harness.storage.output import Output

from support.commands import FIXTURES


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 9)), min_size=1, max_size=40))
def test_blending_short_pieces_keeps_the_time_of_each_kind(lengths):
    useful, in_mpi = np.array([(500, 0), *lengths], float).T
    ends = np.cumsum(useful + in_mpi) - in_mpi
    times = {"start_seconds": ends - useful, "end_seconds": ends, "call_seconds": in_mpi}
    bursts = pl.DataFrame(times).with_columns(rank=0, thread=0, call=pl.lit("MPI_Wait"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "_PIECES", 10)
        patch.setattr(timeline, "_MIN_PIECES_EACH", 10)
        (lane,) = timeline.lanes_of(lambda: bursts.iter_slices(7), []).lanes
        (at_once,) = timeline.lanes_of(lambda: [bursts], []).lanes
    np.testing.assert_equal(vars(lane), vars(at_once))
    seconds = np.diff(lane.edges_seconds)
    assert (lane.computing @ seconds, lane.in_mpi @ seconds) == pytest.approx(
        (useful.sum(), in_mpi.sum())
    )
    assert (len(seconds) <= 13, seconds[0]) == (True, 500)


def test_labels_come_in_one_order_so_that_the_same_files_give_the_same_page():
    calls = [f"MPI_{letter}" for letter in "ABCDEFGHIJ"]
    starts = np.arange(10.0)
    bursts = pl.DataFrame({"call": calls[::-1], "start_seconds": starts, "end_seconds": starts + 1})
    bursts = bursts.with_columns(rank=0, thread=0, call_seconds=0.0)
    assert timeline.lanes_of(lambda: [bursts], []).labels[1:] == [*calls, "computing"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
@pytest.mark.slow
def test_in_a_browser_it_zooms_and_names_the_burst_and_the_power_under_the_pointer():
    path = FIXTURES / "run-v1.h5"
    page = Output.of(Path("report.html"), force=False)
    write_report(build_chapters([path], Request()), page, None, "png")
    tables = load(path).tables
    bursts = tables["bursts"].filter(rank=0)
    longest = bursts.row((bursts["end_seconds"] - bursts["start_seconds"]).arg_max(), named=True)
    first = min(tables["phases"]["start_seconds"].min(), tables["bursts"]["start_seconds"].min())
    middle = (longest["start_seconds"] + longest["end_seconds"]) / 2
    share = (middle - first) / (tables["phases"]["end_seconds"].max() - first)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path("report.html").absolute().as_uri())
        canvas, shown = page.locator("canvas"), page.locator(".shown")
        expect(shown).to_contain_text("shown")
        whole, picture = shown.inner_text(), canvas.screenshot()
        place = {"x": 48 + share * (canvas.bounding_box()["width"] - 60), "y": 5}
        canvas.hover(position=place)
        page.mouse.wheel(0, -100)
        expect(shown).not_to_have_text(whole)
        canvas.hover(position=place)
        expect(page.locator(".reading")).to_contain_text(f"rank 0 · {longest['phase']} · computing")
        expect(page.locator(".reading")).to_contain_text("node 100 W")
        assert canvas.screenshot() != picture
        page.get_by_text("Show all").click()
        expect(shown).to_have_text(whole)
    assert errors == []
