import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from solvemeter.benchmarks.campaign.attempt import Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers import slurm
from solvemeter.harness.launch import processes
from solvemeter.locks import is_locked

from support.campaigns import (
    AWKWARD,
    assert_one_after_another,
    collected,
    install_stand_ins,
    write_campaign,
)
from support.commands import (
    FIXTURES,
    execute,
    has_recorded,
    in_background,
    refusal,
    result_of,
    solvemeter,
    wait_until,
    write_program,
)

# The second job waits for as long as the file `hold` exists.
HOLD = "case $PWD in *-n22-*) while [ -e ../../../../hold ]; do sleep 0.1; done;; esac"
# The job leaves a result that has passed, and starts no solve.
PASS = f"cp {FIXTURES}/run-v1.h5 run.h5; exit"
AT_ONCE = f"setup = '{PASS}'"


def statuses(command, path, **options):
    return [job["status"] for job in result_of(f"campaign {command}", path, **options)["jobs"]]


def attempts():
    return sorted(
        f"{path.parent.name.split('-')[1]}/{path.name}"
        for path in Path().glob("sweep.campaign/jobs/*/*")
    )


def await_second_job():
    return wait_until(
        lambda: next(Path().glob("sweep.campaign/jobs/*-n22-*/1/started"), None)
    ).parent


def kill_job(folder):
    job = psutil.Process(int((folder / "lock").read_text()))
    processes.kill_all([job, *job.children(recursive=True)])
    # A process keeps the job's lock while it dies, and so does a child that it has just forked.
    wait_until(lambda: not is_locked(folder / "lock"))


@pytest.mark.slow
def test_a_local_campaign_with_a_failure_becomes_a_dataset_in_an_awkward_folder():
    dimensions = "size = 60\ncompute_ranks = 2\ntolerance = 1\nfaults = [2, 1]"
    path = write_campaign(
        dimensions, "[measurement]\nmeter_command = \"printf 'node 100 W'\"", AWKWARD
    )
    assert statuses("submit", path, exit_code=1) == ["unrecoverable", "passed"]
    assert not list(Path().rglob("pwned"))

    tables = collected(path)
    assert {"specifications", "job_data", "samples", "results", "jobs"} <= set(tables)
    jobs = tables["jobs"]
    assert jobs.select("status", "ranks", "faults_recovered").rows() == [
        ("unrecoverable", 3, 0),
        ("passed", 3, 1),
    ]
    assert jobs["energy_joules"].to_list() == pytest.approx(
        (100 * jobs["runtime_seconds"]).to_list()
    )
    assert (jobs["peak_memory_bytes"] >= jobs["mean_memory_bytes"]).all()
    assert (jobs["turnaround_seconds"] > jobs["runtime_seconds"]).all()
    assert len(jobs["binding"][0].split()) == 3
    assert jobs.select("energy_scope", "nrhs", "blas_threads", "block").row(1) == ("node", 1, 1, 15)
    assert tables["specifications"].get_column("block", default=None) is None
    assert all(jobs[name][1] for name in ("mpi", "blas", "cpu"))
    assert set(tables["sensors"]["job"]) == {0, 1}
    assert_one_after_another(jobs)

    solvemeter("export swf all.h5 -o all.swf")
    first, second = (
        line.split() for line in Path("all.swf").read_text().splitlines() if line[0] != ";"
    )
    assert (first[10], first[16], second[10], second[16]) == ("0", "-1", "1", "1")


@pytest.mark.parametrize("mishap", ["ctrl-c", "submitter killed", "reboot", "cancel"])
@pytest.mark.slow
def test_a_campaign_resumes_with_no_job_repeated_and_none_lost(mishap):
    path = write_campaign("size = [11, 22]\ncompute_ranks = 1", f"setup = ['{HOLD}', '{PASS}']")
    Path("hold").touch()
    with in_background("campaign submit", path) as submitter:
        folder = await_second_job()
        assert "another submitter" in refusal("campaign submit", path)
        if mishap == "cancel":
            solvemeter("campaign cancel", path)
        else:
            submitter.send_signal(signal.SIGINT if mishap == "ctrl-c" else signal.SIGKILL)
        submitter.wait(60)
    if mishap == "reboot":
        kill_job(folder)
    second = {"submitter killed": "running", "reboot": "vanished"}.get(mishap, "cancelled")
    assert statuses("status", path) == ["passed", second]

    Path("hold").unlink()
    assert statuses("submit", path) == ["passed", "passed"]
    assert attempts() == ["n11/1", "n22/1", *["n22/2"] * (second != "running")]


@pytest.mark.slow
def test_a_job_past_its_wall_time_has_its_own_status_and_can_be_retried():
    path = write_campaign(
        "size = 22\ncompute_ranks = 1", f"setup = '{HOLD}'\nwall_time = '00:00:01'"
    )
    Path("hold").touch()
    assert (
        statuses("submit", path, exit_code=1)
        == statuses("submit", path, exit_code=1)
        == ["timeout"]
    )
    assert collected(path)["jobs"]["status"].to_list() == ["timeout"]
    write_campaign("size = 22\ncompute_ranks = 1", AT_ONCE)
    assert statuses("submit --retry timeout", path) == ["passed"]
    assert attempts() == ["n22/1", "n22/2"]


@pytest.mark.slow
def test_a_killed_job_is_collected_from_its_spool_and_its_retry_resumes():
    dimensions = "size = 600\nblock = 8\ncompute_ranks = 1\ncheckpoint_every = 1"
    path = write_campaign(f"{dimensions}\ncheckpoint_dir = 'saved'")
    solvemeter("campaign submit --no-wait", path)
    wait_until(lambda: has_recorded('"checkpoint",0]', 3))
    kill_job(next(Path().glob("sweep.campaign/jobs/*/1")))
    assert statuses("status", path) == ["vanished"]
    jobs = collected(path)["jobs"]
    assert (jobs["status"][0], jobs["energy_joules"][0] > 0) == ("vanished", True)
    assert statuses("submit", path) == ["passed"]
    assert collected(path)["jobs"]["resumed_from_step"][0] >= 2
    assert not [*Path().rglob("step-*"), *Path().rglob("*.spool-*"), *Path().rglob("nodes.h5")]


@pytest.mark.parametrize(
    ("setup", "status"), [("exit 0", "failed"), ("bash job.sh; exit", "requeued")]
)
def test_only_a_result_file_makes_a_success(setup, status):
    path = write_campaign("size = 9", f"setup = '{setup}'")
    assert statuses("submit", path, exit_code=1) == [status]


@pytest.mark.parametrize(
    ("scheduler", "chain"), [("pbs", "depend=afterany:100.server"), ("lsf", "ended(100)")]
)
@pytest.mark.slow
def test_a_window_of_chained_jobs_under_stand_ins_that_refuse_and_lose_answers(
    tmp_path, scheduler, chain
):
    env = install_stand_ins(tmp_path / "bin") | {"ANSWER_LOST_FOR": "2"}
    site = f"scheduler = '{scheduler}'\ncores_per_node = 2\nwindow = 2\n{AT_ONCE}"
    path = write_campaign("size = [11, 22, 33]\ncompute_ranks = 1", site, AWKWARD)
    assert statuses("submit", path, env=env) == ["passed"] * 3
    queue = json.loads((tmp_path / "bin/queue.json").read_text())
    assert (len(queue), max(job["ahead"] for job in queue)) == (3, 1)
    assert chain in queue[1]["words"]
    assert collected(path, env=env)["jobs"]["scheduler_energy_joules"].to_list() == [3600] * 3


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["pbs", "lsf"])
def test_no_wait_fills_the_window_and_cancel_empties_it(tmp_path, scheduler):
    env = install_stand_ins(tmp_path / "bin") | {"QUEUE_IS_HELD": "1"}
    path = write_campaign(
        "size = [11, 22, 33]", f"scheduler = '{scheduler}'\ncores_per_node = 2\nwindow = 2"
    )
    assert statuses("submit --no-wait", path, env=env) == ["queued", "queued", "planned"]
    solvemeter("campaign cancel", path, env=env)
    assert not any(job["waits"] for job in json.loads((tmp_path / "bin/queue.json").read_text()))


@pytest.mark.slow
def test_jobs_that_pbs_deleted_with_the_one_they_waited_for_keep_their_turn(tmp_path):
    env = install_stand_ins(tmp_path / "bin")
    held = env | {"QUEUE_IS_HELD": "1"}
    path = write_campaign(
        "size = [11, 22, 33]", f"scheduler = 'pbs'\ncores_per_node = 1\n{AT_ONCE}"
    )
    solvemeter("campaign submit --no-wait", path, env=held)
    execute("qdel", "100.server", env=held)
    assert statuses("status", path, env=held) == ["vanished", "planned", "planned"]
    assert statuses("submit", path, env=env) == ["passed"] * 3


@pytest.mark.parametrize("fate", ["refused", "aborted"])
@pytest.mark.slow
def test_a_job_is_not_lost_to_a_dependency_that_pbs_has_forgotten(tmp_path, fate):
    env = install_stand_ins(tmp_path / "bin") | {"AWAITED_JOB_IS_FORGOTTEN": fate}
    path = write_campaign("size = [11, 22]", f"scheduler = 'pbs'\ncores_per_node = 1\n{AT_ONCE}")
    assert statuses("submit", path, env=env) == ["passed"] * 2
    assert len(list(Path().rglob("run.h5"))) == 2


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("PENDING REQUEUE_HOLD REQUEUED REQUEUE_FED SPECIAL_EXIT RESV_DEL_HOLD", "queued"),
        ("RUNNING COMPLETING SUSPENDED STAGE_OUT", "running"),
        ("CANCELLED NODE_FAIL", None),
    ],
)
def test_a_held_job_is_queued_and_not_running(states, expected, monkeypatch):
    attempt = Attempt("n11", 1, "label", Path(), 0.0, scheduler_id="7")
    for state in states.split():
        monkeypatch.setattr(slurm, "call", lambda *_, state=state: f"7 {state} label\n")
        assert slurm.poll([attempt]).get("label") == (expected and ("7", expected))


def test_a_job_on_another_slurm_cluster_is_followed_there(tmp_path):
    programs = {
        "sbatch": 'echo "${2#*=}" >>"$0.log"; echo "7;far"',
        "squeue": 'case "$*" in *clusters=far*) echo "CLUSTER: far"; '
        'sed "s/^/7 PENDING /" "${0%/*}/sbatch.log";; esac',
        "scancel": 'echo "$*" >"$0.log"; : >"${0%/*}/sbatch.log"',
    }
    for name, text in programs.items():
        write_program(tmp_path / "bin" / name, f"#!/bin/sh\n{text}\n")
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    path = write_campaign("size = 11", "scheduler = 'slurm'\ncores_per_node = 1")
    for _ in range(2):
        assert statuses("submit --no-wait", path, env=env) == ["queued"]
    assert attempts() == ["n11/1"]
    solvemeter("campaign cancel", path, env=env)
    assert Path("bin/scancel.log").read_text() == "--clusters=far 7\n"


def test_a_journal_of_format_1_with_a_torn_line_still_names_its_jobs():
    shutil.copytree(FIXTURES / "campaign-v1", "old")
    Path("old/state").rename("old/sweep.campaign")
    with Path("old/sweep.campaign/journal.jsonl").open("a") as journal:
        journal.write('{"event": "subm')
    campaign = Campaign(Path("old/sweep.toml"))
    assert [campaign.status_of(job) for job in campaign.jobs] == ["passed", "unrecoverable"]
