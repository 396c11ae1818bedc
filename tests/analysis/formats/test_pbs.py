"""The logs of PBS and Torque as sites have them."""

import time

import pytest

from support.logs import account, imported, rows_of

T = 1_708_333_200  # 19 February 2024, 09:00 UTC.


def record(kind, seconds, attributes, job_id="1.s"):
    stamp = time.strftime("%m/%d/%Y %H:%M:%S", time.gmtime(T + seconds))
    return f"{stamp};{kind};{job_id};{attributes}\n"


def qstat(**attributes):
    lines = (f"    {name.replace('__', '.')} = {value}\n" for name, value in attributes.items())
    return "Job Id: 1.s\n" + "".join(lines)


def as_json(attributes):
    return '{\n "Jobs":{\n  "1.s":{\n' + attributes + ',\n   "job_state":"Q"\n  }\n }\n}\n'


@pytest.mark.parametrize(
    ("written", "name"),
    [
        *(
            (bare, bare)
            for bare in [
                "0815",
                ".5",
                "5.",
                "-00.1",
                "1e5",
                "+3",
                "0x1F",
                "nan",
                "-inf",
                "Infinity",
            ]
        ),
        ("", None),
        (r'"a\,b"', r"a\,b"),
        (r'"dir\"', "dir\\"),
        (r'"a\\b\"c\u00e9"', 'a\\b"cé'),
        ('"say "so" twice"', 'say "so" twice'),
        (r'"x\":007,y:.5}"', 'x":007,y:.5}'),
    ],
)
def test_json_as_qstat_writes_it(written, name):
    jobs, _ = imported("pbs", as_json(f'   "Job_Name":{written}') * 2)
    assert rows_of(jobs, "name status") == [(name, "queued")]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("exec_host=a/0-7+b/0-3,8-11 Resource_List.nodes=2:ppn=8", (16, 16, 2)),
        ("exec_host=a/0+a/1+a/2 Resource_List.nodes=3 Resource_List.nodect=3", (3, 3, 1)),
        ("total_execution_slots=9 Resource_List.nodes=2:ppn=4:fat+n7#excl", (9, 9, None)),
        ("exec_host=a/0-3 Resource_List.ncpus=1 Resource_List.nodes=1:ppn=4", (4, 4, 1)),
        ("exec_host=a/0-1+b/5 Resource_List.procs=3", (3, 3, 2)),
        ("exec_host=a/1*8+b/0*8 Resource_List.select=2:ncpus=8:mpiprocs=4", (16, 16, 2)),
    ],
)
def test_processors_and_nodes(attributes, expected):
    jobs, _ = imported("pbs", record("E", 9, f"end={T + 9} Exit_status=0 {attributes}"))
    assert rows_of(jobs, "processors requested_processors nodes") == [expected]


@pytest.mark.parametrize(
    ("exit_status", "used", "status"),
    [
        *((code, "01:00:25", "timeout") for code in (-11, -29, 271, 265, 143)),
        (0, "01:00:25", "completed"),
        (1, "01:00:25", "failed"),
        (-27, "01:00:25", "failed"),
        (271, "00:05:00", "cancelled"),
        (265, "00:05:00", "failed"),
        (-11, "00:05:00", "failed"),
    ],
)
def test_a_job_that_is_killed_after_all_its_wall_time_timed_out(exit_status, used, status):
    facts = {"Exit_status": exit_status, "resources_used__walltime": used}
    facts["Resource_List__walltime"] = "01:00:00"
    pairs = " ".join(f"{name.replace('__', '.')}={value}" for name, value in facts.items())
    for log in (qstat(job_state="F", **facts), record("E", 9, f"end={T + 9} {pairs}")):
        assert imported("pbs", log)[0]["status"].to_list() == [status]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"job_state": "C", "start_time": T + 60, "comp_time": T + 99}, (60, T + 99, None)),
        ({"stime": T + 60, "resources_used__walltime": "00:00:30"}, (60, T + 90, "end-estimated")),
        ({"history_timestamp": T + 5}, (None, T + 5, None)),
        ({"job_state": "R", "stime": T, "resources_used__walltime": "00:00:30"}, (0, None, None)),
    ],
)
def test_when_a_job_ended(attributes, expected):
    jobs, _ = imported("pbs", qstat(**{"job_state": "F", "ctime": T} | attributes))
    assert rows_of(jobs, "wait_seconds end_unix_seconds flags") == [expected]


@pytest.mark.parametrize("kind", "DA")
def test_a_job_deleted_in_the_queue_keeps_what_was_said_at_its_submission(kind):
    asked = f"user=u jobname=heat ctime={T} Resource_List.ncpus=16 Resource_List.walltime=02:00:00"
    submitted = record("Q", 0, f"queue=route {asked}") + record("Q", 1, f"queue=work {asked}")
    deleted = record(kind, 86400, "requestor=root@login") + record("L", 86400, "hour:0", "license")
    for logs in ((submitted, deleted), (deleted, submitted)):
        jobs, _ = imported("pbs", *logs)
        assert rows_of(jobs, "status user name queue requested_processors requested_seconds") == [
            ("cancelled", "u", "heat", "work", 16, 7200)
        ]
        times = "submit_unix_seconds end_unix_seconds runtime_seconds"
        assert (rows_of(jobs, times), account()) == ([(T, T + 86400, None)], (4, 1, 2, 1))
    jobs, notes = imported("pbs", *logs, time_zone="Europe/Rome")
    assert rows_of(jobs, times) == [(T, T + 86400, None)]
    assert "the log's clock is -1.0 h" in notes[0]


def test_a_deletion_has_its_true_time_on_both_sides_of_a_clock_change_in_the_wrong_zone():
    starts = [season * 180 * 86400 + job * 600 for season in (0, 1) for job in range(4)]
    log = "".join(
        record("Q", start, f"ctime={T + start}", f"{start}.s")
        + record("D", start + 60, "requestor=u@login", f"{start}.s")
        for start in starts
    )
    jobs, _ = imported("pbs", log, time_zone="America/Denver")
    assert jobs["end_unix_seconds"].to_list() == [T + start + 60 for start in starts]


def test_torques_bare_records_and_an_id_that_is_used_again():
    later = 10**7
    ran = f"user=v ctime={T + later} start={T + later + 5}"
    log = record("Q", 0, "queue=old") + record("D", 60, "requestor=u@login")
    log += record("Q", later, "queue=new") + record("S", later + 5, ran)
    log += record("D", later + 9, "requestor=v@login")
    log += record("E", later + 9, f"{ran} end={T + later + 9} Exit_status=265")
    assert rows_of(imported("pbs", log)[0], "status queue user submit_unix_seconds") == [
        ("cancelled", "old", None, T),
        ("cancelled", "new", "v", T + later),
    ]


def test_a_rerun_is_a_row_of_its_own_and_a_failed_start_is_not():
    def run(kind, start, more=""):
        return record(kind, start + 1, f"ctime={T} start={T + start} {more}")

    log = run("S", 10) + run("R", 10, f"end={T + 11} Exit_status=-3") + run("S", 20) + run("S", 30)
    assert rows_of(imported("pbs", log)[0], "status wait_seconds") == [
        ("requeued", 10),
        ("running", 30),
    ]
    log += run("E", 30, f"end={T + 31} Exit_status=0 resources_used.energy_used=70")
    jobs, notes = imported("pbs", log)
    assert rows_of(jobs, "status energy_joules") == [("requeued", None), ("completed", None)]
    assert "energy_used, left out as it has no unit: 1 (1.s)" in notes[0]
