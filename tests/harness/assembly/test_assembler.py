"""From spools to files, as tables. The meters of these spools draw a known, steady power."""

import math
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solvemeter import HarnessError
from solvemeter.harness.assembly.saving import recover
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.meters.sample_log import sample_line, sensor_lines
from solvemeter.harness.records.configuration import (
    CommandConfig,
    ProgramConfig,
    RunConfig,
    TracedCommandConfig,
)
from solvemeter.harness.records.result import SolveResult
from solvemeter.harness.spool import events as e
from solvemeter.harness.spool.directory import SAMPLES
from solvemeter.harness.storage.run_file import TABLES, read_saved_run

from support.commands import FIXTURES
from support.spools import assembled, dead_spool, ns, rank, sample

COMMAND, SESSION = CommandConfig(command=("app",)), ProgramConfig(command=(), parameters={})
SOLVE = RunConfig(size=1000, output="run.h5", checkpoint_dir="saved")
PLAN = e.Planned(0, SolveResult(solver="lu", status="planned", size=1000, nrhs=1, compute_ranks=1))
GIGAFLOP = (2 / 3 * 1000**3 + 1.5 * 1000**2) / 1e9
TERM = e.Signalled("SIGTERM")


def passed(seconds, repetition=0, attempt=0):
    return e.Solved(seconds, attempt, repetition, "passed", None, {"residual": 0.5})


def phases_of(run):
    phases = run.tables["phases"]
    return list(zip(phases["phase"], phases["start_seconds"].round(6), strict=True))


@pytest.mark.parametrize(
    ("happenings", "status", "exit_code", "seconds"),
    [
        ([e.Exited(5, 0, True)], "completed", 0, 4),
        ([e.Exited(5, 3, True)], "failed", 3, 4),
        ([TERM, e.Exited(5, 143, True)], "interrupted", 143, 4),
        ([TERM, e.Exited(5, 0, True)], "interrupted", 0, 4),
        ([e.Exited(5, 0, True), TERM], "interrupted", 0, 4),
        ([e.Exited(5, 0, False), e.HostLost("b")], "interrupted", 0, 4),
        ([TERM], "interrupted", None, 19),
        ([], "interrupted", None, 19),
    ],
)
def test_how_a_command_ended(happenings, status, exit_code, seconds):
    sample(spool := dead_spool(COMMAND, e.Launched(1), *happenings), "a", 20)
    result = assembled(spool).result
    assert (result.status, result.exit_code) == (status, exit_code)
    assert [result.seconds, result.energy_joules] == pytest.approx([seconds, 100 * seconds])
    assert result.energy_complete is (e.HostLost("b") not in happenings)
    assert not spool.folder.exists()


@pytest.mark.parametrize(
    ("ends", "seconds", "joules", "is_complete"),
    [
        ((10, 10, 10), 10, 6000, True),
        ((10.2, 10, 10.1), 10, 6000, True),
        ((10, 4, 10), 10, 4800, False),
        ((3, 4, 10), 10, 4100, False),
    ],
)
def test_a_killed_job_ends_where_its_living_nodes_were_last_sampled(
    ends, seconds, joules, is_complete
):
    spool = dead_spool(COMMAND, e.Launched(0))
    for node, end_seconds in zip("abc", ends, strict=True):
        sample(spool, node, end_seconds)
    result = assembled(spool).result
    assert [result.seconds, result.energy_joules] == pytest.approx([seconds, joules])
    assert result.energy_complete is is_complete


@pytest.mark.parametrize(
    ("shares", "joules", "is_complete"), [((0.5, 2), 250, True), ((0.5, 0), 50, False)]
)
def test_an_estimate_is_of_the_jobs_own_cpu_time_on_fully_busy_nodes(shares, joules, is_complete):
    spool = dead_spool(COMMAND, e.Launched(0), e.Exited(10, 0, False))
    for node, share in zip("ab", shares, strict=True):
        sample(spool, node, 10, metered=False, job_cpu_share=share)
    result = assembled(spool).result
    assert (result.energy_joules, result.energy_complete) == (pytest.approx(joules), is_complete)
    assert result.node_shared is True


@pytest.mark.parametrize("ending", [[], [TERM, e.Ended(8, "interrupted")]])
def test_an_interrupted_solve_keeps_the_repetitions_that_finished(ending):
    phases = [(1, "generate", 0), (2, "solve", 0), (3, "generate", 1), (4, "solve", 1)]
    phases += [(7, "generate", 2), (7.5, "solve", 2)]
    spool = dead_spool(SOLVE, PLAN, *rank(0, "a", phases), passed(3), passed(7, 1), *ending)
    sample(spool, "a", 8)
    run = assembled(spool)
    assert (run.solve.status, run.solve.repetitions, run.solve.cpu_seconds) == (
        "interrupted",
        2,
        None,
    )
    assert run.tables["repetitions"]["solve_energy_joules"] == pytest.approx([100, 300])
    assert [run.solve.gflops, run.solve.energy_joules] == pytest.approx([GIGAFLOP / 2, 700])
    assert run.solve.parallel_efficiency is None


@pytest.mark.parametrize(("solved_seconds", "end_seconds"), [(20.1, 20.1), (20.3, 20)])
def test_a_repetition_after_the_last_sample_never_makes_the_energy_partial(
    solved_seconds, end_seconds
):
    phases = [(1, "solve", 0), (3, "solve", 1)]
    spool = dead_spool(SOLVE, PLAN, *rank(0, "a", phases), passed(3), passed(solved_seconds, 1))
    sample(spool, "a", 20)
    result = assembled(spool).result
    assert (result.seconds, result.energy_complete) == (pytest.approx(end_seconds - 1), True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ([e.Ended(3, "passed", is_verdict=True), TERM], "passed"),
        ([e.Ended(2.5, "interrupted"), e.Ended(3, "passed", is_verdict=True)], "passed"),
        ([e.Ended(3, "unrecoverable", "the ranks ended"), TERM], "interrupted"),
        ([e.Ended(3, "failed", "first"), e.Ended(4, "interrupted", "then SIGTERM")], "failed"),
        ([e.Ended(3, "unrecoverable", is_verdict=True), e.Restarted(3, "a loss")], "interrupted"),
    ],
)
def test_only_a_verdict_of_the_last_attempt_outlasts_a_signal(ending, status):
    ranks = rank(0, "a", [(1, "solve")], 3)
    sample(spool := dead_spool(SOLVE, PLAN, *ranks, passed(3), *ending), "a", 5)
    assert assembled(spool).result.status == status


@pytest.mark.parametrize(
    ("first_attempt", "phases", "solve_seconds"),
    [
        ([], [("restart", 0.5)], 67.5),
        (
            [(2, "generate"), (3, "solve")],
            [("startup", 0.5), ("generate", 2), ("solve", 3), ("restart", 62)],
            65,
        ),
    ],
)
def test_every_attempt_is_in_the_time_and_the_energy(first_attempt, phases, solve_seconds):
    happenings = [
        PLAN,
        e.AttemptBegan(0.5),
        *(rank(0, "b", first_attempt) if first_attempt else ()),
    ]
    happenings += [e.Restarted(62, "b was lost"), e.HostLost("b"), e.AttemptBegan(63)]
    happenings += rank(0, "a", [(64, "generate"), (65, "solve")], 69, attempt=1)
    verdict = e.Ended(69, "passed", attempt=1, is_verdict=True)
    spool = dead_spool(SOLVE, *happenings, passed(69, attempt=1), verdict)
    sample(spool, "a", 70)
    sample(spool, "b", 10)
    run = assembled(spool)
    assert phases_of(run) == [*phases, ("generate", 64), ("solve", 65)]
    assert (run.solve.seconds, run.solve.solve_seconds) == pytest.approx((68.5, solve_seconds))
    assert run.solve.energy_joules == pytest.approx(100 * 68.5 + 200 * 9.5)
    assert (run.solve.restarts, run.solve.energy_complete) == (1, False)
    assert run.tables["ranks"]["node"].tolist() == ["a"]


@pytest.mark.parametrize("loss", [[e.HostLost("b")], []])
@pytest.mark.parametrize("last_sample_seconds", [0, 0.3])
@pytest.mark.parametrize(("metered", "joules"), [(True, 850), (False, 50)])
def test_a_host_that_is_lost_as_its_sampling_begins_takes_only_its_own_energy(
    metered, joules, last_sample_seconds, loss
):
    happenings = [PLAN, e.AttemptBegan(0.5), e.Restarted(2, "b was lost"), *loss]
    happenings += rank(0, "a", [(4, "generate"), (5, "solve")], 9, attempt=1)
    verdict = e.Ended(9, "passed", attempt=1, is_verdict=True)
    spool = dead_spool(SOLVE, *happenings, passed(9, attempt=1), verdict)
    sample(spool, "a", 10, metered)
    sample(spool, "b", last_sample_seconds, metered)
    result = assembled(spool).result
    assert result.energy_joules == pytest.approx(joules)
    assert (result.energy_measured, result.energy_complete) == (metered, False)


def test_a_solve_inside_measure_has_the_whole_jobs_energy_and_its_own_too():
    ranks = rank(0, "a", [(3, "generate"), (4, "solve")], 6)
    verdict = e.Ended(6, "passed", is_verdict=True)
    spool = dead_spool(SOLVE, e.Launched(1), PLAN, *ranks, passed(6), verdict, e.Exited(7, 0, True))
    sample(spool, "a", 8)
    run = assembled(spool)
    assert phases_of(run) == [("startup", 1), ("generate", 3), ("solve", 4), ("shutdown", 6)]
    assert [run.solve.energy_joules, run.solve.solve_energy_joules] == pytest.approx([600, 200])
    assert run.tables["phases"]["energy_joules"][-1] == pytest.approx(100)


def test_a_solves_estimate_inside_measure_leaves_out_its_launchers():
    ranks = rank(0, "a", [(3, "generate"), (4, "solve")], 6)
    verdict = e.Ended(6, "passed", is_verdict=True)
    spool = dead_spool(SOLVE, e.Launched(1), PLAN, *ranks, passed(6), verdict, e.Exited(7, 0, True))
    sample(spool, "a", 8, metered=False, job_cpu_share=3.9)
    result = (run := assembled(spool)).result
    assert result.energy_joules == pytest.approx(10 * result.cpu_seconds) == 30
    assert (result.energy_complete, result.node_shared) == (True, False)
    *counted, shutdown = run.tables["phases"]["energy_joules"]
    assert sum(counted) == pytest.approx(30) and math.isnan(shutdown)
    assert list(run.tables["energy"]["phase"]) == ["startup", "generate", "solve"]


@pytest.mark.parametrize(
    ("ends", "status"),
    [([None, None], "interrupted"), ([5, None], "completed"), ([5, 5], "completed")],
)
def test_a_trace_whose_launcher_returns_0_after_killing_its_ranks(ends, status):
    spool = dead_spool(TracedCommandConfig(command=("app",)), e.Launched(0), e.Exited(6, 0, True))
    for number, end_seconds in enumerate(ends):
        joined, *others = rank(number, "a", [(1, "main")], end_seconds, ranks=2)
        for event in (joined, e.Started(joined.process, joined.time_ns, 0), *others):
            spool.record(event)
    assert assembled(spool).result.status == status


@pytest.mark.parametrize(
    ("closed_elsewhere", "inner"), [([], "phase 1 (halo)"), (["halo"], "halo")]
)
def test_a_trace_that_is_killed_in_named_phases_keeps_their_names(closed_elsewhere, inner):
    spool = dead_spool(TracedCommandConfig(command=("app",)), e.Launched(0))
    calls = [(1, "solve"), (1, "halo")], [(-1, name) for name in closed_elsewhere]
    for number, of_rank in enumerate(calls):
        joined, seated, *_ = rank(number, "a", [(1, "main")], ranks=2)
        controls = (e.Control(joined.process, ns(at), 0, *c) for at, c in enumerate(of_rank, 2))
        for event in (joined, seated, e.Started(joined.process, joined.time_ns, 0), *controls):
            spool.record(event)
    sample(spool, "a", 5)
    assert phases_of(assembled(spool))[1:] == [("main", 1), ("phase 1 (solve)", 2), (inner, 3)]


def test_a_node_that_left_no_record_at_all_makes_the_energy_partial():
    spool = dead_spool(SESSION, e.Spread(["a", "b"]), *rank(0, "a", [(1, "work")], ranks=2))
    sample(spool, "a", 5)
    result = assembled(spool).result
    assert (result.energy_complete, result.mean_power_watts) == (False, None)
    assert "b: the samples were lost, so the energy is missing" in result.notes


@pytest.mark.parametrize(
    ("end_seconds", "readings", "joules", "is_complete"),
    [
        # Each reading has its time, and the CPU seconds of the job, unseen, and of the ranks.
        (5, [(0.9, 7, 0, 7), (3, 10, 0, 9), (5.1, 12, 0.4, 11)], [30, 20], True),
        (5, [(0.9, 7, 0, 7), (3, 10, 0, 9), (5.1, 12, 0.7, 11)], [30, 20], False),
        (5, [(0.9, 7, 0, 7), (3, 10, 0, 9), (4.5, 11.5, 0, 10.5)], [30, 20], False),
        (None, [(1, 7, 0, 7), (5, 11.5, 0, 11.5)], [20, 25], False),
    ],
    ids=["child", "short orphans", "agent killed", "rank killed"],
)
def test_a_sessions_estimate_by_phase(end_seconds, readings, joules, is_complete):
    spool = dead_spool(SESSION, *rank(0, "a", [(1, "first"), (3, "second")], end_seconds))
    sensors = [Sensor(name, "CPU time") for name in ("cpu", "unseen", "ranks")]
    lines = (sample_line("job", ns(seconds), values) for seconds, *values in readings)
    spool.journal("a", SAMPLES).waiting += [*sensor_lines("job", sensors), *lines]
    run = assembled(spool)
    assert run.tables["phases"]["energy_joules"] == pytest.approx(joules)
    assert run.result.energy_complete is is_complete


def test_a_session_that_fails_before_its_first_slow_sample_keeps_its_time():
    spool = dead_spool(SESSION, *rank(0, "a", [(0.1, "work")]), e.Ended(0.6, "failed"))
    sample(spool, "a", 0, metered=False)
    assert assembled(spool).result.seconds == pytest.approx(0.5)


def test_the_phases_follow_the_rank_that_leads_after_the_first_has_died():
    first = rank(0, "a", [(1, "solve")], ranks=2)
    second = list(rank(1, "b", [(1.1, "solve"), (3, "recover"), (4, "solve")], 6, ranks=2))
    leads = e.Leads("1-0", second[3].time_ns)
    spool = dead_spool(SOLVE, PLAN, *first, *second, leads, e.Ended(6, "passed", is_verdict=True))
    sample(spool, "a", 6)
    assert phases_of(assembled(spool)) == [("solve", 1), ("recover", 3), ("solve", 4)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.floats(0, 1), st.floats(0, 1))
def test_wherever_the_journals_are_cut_the_energy_is_true_up_to_the_last_sample(events, samples):
    ranks = rank(0, "a", [(1, "read"), (2, "work"), (30, "write")], 40)
    spool = dead_spool(SESSION, *ranks, e.Ended(40, "completed"), force=True)
    sample(spool, "a", 41)
    spool.close()
    for name, share in (("_owner.events", events), ("a.samples", samples)):
        content = (spool.folder / name).read_bytes()
        first_line = content.index(b"\n", 1)
        (spool.folder / name).write_bytes(content[: max(first_line, int(share * len(content)))])
    run = read_saved_run(recover(Path("run.h5")), TABLES)
    sampled = run.tables["samples"].get("time_seconds", [0])
    if run.result.energy_measured:
        assert run.result.energy_joules == pytest.approx(100 * (min(max(sampled), 40) - 1), abs=11)
    assert run.result.status == "interrupted" or run.result.seconds == pytest.approx(39)


def test_damaged_lines_are_counted_in_a_note():
    sample(spool := dead_spool(COMMAND, e.Launched(0)), "a", 1)
    for journal in spool.journals.values():
        journal.waiting += ["\udcff]", "7", e.Noted("whole").line()]
    assert "the spool is damaged, and 4 of its lines" in assembled(spool).result.notes[-1]


@pytest.mark.parametrize("kind", ["solve", "traced"])
def test_a_spool_of_format_1_is_recovered(kind):
    shutil.copytree(
        FIXTURES / f"spool-v1-{kind}", "run.h5.spool-0123abcd", copy_function=shutil.copy
    )
    run = read_saved_run(recover(Path("run.h5"), has_ended=True), TABLES)
    assert (run.kind, run.result.status) == (kind, "interrupted")
    assert run.result.energy_joules == pytest.approx(100 * run.result.seconds)
    assert set(run.tables["bursts"]["rank"]) == {0, 1}
    assert "MPI_Barrier" in run.tables["bursts"]["call"]
    assert kind == "traced" or run.solve.repetitions >= 2


def test_a_stored_spool_keeps_its_messages_and_samples():
    """It has the ten steps of a chain of two ranks, from benchmarks/figures/programs/waits.c."""
    shutil.copytree(FIXTURES / "spool-v1-messages", "run.h5.spool-0123abcd")
    tables = read_saved_run(recover(Path("run.h5"), has_ended=True), TABLES).tables
    calls, messages = tables["bursts"]["call"], tables["messages"]
    assert calls[messages["send_burst"]].tolist() == ["MPI_Send"] * 10
    assert calls[messages["receive_burst"]].tolist() == ["MPI_Recv"] * 10
    assert tables["collectives"]["call"].tolist() == ["MPI_Allreduce"] * 20
    assert "/tmp/job/app" in tables["sites"]["library"][tables["code_samples"]["site"]]


@pytest.mark.parametrize(
    ("header", "cause"), [('{"format_version": 2}', "from a newer"), ("{]", "is damaged")]
)
def test_a_spool_that_cannot_be_read_is_refused_and_stays(header, cause):
    (dead_spool(COMMAND).folder / "header.json").write_text(header)
    with pytest.raises(HarnessError, match=cause):
        recover(Path("run.h5"))
    assert len(list(Path().glob("run.h5.spool-*/*"))) == 2
