"""Scaling studies of traces that are made up, so that every figure can be worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from solvemeter.analysis.report.chapters import Request, build_chapters
from solvemeter.analysis.traces import scaling_table
from solvemeter.analysis.traces.identity import Identity, run_titles
from solvemeter.analysis.traces.scaling import Run
from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.analysis.traces.studies import group_runs, scaling_series
from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.result import PhaseRow, Provenance, TracedResult
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import create_run_file, read_run

from support.commands import refusal, result_of, solvemeter

PHASES, CALLS = ["setup", "steps"], ["MPI_Barrier", "MPI_Finalize"]


def trace(name, ranks, work, wait=0, *, on_cpu=1, cpus=64, threads=1, busy=1, words=(), cut=False):
    """Write a trace whose ranks each compute for 1 s in `setup`, and `work` seconds in `steps`.

    Each then waits for `wait` seconds in MPI. A rank's threads work for the fraction `busy` of its
    computation. With `cut`, the job was interrupted in that wait.
    """
    bursts = {
        "rank": np.repeat(np.arange(ranks), 3),
        "thread": np.zeros(3 * ranks, int),
        "phase": named_codes(np.tile([0, 1, 1], ranks), PHASES),
        "start_seconds": np.tile([0.0, 1, 1 + work + wait], ranks),
        "end_seconds": np.tile([1.0, 1 + work, 1 + work + wait], ranks),
        "cpu_seconds": np.tile([1.0, work, 0], ranks) * on_cpu,
        "call": named_codes(np.tile([0, 0, 0 if cut else 1], ranks), CALLS),
        "calls": np.ones(3 * ranks, int),
        "call_seconds": np.tile([0.0, wait, 0], ranks),
    }
    of_ranks = (1 + work) / (1 + work + wait)
    efficiencies = {"load_balance": 1.0, "parallel_efficiency": of_ranks * busy}
    efficiencies |= dict.fromkeys(("communication_efficiency", "mpi_parallel_efficiency"), of_ranks)
    result = TracedResult(
        status="interrupted" if cut else "completed",
        **{"exit_code": 0, "program": ("./app", *words), "ranks": ranks, "threads": threads},
        **{"bursts": 3 * ranks, "seconds": 1.0 + work + wait, **({} if cut else efficiencies)},
    )
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with create_run_file(Path(name)) as writer:
        writer.append("bursts", bursts)
        place = {"node": "n1", "role": "compute", "binding": f"0-{cpus - 1}"}
        place |= {"mean_memory_bytes": 1.0, "peak_memory_bytes": 1}
        writer.tables["ranks"].append_rows([{"rank": rank, **place} for rank in range(ranks)])
        spans = zip(PHASES, (0.0, 1.0), (1.0, 1.0 + work + wait), strict=True)
        writer.add_rows([PhaseRow(p, 0, *times, None, False, False) for p, *times in spans])
        writer.add_records(TracedCommandConfig(command=("x",)), Provenance(hosts=("n1",)), result)
    return Path(name)


def columns_of(paths, kind=None, selection=EVERYTHING):
    (series,) = scaling_series(paths, kind, selection)
    return scaling_table.document(series)["columns"]


def picked(column, expected):
    return {name: column[name] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_equal_arguments_give_both_kinds_labelled_and_no_figure_that_assumes_one():
    # 16 s of work on one rank become 4 x 5 s, in 6.25 s.
    paths = [trace("1.h5", 1, 15), trace("4.h5", 4, 4, 1.25)]
    strong = {"computation_scalability": 0.8, "global_efficiency": 0.64, "speedup": 2.56}
    weak = {name: 4 * value for name, value in strong.items()}
    _, unchosen = columns_of(paths)
    assert picked(unchosen, {"parallel_efficiency": 0.8, "seconds": 6.25})
    assert [unchosen[name] for name in strong] == [None] * 3
    for kind, expected in {"strong": strong, "weak": weak}.items():
        assert picked(unchosen["if"][kind], expected)
        assert picked(columns_of(paths, kind)[1], expected)
    (series,) = scaling_series(paths)
    assert "global" not in scaling_table.finding(series)
    assert all(row.kind for row in scaling_table.rows(series) if row.name in strong)


def test_ranks_that_shared_cores_are_compared_by_cpu_time():
    # Each of 8 ranks on 2 cores needs 2.5 s of CPU time, where one rank alone needed 2 s.
    paths = [trace("1.h5", 1, 1, cpus=2), trace("8.h5", 8, 9, on_cpu=0.25, cpus=2)]
    one, eight = columns_of(paths, "weak")
    assert (one["shares_cores"], eight["shares_cores"]) == (False, True)
    assert picked(eight, {"computation_scalability": 0.8, "global_efficiency": np.nan})
    assert "shared cores" in scaling_table.finding(*scaling_series(paths, "weak"))


def test_time_lost_to_other_processes_is_a_factor_of_its_own():
    paths = [trace("1.h5", 1, 7), trace("2.h5", 2, 7, 2, on_cpu=0.5)]
    expected = {"computation_scalability": 1, "on_cpu_scalability": 0.5, "global_efficiency": 0.4}
    assert picked(columns_of(paths, "strong")[1], expected)


def test_a_program_that_sleeps_is_compared_by_wall_time():
    paths = [trace("1.h5", 1, 7, on_cpu=1e-3), trace("4.h5", 4, 1, on_cpu=2e-3, cpus=2)]
    assert picked(columns_of(paths, "strong")[1], {"computation_scalability": 1, "speedup": 4})


def test_threads_are_resources_and_runs_with_other_threads_are_not_pooled():
    paths = [
        trace("2x2.h5", 2, 3, threads=2, busy=0.5),
        trace("2.h5", 2, 3),
        trace("older.h5", 2, 3, threads=None),
        trace("1.h5", 1, 7),
        trace("crowded.h5", 2, 3, threads=4, on_cpu=0.5, cpus=4),
    ]
    columns = columns_of(paths)
    layouts = [(each["ranks"], each["threads"], each["cores"]) for each in columns]
    assert layouts == [(1, 1, 1), (2, None, 2), (2, 1, 2), (2, 2, 4), (2, 4, 8)]
    scalabilities = {kind: of["computation_scalability"] for kind, of in columns[3]["if"].items()}
    assert scalabilities == pytest.approx({"strong": 1, "weak": 4, "weak-per-rank": 2})
    assert columns[3]["if"]["strong"]["global_efficiency"] == pytest.approx(0.5)
    assert np.isnan(columns[4]["if"]["strong"]["computation_scalability"])


def test_a_phase_is_compared_and_a_window_is_not():
    paths = [trace("1.h5", 1, 8), trace("2.h5", 2, 4, 1)]
    expected = {"speedup": 1.6, "parallel_efficiency": 0.8, "computation_scalability": 1}
    assert picked(columns_of(paths, "strong", Selection("steps"))[1], expected)
    _, window = columns_of(paths, "strong", Selection(None, 4, 6))
    assert picked(window, {"parallel_efficiency": 0.5, "seconds": 2})
    assert (window["speedup"], window["if"]) == (None, {})


def test_an_interrupted_run_is_compared_only_in_a_phase_that_it_finished():
    paths = [trace("1.h5", 1, 8), trace("2.h5", 2, 3, 1, cut=True)]
    assert scaling_series(paths) == []
    _, finished = columns_of(paths, "weak", Selection("setup"))
    assert picked(finished, {"partial": False, "computation_scalability": 1})
    _, cut = columns_of(paths, "weak", Selection("steps"))
    assert picked(cut, {"partial": True, "parallel_efficiency": 0.75, "speedup": np.nan})


@pytest.mark.parametrize(
    ("runs", "kind", "expected"),
    [
        ("a1 b2 c4", None, ["a1 b2 c4"]),
        ("a1 a2 b1 b2", "strong", ["a1 a2", "b1 b2"]),
        ("a1 a2 b4 b8", "strong", ["a1 a2", "b4 b8"]),
        ("a1 b1 c2 d2", None, []),
        ("a1 b1 c2 d2", "strong", ["a1 b1 c2 d2"]),
        ("a1 a1x2 b2 b2x2", None, ["a1 a1x2", "b2 b2x2"]),
        ("a1 a1x2 b2 b2x2", "strong", ["a1 a1x2 b2 b2x2"]),
        ("a1 a1x2 b1 b1x2", "strong", ["a1 a1x2", "b1 b1x2"]),
        ("a2 a2 b2", "strong", []),
    ],
)
def test_which_runs_form_a_study(runs, kind, expected):
    """A run is written as its problem, its ranks and perhaps its threads."""
    given = [
        Run(word, Identity(problem=word[0], ranks=int(word[1]), threads=int(word[3:] or 1)), dict)
        for word in runs.split()
    ]
    studies = group_runs(given, kind, EVERYTHING)
    assert [" ".join(run.name for run in series.runs) for series in studies] == expected


def test_weak_scaling_of_solves_counts_their_operations():
    def solve(size, ranks, seconds):
        figures = dict.fromkeys(("on_cpu", "parallel_efficiency", "ranks_per_cpu"), 1.0)
        figures |= {"seconds": seconds, "is_cut_off": 0, "visits": 0, "busy_threads": 1}
        return Run("", Identity(problem=f"size {size}", ranks=ranks, flops=size**3), figures.copy)

    runs = [solve(100, 1, 1), solve(200, 4, 2.5)]
    assert group_runs(runs, None, EVERYTHING) == group_runs(runs, "strong", EVERYTHING) == []
    (series,) = group_runs(runs, "weak", EVERYTHING)
    assert series.metrics("weak")["global_efficiency"] == pytest.approx([1, 0.8])


def test_a_speedup_can_be_asked_for_although_the_arguments_differ():
    paths = [trace(f"t/{n}.h5", n, 8 / n - 1, words=("-log", f"melt{n}.log")) for n in (1, 2, 4)]
    unasked = solvemeter("scaling t").stdout
    assert "Speed-up" not in unasked
    assert "-log melt2.log" in unasked
    assert "--scaling strong" in unasked
    (study,) = result_of("scaling --scaling strong", *paths)["studies"]
    assert [column["speedup"] for column in study["columns"]] == pytest.approx([1, 2, 4])
    chapter = build_chapters(paths, Request(scaling="strong"))[0]
    assert ["Speed-up", 1, 2, 4] in chapter.blocks[0].rows


def test_runs_that_form_no_study_are_refused_with_the_cause():
    one, cut = trace("1.h5", 1, 1), trace("cut.h5", 2, 1, cut=True)
    assert "cut.h5 was interrupted" in refusal("scaling", one, cut)
    assert "no burst in the phase halo" in refusal("scaling --phase halo", one, cut)
    Path("empty").mkdir()
    assert "empty has no result files" in refusal("scaling empty")


def job(name, ranks, **settings):
    path = trace(f"{name}/run.h5", ranks, 1, words=("-o", f"{name}/out", "-n", "5"))
    command = "{launch} ./app -o {folder}/out -n {n}"
    settings = {"command": command, "parameter_n": 5, "repetition": 1} | settings
    path.with_name("job.json").write_text(json.dumps(settings))
    return path


def test_a_campaigns_jobs_differ_by_their_settings_and_not_by_their_directories():
    paths = [job(f"{mode}{n}", n, env_MODE=mode) for mode in "ab" for n in (1, 2)]
    titles = [series.title for series in scaling_series(paths)]
    assert titles == [f"app -o {{folder}}/out -n {{n}} n=5, MODE={mode}" for mode in "ab"]
    (series,) = scaling_series(paths, where=[("MODE", "b")])
    assert [run.name for run in series.runs] == ["b1/run.h5", "b2/run.h5"]


def test_threads_that_a_campaign_gave_and_the_program_never_used_are_idle():
    _, two = columns_of([job("one", 1, threads=1), job("two", 1, threads=2)], "strong")
    expected = {"cores": 2, "computation_scalability": 1, "mpi_parallel_efficiency": 1}
    assert picked(two, expected | {"parallel_efficiency": 0.5, "openmp_serial_efficiency": 0.5})


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [trace("a.h5", 2, 1, words=("-n", "5"))], ["app on 2 ranks"]),
        (
            lambda: [trace("a.h5", 1, 1), trace("b.h5", 1, 1, threads=2)],
            ["app on 1 rank x 1 thread", "app on 1 rank x 2 threads"],
        ),
        (
            lambda: [trace(f"{n}.h5", 2, 1, words=("in", "-n", n)) for n in "56"],
            ["app on 2 ranks, -n 5", "app on 2 ranks, -n 6"],
        ),
        (
            lambda: [trace("a.h5", 2, 1), trace("b.h5", 2, 1)],
            ["app on 2 ranks (a.h5)", "app on 2 ranks (b.h5)"],
        ),
        (
            lambda: [job("a", 2), job("b", 2, repetition=2), job("c", 2, parameter_n=6)],
            [*(f"app on 2 ranks, n=5 (repetition {n})" for n in (1, 2)), "app on 2 ranks, n=6"],
        ),
    ],
)
def test_a_run_is_named_after_its_program_and_what_sets_it_apart(make, expected):
    assert run_titles([(path, read_run(path)) for path in make()]) == expected
