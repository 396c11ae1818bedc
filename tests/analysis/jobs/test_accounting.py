"""Jobs from the shares in an accounting directory, before and after they are archived."""

import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solvemeter.analysis.formats.schedulers.slurm_comments import comment_for
from solvemeter.analysis.jobs import accounting
from solvemeter.analysis.jobs.accounting import AccountingDirectory
from solvemeter.analysis.jobs.from_shares import jobs_of_shares, share_frame
from solvemeter.benchmarks.collector import collect
from solvemeter.harness.accounting.directory import publish_final, publish_running
from solvemeter.harness.accounting.shares import Share

from support.commands import FIXTURES, refusal, result_of, solvemeter, write_program

NOW = time.time()


def share(job_id="1", node="a", start=0, end=10, state="ended", **fields):
    """A share of a job of two nodes, each of which draws 100 W."""
    times = {"began_unix_seconds": start, "start_unix_seconds": start, "end_unix_seconds": end}
    usual = {"scheduler": "lsf", "user": "ada", "nodes": 2, "cores": 4.0, "energy_scope": "node"}
    usual |= {"energy_joules": 100.0 * (end - start), "energy_source": "cray"}
    usual |= {name: NOW + seconds for name, seconds in times.items()}
    return Share(job_id=job_id, node=node, state=state, **usual | fields)


CPU, GPU = {"cpu": 5.0}, {"cpu": 5.0, "gpu0": 7.0}


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        (
            [share(), share(node="b", status="failed")],
            {"energy_joules": 2000, "energy_complete": True, "status": "failed", "processors": 8},
        ),
        ([share()], {"energy_joules": 1000, "energy_complete": False, "processors": None}),
        ([share(nodes=None)], {"energy_complete": False, "mean_power_watts": None}),
        ([share(), share(node="b", energy_joules=None)], {"energy_complete": False}),
        ([share(), share(node="b", has_gaps=True)], {"energy_complete": False}),
        ([share(nodes=1, energy_joules=None)], {"energy_joules": None, "energy_measured": None}),
        ([share(nodes=1, state="cut")], {"status": "interrupted", "energy_complete": False}),
        (
            [share(state="running", status="failed")],
            {"status": "running", "end_unix_seconds": None},
        ),
        ([share(end=4), share(node="b", state="running")], {"status": "running"}),
        ([share(end=4, state="lost"), share(state="running")], {"energy_joules": 400}),
        ([share(end=4, state="running"), share()], {"energy_joules": 1000, "status": "ended"}),
        (
            [share(component_joules=CPU), share(node="b", component_joules=GPU)],
            {"cpu_energy_joules": 10, "gpu0_energy_joules": 7},
        ),
        ([share(component_joules=CPU), share(node="b")], {"cpu_energy_joules": None}),
        (
            [share(energy_share="cpu-time+cores"), share(node="b", energy_share="cores")],
            {"energy_share": "cores+cpu-time", "node_shared": True},
        ),
        ([share(), share(node="b", energy_scope="components")], {"energy_scope": "components"}),
    ],
)
def test_a_job_is_one_record_that_says_what_it_lacks(shares, expected):
    (job,) = jobs_of_shares(share_frame(shares)).to_dicts()
    assert {name: job[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shares", "runs"),
    [
        # The job runs again at once, on some other nodes or on all others.
        ([("a", 0, 10), ("b", 0, 10), ("c", 11, 15), ("a", 11, 15)], ["a,b", "a,c"]),
        ([("a", 0, 10), ("b", 0, 10), ("c", 11, 15), ("d", 11, 15)], ["a,b", "c,d"]),
        # One node's prolog is so slow that the job is over before it.
        ([("a", 0, 3), ("b", 60, 61)], ["a,b"]),
        # A node of the first run has published nothing.
        ([("a", 0, 3), ("a", 9, 15), ("b", 9, 15)], ["a", "a,b"]),
        ([("a", 0, 3), ("b", 9000, 9001)], ["a", "b"]),
    ],
)
def test_each_run_of_a_job_gets_a_record(shares, runs):
    jobs = jobs_of_shares(share_frame([share("1", *each) for each in shares]))
    statuses = ["requeued"] * (len(runs) - 1) + ["ended"]
    assert jobs.select("hosts", "status").rows() == list(zip(runs, statuses, strict=True))


def test_a_job_stays_one_record_if_its_service_restarts_after_a_step_of_the_clock():
    shares = [share(state="cut", hook_call="x"), share(start=5000, end=5001, hook_call="x")]
    assert jobs_of_shares(share_frame(shares))["energy_joules"].to_list() == [1100]


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.sampled_from("1234"), st.sampled_from("ab"), st.booleans()), max_size=8)
)
@pytest.mark.slow
def test_jobs_are_the_same_whenever_the_collector_runs(tmp_path_factory, steps):
    folder, published = tmp_path_factory.mktemp("records"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accounting, "SHARES_PER_DATASET", 2)
        for job_id, node, is_collected in steps:
            # A share is first published while its job runs, and then again as final.
            if (job_id, node) in published:
                published[job_id, node] = 1000
                publish_final(folder, node, [share(job_id, node)])
            else:
                published[job_id, node] = 400
                publish_final(folder, node, [share(job_id, node, end=4, state="running")])
            if is_collected:
                collect(folder, with_comments=True)
                assert not any(folder.glob("incoming/*"))
    jobs = AccountingDirectory(folder).read_jobs(["job_id", "energy_joules"])
    totals = {i: sum(j for (k, _), j in published.items() if k == i) for i, _ in published}
    assert sorted(jobs.rows()) == sorted(totals.items())


def test_a_collector_that_dies_before_it_deletes_counts_nothing_twice(tmp_path):
    idle = share(None, energy_joules=500.0, node_energy_joules=1500.0, end=15)
    publish_final(tmp_path, "a", [share(nodes=1), idle])
    shutil.copytree("incoming", ".kept")
    solvemeter("accounting collect .")
    shutil.copytree(".kept", "incoming", dirs_exist_ok=True)
    for _ in range(2):
        assert [job["energy_joules"] for job in result_of("history .")] == [1000]
        (node,) = result_of("accounting nodes .")
        assert [node[f"{part}energy_joules"] for part in ("", "jobs_", "idle_")] == [
            1500,
            1000,
            500,
        ]
        solvemeter("accounting collect .")


def test_the_job_of_a_node_that_falls_silent_is_interrupted(tmp_path):
    publish_running(tmp_path, "a", [share("1", "a", -1000, -900, "running")])
    publish_running(tmp_path, "b", [share("2", "b", -1000, -30, "running")])
    solvemeter("accounting collect .")
    assert [job["status"] for job in result_of("history .")] == ["running", "interrupted"]
    assert [path.name for path in Path("incoming").iterdir()] == ["b.running"]


def test_last_finds_the_users_own_job(tmp_path, monkeypatch):
    assert "SOLVEMETER_ACCOUNTING" in refusal("history --last")
    monkeypatch.setenv("SOLVEMETER_ACCOUNTING", str(tmp_path))
    monkeypatch.setenv("LOGNAME", "ada")
    assert "no job of ada" in refusal("history --last")
    others = [share("3", end=30, user="bob"), share("4", end=40, state="running")]
    publish_running(tmp_path, "a", [share("1", end=20), share("2"), *others])
    assert [job["job_id"] for job in result_of("history --last")] == ["1"]
    assert [job["job_id"] for job in result_of("history --last -u bob")] == ["3"]


def test_the_id_of_an_array_or_a_heterogeneous_job_finds_its_parts(tmp_path):
    parts = [share("3", array_task="2+1"), share("2", array_task="2+0"), share("8[1].s")]
    publish_final(tmp_path, "a", [*parts, share("9", array_task="7_1", energy_share="cores")])
    solvemeter("accounting collect .")
    for asked, found in {"2": 2, "2+1": 1, "8": 1, "8[].s": 1, "7": 1, "9": 1}.items():
        assert len(result_of("history . jobs-000001.h5 -j", asked)) == found


def test_other_directories_and_damaged_files_are_refused():
    write_program(Path("other/notes.txt"), "")
    assert "not an accounting directory" in refusal("history other")
    write_program(Path("incoming/a.final"), '{"format_version": 1, "shares": [{')
    assert "a.final is damaged" in refusal("history .")
    write_program(Path("incoming/a.final"), '{"format_version": 2, "shares": []}')
    assert "newer solvemeter" in refusal("history .")


def test_slurm_is_asked_again_until_it_answers(tmp_path, monkeypatch):
    (records := tmp_path / "records").mkdir(0o755)
    publish_final(records, "a", [share(scheduler="slurm", nodes=None)])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "cannot run sacct" in solvemeter("accounting collect records", exit_code=1).stderr
    assert result_of("history records")[0]["status"] == "ended"
    # This is how Slurm answers when it has no database.
    disabled = "#!/bin/sh\necho Slurm accounting storage is disabled >&2; exit 1"
    write_program(tmp_path / "bin/sacct", disabled)
    for state, status in {"COMPLETING": "ended", "TIMEOUT": "timeout"}.items():
        assert any(records.glob("incoming/*"))
        write_program(tmp_path / "bin/squeue", f"#!/bin/sh\necho '1|1|{state}|15|1'")
        solvemeter("accounting collect records")
        assert result_of("history records")[0]["status"] == status
    (job,) = result_of("history records")
    assert (job["exit_code"], job["energy_complete"], any(records.glob("*/*"))) == (
        143,
        True,
        False,
    )


def test_import_sacct_prefers_the_comment_that_users_cannot_change():
    job = {"energy_joules": 900.4, "gpu1_energy_joules": 5, "energy_scope": "node"}
    true, forged = comment_for(job | {"energy_share": "cores"}), "solvemeter(joules=1 scope=node)"
    rows = [f"1|50|{forged}|{true}", f"2|50|{forged}|", "3|50|mine|", f"4||mine|{true[:20]}+"]
    header = "JobID|ConsumedEnergyRaw|Comment|AdminComment|State"
    Path("sacct.txt").write_text("\n".join([header, *(f"{row}|COMPLETED" for row in rows)]))
    assert "cut short" in solvemeter("import sacct sacct.txt -o jobs.h5").stdout
    columns = "energy_joules", "gpu1_energy_joules", "energy_share", "energy_complete", "flags"
    assert [[job[name] for name in columns] for job in result_of("history jobs.h5")] == [
        [900, 5, "cores", False, "shared-node"],
        [1, None, None, True, "energy-editable"],
        [50, None, None, None, None],
        [None] * 5,
    ]


def test_import_pbs_leaves_out_what_only_some_nodes_reported():
    used = {"energy": 90, "cpu_energy": 50, "memory_energy": 9, "cpu_nodes": 2, "memory_nodes": 1}
    lines = ["Job Id: 1.s", "job_state = F", "Exit_status = 0", "exec_host = a/0+b/0"]
    lines += [f"resources_used.solvemeter_{n} = {v}" for n, v in used.items()]
    Path("qstat.txt").write_text(
        "\n    ".join([*lines, "resources_used.solvemeter_complete_nodes = 1"])
    )
    solvemeter("import pbs qstat.txt -o jobs.h5")
    (job,) = result_of("history jobs.h5")
    assert (job["energy_joules"], job["cpu_energy_joules"], job["energy_complete"]) == (
        90,
        50,
        False,
    )
    assert "memory_energy_joules" not in job


def test_an_accounting_directory_of_version_1_opens():
    jobs = result_of("history", FIXTURES / "accounting-1")
    assert [(job["job_id"], job["status"], job["energy_joules"]) for job in jobs] == [
        ("1", "completed", 2000),
        ("2", "interrupted", 400),
    ]
