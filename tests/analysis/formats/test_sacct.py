"""sacct's output as sites have it."""

from itertools import permutations

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solvemeter.errors import InputError

from support.commands import result_of, solvemeter
from support.logs import account, imported, rows_of

HEADER = "JobID|User|State|Submit|Start|End|Elapsed|NodeList|ConsumedEnergyRaw\n"
T = 1_714_000_000


def dump(*jobs):
    """A job is its id, state, and its submit, start and end in seconds from T."""
    lines = []
    for job_id, state, *times in jobs:
        moments = [str(T + time) for time in times] + ["Unknown"] * (3 - len(times))
        elapsed = times[2] - times[1] if times[2:] else 50 * (len(times) - 1)
        lines.append("|".join([job_id, "u", state, *moments, str(elapsed), "n1", f"{elapsed}0"]))
    return HEADER + "".join(f"{line}\n" for line in lines)


@pytest.mark.slow
def test_a_job_in_several_dumps_is_there_once_in_any_order():
    dumps = [
        dump(("1", "PENDING", 0)),
        dump(("1", "RUNNING", 0, 100)),
        dump(("1", "COMPLETED", 0, 100, 400)),
        f"JobID|Submit|State|JobName|ConsumedEnergy\n1|{T}|COMPLETED|heat|3.01K\n",
    ]
    for order in permutations(dumps):
        jobs, _ = imported("sacct", *order)
        columns = "name status runtime_seconds energy_joules flags"
        assert rows_of(jobs, columns) == [("heat", "completed", 300, 3000, None)]
        assert account() == (4, 1, 3, 0)
    assert len(imported("sacct", "".join(dumps))[0]) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("7", "COMPLETED", 0, 10, 20), ("7", "COMPLETED", 900, 910, 920)),
        (("7", "REQUEUED", 0, 10, 20), ("7", "COMPLETED", 20, 30, 40)),
        (("7", "NODE_FAIL", 0, 10, 20), ("7", "RUNNING", 0, 30)),
        (("7", "RESIZING", 0, 10, 20), ("7", "COMPLETED", 20, 20, 40)),
    ],
    ids=["id used again", "requeued", "run again", "resized"],
)
def test_other_jobs_and_runs_with_one_id_stay_apart_and_are_named(first, second):
    jobs, notes = imported("sacct", dump(first), dump(first, second))
    assert (len(jobs), jobs["energy_joules"][0], account()) == (2, 100, (3, 2, 1, 0))
    assert notes[-1].endswith("was run again: 1 (7)")


def test_clusters_have_their_own_ids_and_nodes():
    line = f"|1|COMPLETED|{T}|{T + 9}|n1\n"
    jobs, _ = imported("sacct", f"Cluster|JobID|State|Start|End|NodeList\na{line}b{line}")
    assert rows_of(jobs, "cluster flags") == [("a", None), ("b", None)]


def test_without_times_a_job_is_known_by_its_id_and_user():
    header = "JobID|User|State|Elapsed\n"
    jobs, _ = imported(
        "sacct", f"{header}1|u|RUNNING|5\n2|u|FAILED|1\n", f"{header}1|u|TIMEOUT|9\n2|v|FAILED|1\n"
    )
    assert rows_of(jobs, "job_id status") == [("1", "timeout"), ("2", "failed"), ("2", "failed")]


def test_the_slices_of_truncated_dumps_are_joined():
    slices = [("1", "RUNNING", 0, 10, 100), ("1", "RUNNING", 0, 100, 200)]
    jobs, _ = imported("sacct", dump(("1", "COMPLETED", 0, 200, 250)), dump(*slices))
    assert rows_of(jobs, "wait_seconds runtime_seconds end_unix_seconds") == [(10, 240, T + 250)]


def test_an_arrays_waiting_tasks_are_not_counted_again():
    later = dump(("5_1", "FAILED", 0, 1, 2), ("5_[2-3]", "PENDING", 0))
    jobs, _ = imported(
        "sacct", dump(("5_[1-3%2]", "PENDING", 0), ("6_[1,3,...]", "PENDING", 0)), later
    )
    assert jobs["job_id"].to_list() == ["6_[1,3,...]", "5_1", "5_[2-3]"]


def test_a_job_last_seen_running_does_not_share_its_node_for_ever():
    jobs, _ = imported("sacct", dump(("1", "RUNNING", 0, 0)), dump(("2", "FAILED", 0, 900, 990)))
    assert "node_shared" not in jobs.columns


@pytest.mark.parametrize(
    ("columns", "values", "expected"),
    [
        ("AllocTRES", "billing=9,cpu=32,energy=2520,mem=64G,node=2", (32, 2, 2520, None, None)),
        ("ReqTRES", "cpu=4,gres/gpu=1,mem=1.5G,node=1", (None, None, None, 4, 1.5 * 2**30)),
        ("AllocTRES|ConsumedEnergy", "cpu=1,energy=2524|2.52K", (1, None, 2524, None, None)),
        ("AllocTRES", "cpu=1,energy=18446744073709551614", (1, None, None, None, None)),
        ("AllocTRES", "node=2,cpu=3+", (None, 2, None, None, None)),
        ("AllocCPUS|NNodes|ReqMem", "2K|2|4Gn", (2048, 2, None, None, 2**33)),
        ("AllocCPUS|ReqCPUS|ReqMem", "8|4|1Mc", (8, None, None, 4, 2**22)),
        ("ReqMem", "0?", (None,) * 5),
    ],
)
def test_resources_in_each_of_their_columns(columns, values, expected):
    jobs, _ = imported("sacct", f"JobID|State|{columns}\n1|COMPLETED|{values}\n")
    names = "processors nodes energy_joules requested_processors requested_memory_bytes"
    assert rows_of(jobs, names) == [expected]


@pytest.mark.parametrize(
    ("state", "exit_code", "expected"),
    [
        ("FAILED", "0:9", ("failed", 137)),
        ("FAILED", "9:0", ("failed", 9)),
        ("CANCELLED by 7", "0:15", ("cancelled", 143)),
        ("OUT_OF_ME+", "0:125", ("failed", 253)),
        ("COMPLET+", "0:0", ("completed", 0)),
        ("DEADLINE", "1:0", ("timeout", 1)),
        ("REQUEUE_HOLD", "0:0", ("queued", None)),
        ("STAGE_OUT", "0:0", ("running", None)),
        ("NOVEL", "0:0", ("unknown", 0)),
    ],
)
def test_how_a_job_ended(state, exit_code, expected):
    jobs, notes = imported("sacct", f"JobID|State|ExitCode\n1|{state}|{exit_code}\n")
    assert rows_of(jobs, "status exit_code") == [expected]
    assert bool(notes) == (state == "NOVEL")


words = st.lists(st.sampled_from(["a", "b c", "|", "\n", "7", '"', "é"]), max_size=6).map("".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(words, st.integers(0, 3), st.sampled_from(["", "|"]))
@pytest.mark.slow
def test_a_name_may_hold_anything(middle, place, ending):
    columns = ["JobID", "State", "AllocCPUS"]
    jobs = [["1", "FAILED", "4"], ["2", "COMPLETED", "8"]]
    names = [f"x{middle}y".replace("\n", "\nz" if place else " "), "plain"]
    lines = [[*job[:place], name, *job[place:]] for job, name in zip(jobs, names, strict=True)]
    lines.insert(0, [*columns[:place], "JobName", *columns[place:]])
    found, _ = imported("sacct", "".join("|".join(line) + f"{ending}\n" for line in lines))
    assert rows_of(found, "name status processors") == [
        (names[0], "failed", 4),
        ("plain", "completed", 8),
    ]


def test_several_free_texts_are_read_where_there_is_one_reading():
    log = "JobID|JobName|State|Constraints|SubmitLine\n1|a|b|FAILED|x|y|sbatch 'a |\nb'\n"
    assert rows_of(imported("sacct", log)[0], "name status") == [("a|b", "failed")]
    with pytest.raises(InputError, match=r"line 2: jobname or comment holds a '\|', so jobname"):
        imported("sacct", "JobID|JobName|Comment|State\n1|a|b|c|FAILED\n")


def test_a_record_that_is_cut_short_does_not_swallow_the_next():
    log = "JobID|Comment|State\n1|cut\n2|two\nlines|FAILED\n3||TIMEOUT\n"
    jobs, notes = imported("sacct", log, skip_malformed=True)
    assert rows_of(jobs, "job_id status") == [("2", "failed"), ("3", "timeout")]
    assert "line 2: expected 3 fields, but found 2" in notes[-1]


@pytest.mark.parametrize("gap", ["@", "^|^", ","])
def test_any_delimiter(gap):
    log = "JobID|JobName|State|AllocTRES\n1|a,b|FAILED|cpu=2,node=1\n".replace("|", gap)
    assert rows_of(imported("sacct", log)[0], "name processors") == [("a,b", 2)]


@pytest.mark.parametrize(
    ("name", "encoding", "expected"),
    [
        ("réseau", "utf-8", "réseau"),
        ("simulación", "utf-8", "simulaci+"),
        ("計算のしごと", "utf-8", "計算の+"),
        ("réseau", "latin-1", "r\\xe9seau"),
    ],
)
def test_fixed_columns_count_bytes(name, encoding, expected):
    raw = name.encode(encoding)
    field = raw.rjust(10) if len(raw) <= 10 else raw[:9] + b"+"
    log = b"JobID    JobName  AllocCPUS \n----- ---------- ---------- \n1     %s %10d \n" % (
        field,
        32,
    )
    assert rows_of(imported("sacct", log)[0], "name processors") == [(expected, 32)]


def test_import_ends_with_an_account_of_its_input():
    log = dump(("1", "RUNNING", 0, 1), ("1", "FAILED", 0, 1, 2), ("1.0", "FAILED", 0, 1, 2))
    imported("sacct", log + "2|?\n", skip_malformed=True)
    lines = solvemeter("import sacct log -o a.h5 --skip-malformed").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[-4:]] == [
        "Input 4 records read: 1 job kept, 1 merged, 2 dropped",
        "Merged records of the same job at another stage: 1",
        "Dropped job steps, which are not added to their jobs: 1",
        "Dropped malformed: 1",
    ]
    assert result_of("show a.h5")["input"]["records"] == 4
