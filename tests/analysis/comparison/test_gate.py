"""`diff --fail-if-slower` passes only what it has judged, one configuration at a time."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from solvemeter.analysis.comparison.configurations import configurations_in
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.jobs.dataset import Dataset, save_dataset
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.benchmarks.cli.commands.diff import command
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import ProgramConfig, TracedCommandConfig
from solvemeter.harness.records.result import ParallelResult, PhaseRow, Provenance, TracedResult
from solvemeter.harness.storage.input_files import without_output
from solvemeter.harness.storage.run_file import create_run_file

from support.campaigns import write_campaign
from support.commands import solvemeter, strict_json
from support.jobs import JOB, dataset
from tests.soaks.false_alarms import GATED_JOBS, simulate_gate, simulate_phases

UNFINISHED = "failed timeout singular unrecoverable vanished cancelled interrupted planned running"


@pytest.fixture
def gate(capsys):
    """Return the gate's exit code and its messages, without starting a process."""

    def run(before, after, *flags):
        words = [str(before), str(after), "--fail-if-slower", "5", *flags]
        try:
            exit_code = command(words, standalone_mode=False)
        except InputError as error:
            exit_code = 2
            print(error, file=sys.stderr)
        run.stdout, stderr = capsys.readouterr()
        return exit_code, "\n".join(s for s in stderr.splitlines() if not s.startswith("note"))

    return run


def solves(name, statuses_by_size, **of_the_finished):
    """Make a dataset. As in a campaign's, an unfinished job has no block size and no figures."""
    random, rows = np.random.default_rng(list(name.encode())), []
    for size, statuses in statuses_by_size.items():
        for status in statuses.split():
            row = JOB | {"size": size, "status": status}
            if status == "passed":
                row |= {"block": 64, "cpu": "Zen", "solve_seconds": random.normal(1.5, 0.01)}
                row |= of_the_finished
            rows.append(row | {"status": "passed"} if status == "damaged" else row)
    return dataset(rows, name)


@pytest.mark.parametrize("status", [*UNFINISHED.split(), "damaged"])
@pytest.mark.parametrize("survivors", [0, 2])
def test_a_mended_configuration_does_not_make_up_for_a_broken_one(gate, status, survivors):
    good, bad = "passed " * 3, "passed " * survivors + f"{status} " * (3 - survivors)
    before = solves("a.h5", {10: f"{status} " * 3, 20: good, 30: good})
    exit_code, message = gate(before, solves("b.h5", {10: good, 20: bad, 30: good}))
    assert (exit_code, status in message) == (1, True)
    assert [size for size in (10, 20, 30) if f"n = {size}:" in message] == [20]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("passed passed failed", "passed passed failed " * 2, 0),
        ("passed " * 8 + "failed failed", "passed passed failed", 1),
        ("failed failed", "failed timeout failed", 0),
        ("passed passed vanished", "passed passed vanished", 0),
        ("vanished vanished", "vanished vanished", 1),
        ("planned planned", "failed failed", 1),
        ("passed passed", "", 1),
        ("", "passed passed", 0),
        ("", "failed", 1),
        ("passed", "passed", 2),
    ],
)
def test_outcomes_are_compared_as_shares_of_jobs(gate, before, after, expected):
    files = (solves(f"{n}.h5", {10: "passed " * 3, 20: s}) for n, s in enumerate((before, after)))
    exit_code, message = gate(*files)
    assert (exit_code, "n = 20" in message) == (expected, expected > 0)


def test_it_fails_when_nothing_is_left_to_compare(gate):
    before = solves("a.h5", {10: "passed passed"})
    exit_code, message = gate(before, solves("b.h5", {10: "vanished vanished"}), "--json")
    assert (exit_code, "2 vanished" in message, strict_json(gate.stdout)) == (1, True, [])
    exit_code, message = gate(before, solves("c.h5", {20: "passed passed"}))
    assert (exit_code, "n = 10: it finished before" in message) == (1, True)


def test_where_does_not_hide_the_jobs_that_died_before_they_told_that_column(gate):
    before = solves("a.h5", {10: "passed " * 3, 20: "passed " * 3})
    after = solves("b.h5", {10: "passed passed failed", 20: "passed " * 3})
    flags = ("block=64", "cpu=Zen", "size=20")
    assert [gate(before, after, "--where", flag)[0] for flag in flags] == [1, 1, 0]


def test_jobs_that_were_all_restarted_are_not_passed_unjudged(gate):
    rows = [JOB | {"size": n, "solve_seconds": t} for n in (10, 20) for t in (1.1, 1.2)]
    restarted = [row | {"restarts": int(row["size"] == 20)} for row in rows]
    exit_code, message = gate(dataset(rows, "a.h5"), dataset(restarted, "b.h5"))
    assert (exit_code, "cannot judge lu, n = 20" in message) == (2, True)


@pytest.mark.parametrize(("factor", "expected"), [(1.2, 0), (1.5, 2), (3, 2)])
def test_noise_that_hides_a_gross_slowdown_does_not_pass_it(gate, factor, expected):
    before, after = ([JOB | {"solve_seconds": t * f} for t in (1.1, 1.9)] for f in (1, factor))
    exit_code, message = gate(dataset(before, "a.h5"), dataset(after, "b.h5"))
    assert (exit_code, "more repetitions" in message) == (expected, expected == 2)


def test_a_slowdown_on_the_rarer_of_two_machines_is_found(gate):
    def jobs(name, factor):
        times = {"Zen": (1.1, 1.11, 1.12, 1.13), "Grace": np.array([2.1, 2.11, 2.12]) * factor}
        return dataset(
            [JOB | {"cpu": c, "solve_seconds": t} for c in times for t in times[c]], name
        )

    exit_code, message = gate(jobs("a.h5", 1), jobs("b.h5", 1.5))
    assert (exit_code, "cpu Grace" in message) == (1, True)


@pytest.mark.slow
def test_a_campaigns_failures_and_lost_files_are_put_down_to_their_configuration(gate):
    Path("app.sh").write_text('[ "$1" = a ]\n')
    sweep = 'command = "sh app.sh {mesh}"\ncompute_ranks = 1\nparameters.mesh = ["a", "b"]'
    campaign = write_campaign(sweep)
    solvemeter("campaign submit", campaign, exit_code=1)
    solvemeter("campaign collect -o a.h5", campaign)
    for path in Path().rglob("run.h5"):
        path.unlink()
    assert "has no result file" in solvemeter("campaign collect -o b.h5", campaign).stdout
    exit_code, message = gate("a.h5", "b.h5")
    assert (exit_code, "mesh = a: jobs have no result" in message) == (1, True)
    assert "mesh = b" not in message


def traces(name, as_dataset, **seconds_by_phase):
    """Make three traces, whose start-up is noisy: as a folder of runs, or as a campaign's."""
    random, jobs, phases = np.random.default_rng(list(name.encode())), [], []
    Path(name).mkdir()
    for job, startup in enumerate((1.2, 2.1, 3.3)):
        own = {n: each * random.normal(1, 0.02) for n, each in seconds_by_phase.items()}
        lengths = {"startup": startup} | own | {"shutdown": 0.1 + job / 99}
        ends = np.cumsum([0, *lengths.values()]).tolist()
        rows = [PhaseRow(p, 0, *ends[n : n + 2], None, False, False) for n, p in enumerate(lengths)]
        result = TracedResult(status="completed", exit_code=0, program=("lmp",), seconds=ends[-1])
        with create_run_file(Path(name, f"{job}.h5")) as writer:
            writer.add_records(TracedCommandConfig(command=("lmp",)), Provenance(), result)
            writer.add_rows(rows)
        jobs.append({"source": "campaign", "status": "completed", "command": "lmp"})
        jobs[-1]["runtime_seconds"] = ends[-1]
        phases += [(job, row.phase, row.start_seconds, row.end_seconds) for row in rows]
    if not as_dataset:
        return name
    columns = ["job", "phase", "start_seconds", "end_seconds"]
    tables = {"jobs": job_frame(jobs), "phases": pl.DataFrame(phases, columns, orient="row")}
    save_dataset(Path(f"{name}.h5"), Dataset("campaign", "UTC", tables))
    return f"{name}.h5"


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    ("phases", "expected", "words"),
    [
        ({"main": 0.6, "tick": 1e-5}, 0, ""),
        ({"main": 1.5, "tick": 1e-5}, 1, "whose phase main"),
        ({"main": 0.6, "tick": 1e-4}, 0, ""),
        ({"main": 0.6, "output": 0.9}, 1, "own phases together"),
        ({"renamed": 0.6}, 2, "the phase main is absent"),
    ],
)
def test_phases_are_judged_beside_a_noisy_start(gate, as_dataset, phases, expected, words):
    before = traces("before", as_dataset, main=0.6, tick=1e-5)
    exit_code, message = gate(before, traces("after", as_dataset, **phases), "--json")
    assert (exit_code, words in message) == (expected, True), message
    whole, startup, *_ = strict_json(gate.stdout)
    assert (whole["metric"], whole["phase"], whole["verdict"]) == (
        "runtime_seconds",
        None,
        "unresolved",
    )
    assert (startup["metric"], startup["phase"]) == ("phase_startup_seconds", "startup")


def test_phases_keep_false_alarms_rare():
    alarms, found = np.mean([simulate_phases(1, "normal", seed) for seed in range(1500)], axis=0)
    assert (alarms <= 0.05, found >= 0.95) == (True, True), (alarms, found)


@pytest.mark.parametrize("jobs", GATED_JOBS)
def test_the_gate_rarely_stops_unchanged_code(jobs):
    strict, generous = np.mean([simulate_gate(jobs, 5, 3, seed) for seed in range(200)], axis=0)
    assert (strict <= 0.05, generous <= 0.02) == (True, True), (strict, generous)


def sessions(folder, arguments="", **seconds_by_phase):
    """Make a folder of Sessions' files. In `arguments`, `{n}` is the number of a repetition."""
    Path(folder).mkdir()
    for n, lengths in enumerate(zip(*seconds_by_phase.values(), strict=True)):
        ends = np.cumsum([0, *lengths]).tolist()
        command, path = ("heat.py", *arguments.format(n=n).split()), Path(folder, f"{n}.h5")
        bare = without_output(command, path)
        config = ProgramConfig(command=command, command_without_output=bare, parameters={})
        with create_run_file(path) as writer:
            result = ParallelResult(status="completed", seconds=ends[-1])
            writer.add_records(config, Provenance(), result)
            writer.add_rows(
                [
                    PhaseRow(phase, 0, *ends[place : place + 2], None, False, False)
                    for place, phase in enumerate(seconds_by_phase)
                ]
            )
    return folder


@pytest.mark.parametrize(("limit", "expected"), [("5", 2), ("25", 2), ("75", 0)])
@pytest.mark.parametrize("after", [(0.33, 0.47), (0.38,), (0.2, 0.2, 1.5)])
def test_an_unresolved_rise_is_held_against_the_users_limit(gate, after, limit, expected):
    sides = sessions("a", sweep=(0.2, 0.22)), sessions("b", sweep=after)
    exit_code, message = gate(*sides, "--fail-if-slower", limit)
    assert (exit_code, "more repetitions" in message) == (expected, expected == 2)


@pytest.mark.parametrize("limit", ["0", "5"])
@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (10, 2)])
def test_a_noisy_phase_stops_the_gate_only_if_it_matters_to_the_job(gate, limit, scale, expected):
    sweep, write = (0.5, 0.52, 0.48), scale * np.array([0.002, 0.005, 0.012])
    sides = sessions("a", sweep=sweep, write=write), sessions("b", sweep=sweep, write=write * 2.3)
    exit_code, message = gate(*sides, "--fail-if-slower", limit)
    assert "phase write" in gate.stdout
    assert (exit_code, "phase write" in message) == (expected, expected == 2)


STEADY = np.array([1.5, 1.51, 1.52])


@pytest.mark.parametrize(("factor", "expected"), [(1, 0), (1.3, 1)])
@pytest.mark.parametrize(
    "spelling", ["FOLDER/{n}.h5", "--out=./FOLDER/{n}.h5", "-o a/../FOLDER/{n}.h5", "HERE"]
)
def test_a_sessions_own_path_is_not_one_of_its_settings(gate, spelling, factor, expected):
    spelling = spelling.replace("HERE", str(Path("FOLDER/{n}.h5").absolute()))
    before = sessions("a", spelling.replace("FOLDER", "a"), sweep=STEADY)
    after = sessions("b", spelling.replace("FOLDER", "b"), sweep=STEADY * factor)
    exit_code, message = gate(before, after)
    assert (exit_code, "slower" in message, "3, 3" in gate.stdout) == (expected, expected > 0, True)


def test_a_baseline_that_does_not_name_its_output_still_matches(gate):
    before, after = (sessions(name, "out/{n}.h5", sweep=STEADY) for name in ("baseline", "out"))
    assert (gate(before, after)[0], "3, 3" in gate.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a/{n}.h5 64", [3]),
        ("a/{n}.h5 {n}", [1, 1, 1]),
        ("mesh/{n}.h5", [1, 1, 1]),
        ("mesh/{n}.h5 a/{n}.h5", [1, 1, 1]),
        ("{n}.h5", [1, 1, 1]),
    ],
)
def test_inputs_that_are_named_like_the_output_keep_runs_apart(arguments, expected):
    for n in range(3):
        Path(f"{n}.h5").touch()
    files = sorted(Path(sessions("a", arguments, sweep=STEADY)).iterdir())
    (found,) = configurations_in(files, (), Tariff())
    assert found.table["jobs"].to_list() == expected
