import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from solvemeter import load
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.report import arrows, lanes
from solvemeter.analysis.report.chapters import Request, build_chapters, write_report
from solvemeter.analysis.report.page import render
from solvemeter.analysis.report.run_chapter import run_chapter
from solvemeter.analysis.traces.span import Selection, find_span
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.output import Output

from support.commands import FIXTURES
from support.jobs import blocks_of
from support.ring import SENDER, write_ring

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


def seconds_by_activity(lane):
    seconds = np.diff(lane.edges_seconds) @ lane.fractions
    return {name: each for name, each in zip(lanes.ACTIVITIES, seconds, strict=True) if each > 1e-9}


@given(st.lists(st.tuples(*(st.integers(0, n) for n in (3, 50, 9, 1))), min_size=1, max_size=40))
def test_blending_short_pieces_keeps_the_time_of_each_kind(lengths):
    gaps, useful, in_mpi, is_wait = np.array([(0, 500, 0, 0), *lengths], float).T
    ends = np.cumsum(gaps + useful + in_mpi) - in_mpi
    times = {"start_seconds": ends - useful, "end_seconds": ends, "call_seconds": in_mpi}
    calls = np.where(is_wait, "MPI_Wait", "MPI_Bcast")
    bursts = pl.DataFrame(times | {"call": calls}).with_columns(rank=0, thread=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "_PIECES", 10)
        patch.setattr(lanes, "_MIN_PIECES_EACH", 10)
        (lane,) = lanes.lanes_of(lambda: bursts.iter_slices(7), []).lanes
        (at_once,) = lanes.lanes_of(lambda: [bursts], []).lanes
    np.testing.assert_equal(vars(lane), vars(at_once))
    expected = {"computing": useful.sum(), "MPI wait or test": in_mpi @ is_wait}
    expected["MPI collective"] = in_mpi @ (1 - is_wait)
    assert seconds_by_activity(lane) == pytest.approx({k: v for k, v in expected.items() if v})
    seconds = np.diff(lane.edges_seconds)
    assert (len(seconds) <= 13, seconds[0]) == (True, 500)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("MPI point-to-point", "Send Issend Irecv Sendrecv Imrecv Iprobe Improbe Startall Pready"),
        ("MPI wait or test", "Wait Waitany Testall Request_get_status"),
        ("MPI collective", "Barrier Ibcast Allreduce_init Reduce_scatter Ineighbor_alltoallw Scan"),
        ("MPI one-sided", "Put Rget Get_accumulate Win_wait Win_fence Fetch_and_op"),
        ("MPI file I/O", "File_open File_iwrite_all"),
        ("other call or wait", "Init Finalize Comm_split Publish_name Request_free"),
    ],
)
def test_each_function_has_its_kind(kind, names):
    assert {lanes.kind_of_call(f"MPI_{name}") for name in names.split()} == {kind}


def test_a_selection_cuts_the_lanes_of_ranks_and_of_their_openmp_threads():
    path = write_ring("ring.h5", threads=2)
    span = find_span(path, Selection("second half", None, 3.1))
    cut = lanes.lanes_of(lambda: lanes.lane_frames(path, span), [])
    assert cut.span_seconds == pytest.approx((2, 3.1))
    seconds = {lane.title: seconds_by_activity(lane) for lane in cut.lanes}
    assert list(seconds) == [f"{rank}{of}" for rank in range(3) for of in ("", " t0", " t1")]
    in_mpi = {"MPI point-to-point": 0.05, "MPI collective": 0.2}
    assert seconds["2"] == pytest.approx({"computing": 0.85} | in_mpi)
    assert seconds["2 t1"] == pytest.approx({"computing": 0.3})


def test_too_many_messages_are_sampled_from_all_blocks_and_the_page_says_so(monkeypatch):
    path = write_ring("ring.h5", ranks=8, steps=100)
    monkeypatch.setattr(hdf5, "_BLOCK_ROWS", 100)
    monkeypatch.setattr(arrows, "_MAX_ARROWS", 80)
    chosen = arrows.choose_arrows(path, range(8), None)
    assert (chosen.count, set(chosen.messages["target"])) == (80, set(range(8)))
    assert np.array_equal(chosen.messages["bytes"], 1000 * (chosen.messages["source"] + 1))
    in_window = arrows.choose_arrows(path, range(8), find_span(path, Selection(None, 10, 15)))
    assert (in_window.count, in_window.total) == (40, 40)

    monkeypatch.setattr(lanes, "_PIECES", 1)
    monkeypatch.setattr(lanes, "_MIN_PIECES_EACH", 20)
    text = blocks_of(run_chapter(path, Tariff()))["Timeline"].text
    assert "Only 80 of the 800 messages have arrows" in text
    assert "are merged" in text


def test_labels_come_in_one_order_so_that_the_same_files_give_the_same_page():
    calls = [f"MPI_{letter}" for letter in "ABCDEFGHIJ"]
    starts = np.arange(10.0)
    bursts = pl.DataFrame({"call": calls[::-1], "start_seconds": starts, "end_seconds": starts + 1})
    bursts = bursts.with_columns(rank=0, thread=0, call_seconds=0.0)
    assert lanes.lanes_of(lambda: [bursts], []).names[2:] == [*calls, "computing"]


@needs_chromium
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


@needs_chromium
@pytest.mark.slow
def test_in_a_browser_calls_have_colours_and_sites_and_zooming_in_shows_messages():
    path = write_ring("ring.h5", steps=100, threads=2)
    Path("report.html").write_text(render([run_chapter(path, Tariff())]))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path("report.html").absolute().as_uri())
        canvas, reading = page.locator("canvas"), page.locator(".reading")
        expect(page.locator(".messages")).to_have_text("Zoom in to see the messages.")
        for _ in range(5):
            page.get_by_role("button", name="Zoom in").click()
        expect(page.locator(".messages")).to_have_text("The arrows show 11 messages.")

        def point(seconds, lane, lanes_shown=9):
            """The view has the middle 32nd of the run's 100 seconds."""
            box, fraction = canvas.bounding_box(), (seconds - 50) / (100 / 32) + 0.5
            y = (box["height"] - 34) * (lane + 0.5) / lanes_shown
            return {"x": round(48 + fraction * (box["width"] - 60)), "y": round(y)}

        def pixel(place):
            read = (
                "(c, {x, y}) => [...c.getContext('2d').getImageData(x, y, 1, 1).data.slice(0, 3)]"
            )
            return canvas.evaluate(read, place)

        for kind, seconds in (("MPI point-to-point", 50.6), ("MPI collective", 50.9)):
            key = page.locator(".key", has_text=kind).locator("i")
            expect(key).to_have_css("background-color", f"rgb{tuple(pixel(point(seconds, 0)))}")
        canvas.hover(position=point(50.425, 0))
        expect(reading).to_have_text(
            f"rank 0 · second half · MPI_Send at {SENDER} (ring.cpp:10): 50 ms"
        )
        canvas.hover(position=point(50.1, 5))
        expect(reading).to_contain_text("rank 1, OpenMP thread 1")
        expect(reading).to_contain_text("parallel region at sweep (ring.cpp:40): 200 ms")

        # Rank 1 sends at 50.4 s, and rank 2 has received at 50.8 s. No thread works at 50.6 s.
        on_arrow = point(50.6, 4.5)
        assert max(pixel(on_arrow | {"y": on_arrow["y"] + 9})) == 255
        assert min(max(pixel(on_arrow | {"y": on_arrow["y"] + d})) for d in range(-3, 4)) < 128
        canvas.hover(position=on_arrow)
        expect(reading).to_contain_text("message of 2,000 bytes from rank 1 to 2: 400 ms")

        page.get_by_label("First rank").fill("2")
        canvas.hover(position=point(50.1, 0, lanes_shown=3))
        expect(reading).to_have_text("rank 2 · second half · computing: 700 ms")
        assert page.locator("img[src=x]").count() == 0
    assert errors == []
