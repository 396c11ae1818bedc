import gzip
import json
import re
from pathlib import Path

import pytest

from solvemeter.errors import InputError

from support.commands import refusal, result_of, shared_data, solvemeter
from support.logs import imported

SACCT = """\
JobID|JobName|User|State|Submit|Start|End|Elapsed|AllocCPUS|NodeList|ConsumedEnergyRaw
1|=cmd()|ann|COMPLETED|2024-04-20T09:00:00|2024-04-20T10:00:00|2024-04-21T11:00:00|1-01:00:00|8|n[1-2]|9000
1.batch|batch||COMPLETED|2024-04-20T10:00:00|2024-04-20T10:00:00|2024-04-21T11:00:00|1-01:00:00|4|n1|4000
2|b|bob|CANCELLED by 7|2024-04-20T09:00:00|2024-04-20T12:00:00|2024-04-20T12:10:00|10:00|4|n2|0
3|c|ann|RUNNING|2024-04-22T09:00:00|2024-04-22T09:00:00|Unknown|05:00|4|n3|700
4|d|ann|TIMEOUT|2024-04-19T09:00:00|2024-04-19T09:00:00|2024-04-19T09:01:40|01:40|4|n3|20000
"""
QSTAT = """\
Job Id: 7.server
    Job_Name = a long
\t name
    Job_Owner = ann@login
    job_state = F
    Variable_List = A=one
two
    ctime = Sat Apr 20 09:00:00 2024
    Exit_status = 0
    resources_used.energy = 0.5
    Resource_List.place = scatter:exclhost
"""


def test_sacct_steps_are_not_added_and_unknown_energy_is_not_zero():
    jobs, _ = imported("sacct", SACCT, time_zone="Europe/Rome")
    assert jobs.select("status", "runtime_seconds", "energy_joules", "flags").rows() == [
        ("completed", 90000, 9000, "shared-node"),
        ("cancelled", 600, None, "shared-node"),
        ("running", 300, None, "energy-not-final"),
        ("timeout", 100, 20000, None),
    ]
    assert jobs["start_unix_seconds"][0] == 1713600000


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(SACCT.encode()),
        SACCT.encode("utf-16"),
        "\ufeffMy jobs\n\n" + SACCT.replace("\n", "\r\n\r\n"),
        SACCT.replace("|", ";").replace("JobID", "JOBID"),
        SACCT.replace("\n", "|\n"),
        re.sub(r"(\d{4})-(\d\d)-(\d\d)T", r"\3/\2/\1 ", SACCT),
    ],
    ids=["gzip", "utf-16", "windows", "semicolons", "sacct -p", "day first"],
)
def test_a_log_as_people_save_it(saved):
    assert imported("sacct", saved)[0].equals(imported("sacct", SACCT)[0])


def test_a_thousands_separator_is_not_taken_for_a_decimal_point():
    with pytest.raises(InputError, match="line 2"):
        imported("sacct", SACCT.replace("|9000", "|9.000"))


def test_ambiguous_dates_are_asked_about():
    log = "JobID|Start\n1|03/04/2024 00:00:00\n"
    with pytest.raises(InputError, match="--date-order"):
        imported("sacct", log)
    assert imported("sacct", log, date_order="dmy")[0]["start_unix_seconds"][0] == 1712102400


def test_dates_in_both_orders_are_asked_about():
    log = "JobID|Start\n1|13/04/2024 00:00:00\n2|04/14/2024 00:00:00\n3|03/04/2024 00:00:00\n"
    with pytest.raises(InputError, match="--date-order"):
        imported("sacct", log, skip_malformed=True)


def test_a_malformed_line_is_named_or_on_request_counted():
    Path("log.txt").write_text(SACCT.replace("|10:00|", "|soon|"))
    assert "log.txt, line 4: 'soon' is not a duration" in refusal("import sacct log.txt -o a.h5")
    about = result_of("import sacct log.txt -o a.h5 --skip-malformed")
    assert about["jobs"] == 3
    assert any(note.startswith("malformed lines, skipped: 1") for note in about["notes"])


@pytest.mark.parametrize(
    ("file_format", "if_empty", "if_words"),
    [
        ("pbs", "found no PBS jobs", "has no PBS jobs"),
        ("sacct", "no header with JobID", "no header with JobID"),
        ("lsf", "not an LSF job report", "not an LSF job report"),
        ("netbatch", "found no Netbatch jobs", "found no Netbatch jobs"),
        ("swf", "found no job lines", "line 1: the line has 1 columns"),
    ],
)
def test_what_is_no_log_is_refused_with_the_cause(file_format, if_empty, if_words):
    causes = {b"": if_empty, b"hello\n": if_words, b"PK\3\4\x14\0\0\0": "is not text"}
    for content, cause in (causes | {gzip.compress(b"1" * 999)[:-9]: "truncated"}).items():
        with pytest.raises(InputError, match=cause):
            imported(file_format, content)
    assert not Path("jobs.h5").exists()


def test_a_node_list_is_expanded_within_a_limit():
    assert imported("sacct", "JobID|NodeList\n1|r[1-2]n[09-10]\n")[0]["hosts"][0] == (
        "r1n09,r1n10,r2n09,r2n10"
    )
    for nodes in ("n[1-999999999]", "a[1-999]b[1-999]"):
        with pytest.raises(InputError, match="more than 200,000 nodes"):
            imported("sacct", f"JobID|NodeList\n1|{nodes}\n")


def test_qstat_as_text_and_as_json():
    job = {"Job_Name": "a long name", "Job_Owner": "ann@login", "job_state": "F", "Exit_status": 0}
    job |= {"ctime": "Sat Apr 20 09:00:00 2024", "resources_used": {"energy": 0.5}}
    as_json = json.dumps(
        {"Jobs": {"7.server": job | {"Resource_List": {"place": "scatter:exclhost"}}}}
    )
    for log in (QSTAT, as_json):
        row = (
            imported("pbs", log)[0]
            .select("name", "user", "status", "energy_joules", "node_shared")
            .row(0)
        )
        assert row == ("a long name", "ann", "completed", 1.8e6, False)


def test_pbs_accounting_quotes_and_array_parents():
    record = "04/20/2024 10:00:00;E;{};jobname='a \"b\"; c=d' end=1713607200 "
    record += "Exit_status=1 resources_used.x-ncar-energy=5\n"
    jobs, _ = imported("pbs", record.format("8[].s") + record.format("8[1].s"))
    assert jobs.select("job_id", "name", "status", "energy_joules").rows() == [
        ("8[1].s", 'a "b"; c=d', "failed", 5)
    ]


def test_lsf_reports_with_their_jobs_own_output():
    report = """Subject: Job {}: <a> in cluster <c> Exited
Job was executed on host(s) <4*n1>, in queue <q>, as user <ann> in cluster <c>
                            <2*n2>
Started at Sat Apr 20 10:00:00 2024
TERM_RUNLIMIT: job killed after reaching LSF run time limit.
Exited with exit code 140.
    Max Memory :                                 -
    Run time :                                   60 sec.
The output (if any) follows:
    CPU time : 5 sec.
"""
    jobs, _ = imported("lsf", report.format(1) + report.format(2))
    assert (
        jobs.select("status", "exit_code", "processors", "runtime_seconds").rows()
        == [("timeout", 140, 6, 60)] * 2
    )
    assert not {"cpu_seconds", "peak_memory_bytes"} & set(jobs.columns)


@pytest.mark.parametrize(
    ("file_format", "name", "count", "one_job"),
    [
        (
            "pbs",
            "pbs/casper-accounting.log",
            5,
            {"runtime_seconds": 2007, "cpu_seconds": 16, "peak_memory_bytes": 753360 * 1024},
        ),
        ("pbs", "pbs/qstat-f-pbspro.txt", 6, {"status": "queued"}),
        (
            "pbs",
            "pbs/derecho-qstat-energy.txt",
            1,
            {"job_id": "4238938", "energy_joules": 2527, "memory_energy_joules": 1131},
        ),
        (
            "pbs",
            "pbs/derecho-qhist-long.txt",
            1,
            {"energy_joules": 5787, "gpu3_energy_joules": 612},
        ),
        ("pbs", "pbs/derecho-qhist-table.txt", 5, {"energy_joules": 3336310504}),
        ("sacct", "sacct/archer2-steps.txt", 1, {"energy_joules": 4.58e6, "runtime_seconds": 8388}),
    ],
)
def test_real_captures(file_format, name, count, one_job):
    jobs, _ = imported(file_format, shared_data(f"meters/{name}"))
    assert len(jobs) == count
    assert any(job.items() >= one_job.items() for job in jobs.to_dicts())


def test_history_filters_sorts_and_totals():
    imported("sacct", SACCT)
    chosen = result_of("history jobs.h5 -u ann -s energy-node -c job_id --totals --overhead 1.5")
    assert [job["job_id"] for job in chosen["jobs"]] == ["4", "1", "3"]
    sums = {"measured_energy_joules": 29000, "facility_overhead_estimate_joules": 14500}
    assert (
        chosen["totals"].items()
        >= (sums | {"estimated_energy_joules": None, "jobs_without_energy": 1}).items()
    )
    period = "history jobs.h5 -p 20240420-20240421 --timezone UTC --status completed,timeout"
    assert [job["job_id"] for job in result_of(period)] == ["1"]
    assert re.search(
        r"energy_joules +9000\n(.*\n)*energy_note +shared node",
        solvemeter("history jobs.h5 -j 1 -l").stdout,
    )
    assert "'=cmd()" in solvemeter("history jobs.h5 --format csv").stdout
    assert "did you mean energy_joules" in refusal("history jobs.h5 -s enrgy_joules")
