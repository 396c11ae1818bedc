"""Each export, as its format's own reader sees it."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter import load
from solvemeter.analysis.formats.conversion import export_file
from solvemeter.errors import INPUT_ERRORS

from support.commands import FIXTURES, result_of, solvemeter
from support.viewers import otf2_print, read_perfetto

EVENT = "perf::TASK-CLOCK"


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.h5"
    solve = "run --solver ime --size 300 --block 30 --grid 1x2 --tolerance 1 --fault 1@0.5"
    solvemeter(f"{solve} --events {EVENT} --meters none -o", path)
    return path


def test_show_gives_each_part_of_the_steps_its_time_and_counters(faulted):
    shown, bursts = result_of("show", faulted), load(faulted).tables["bursts"]
    parts = {part["part"]: part for part in shown["parts"]}
    assert set(parts) == {"panel", "swap", "triangular solve", "update", "catch-up"}
    swaps = bursts.filter(part="swap")
    assert set(swaps["step"]) == set(range(10))
    own = swaps.filter(thread=0)  # The bursts of other threads add counts, but no time.
    seconds = (own["end_seconds"] - own["start_seconds"]).sum()
    assert parts["swap"]["seconds"] == pytest.approx(seconds)
    if EVENT in bursts.columns:
        assert parts["swap"]["counters"] == {EVENT: swaps[EVENT].sum()}
    assert set(bursts.filter(pl.col("phase") != "solve")["part"]) == {"other"}
    text = solvemeter("show", faulted).stdout
    assert re.search(r"triangular solve.*\nMPI_Ibcast +\d+", text, re.DOTALL)


def test_perfetto_has_the_ranks_phases_calls_and_faults(faulted):
    solvemeter("export perfetto -o run.pftrace", faulted)
    (slices, instants, counters), tables = read_perfetto("run.pftrace"), load(faulted).tables
    counts = slices.get_column("calls", default=pl.Series([1] * len(slices))).fill_null(1)
    calls = slices.with_columns(calls=counts).filter(kind="call")
    calls = calls.group_by("name").agg(pl.sum("calls", "bytes"))
    totals = result_of("show", faulted)["mpi_calls"]
    assert set(calls.rows()) == {(name, t["calls"], t["bytes"]) for name, t in totals.items()}
    lengths = slices.with_columns(seconds=(pl.col("end") - pl.col("start")) / 1e9)
    useful = lengths.filter(kind="burst").group_by("rank").agg(pl.sum("seconds"))
    stored = (
        tables["bursts"]
        .group_by("rank")
        .agg((pl.col("end_seconds") - pl.col("start_seconds")).sum())
    )
    assert dict(useful.rows()) == pytest.approx(dict(stored.rows()), abs=1e-5)
    assert set(slices.filter(kind="phase")["name"]) == set(tables["phases"]["phase"])
    faults = instants.filter(kind="fault").select("rank", "start", "injected").rows()
    assert faults == [(1, pytest.approx(tables["faults"]["time_seconds"][0] * 1e9), 1)]
    assert list(counters) == ["Power: estimate"]


def test_perfettos_power_adds_up_to_the_measured_energy():
    export_file("perfetto", FIXTURES / "run-v1.h5", Path("run.pftrace"), None, False)
    joules = 0
    for name, points in read_perfetto("run.pftrace")[2].items():
        seconds, watts = np.array(points).T
        joules += np.diff(seconds) @ watts[:-1]
        assert "estimate" not in name
    result = load(FIXTURES / "run-v1.h5").attributes["result"]
    assert joules == pytest.approx(sum(result["component_joules"].values()))


def test_otf2_print_reads_the_same_calls_and_counts(faulted):
    solvemeter("export otf2 -o run.otf2", faulted)
    printed, bursts = otf2_print("run.otf2"), load(faulted).tables["bursts"]
    # A rank has a second location if its other threads ran during its calls.
    ranks = dict(
        re.findall(r'(?m)^LOCATION +(\d+) .*"MPI Rank (\d+)"', otf2_print("-G", "run.otf2"))
    )
    events = (
        re.findall(rf'(?m)^{edge} +(\d+) +\d+ +Region: "([^"]*)"', printed)
        for edge in ("ENTER", "LEAVE")
    )
    entered, left = (Counter((ranks[place], name) for place, name in each) for each in events)
    assert entered == left
    calls = bursts.filter(pl.col("calls") > 0).select(pl.col("rank").cast(str), "call")
    assert {key: n for key, n in entered.items() if "MPI" in key[1]} == Counter(calls.rows())
    assert {("1", "fault"), ("0", "recover"), ("2", "catch-up")} <= set(entered)
    assert "Power: estimate" in printed
    if EVENT in bursts.columns:
        last = re.findall(rf'(?m)^METRIC +0 .*"{EVENT}" <\d+>; INT64; (\d+)', printed)[-1]
        assert int(last) == bursts.filter(rank=0, thread=0)[EVENT].sum()


def test_otf2_takes_a_folder_and_replaces_only_its_own_files():
    def export(name, force):
        return export_file("otf2", FIXTURES / "run-v1.h5", Path(name), None, force)[0]

    assert export("out", False) == export("out", True)
    assert "Power: node" in otf2_print("out/traces.otf2")
    with pytest.raises(INPUT_ERRORS, match="--force"):
        export("out", False)
    with pytest.raises(INPUT_ERRORS, match="out exists"):
        export("out.otf2", True)
