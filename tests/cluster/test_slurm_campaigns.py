"""Campaigns on a real Slurm."""

from pathlib import Path

import pytest

from solvemeter.solvers.resilience.disk import checkpoints_in

from support.campaigns import AWKWARD, assert_one_after_another, collected, write_campaign
from support.cluster import HOSTS, WATTS, assert_placed, assert_true_energy
from support.commands import execute, in_background, result_of, solvemeter, strict_json, wait_until
from support.jobs import reported
from support.sysfs import UNLIMITED, Sysfs

SITE = "scheduler = 'slurm'\ncores_per_node = 2\nqueue = 'p'\n"


def test_a_chain_goes_on_past_a_failing_job():
    dimensions = (
        "size = [80, 90]\ncompute_ranks = 2\nfaults = [0, 1]\n[[exclude]]\nsize = 90\nfaults = 1"
    )
    path = write_campaign(dimensions, SITE, AWKWARD)
    statuses = result_of("campaign submit", path, exit_code=1)["statuses"]
    assert statuses == {"passed": 2, "unrecoverable": 1}
    jobs = collected(path)["jobs"]
    assert jobs["status"].to_list() == ["passed", "unrecoverable", "passed"]
    assert jobs["submit_unix_seconds"][2] < jobs["end_unix_seconds"][0]
    assert_one_after_another(jobs)


@pytest.mark.parametrize("folder", ["load50%nodes", "x%j 100%%", "a\\b%j"])
def test_slurm_expands_no_pattern_in_the_name_of_a_campaigns_folder(folder):
    path = write_campaign("command = 'echo hello'", SITE, folder)
    assert result_of("campaign submit", path)["statuses"] == {"completed": 1}
    (log,) = Path(folder).rglob("output.log")
    assert "hello" in log.read_text()


def test_fill_and_span_place_their_ranks_and_meter_every_node():
    dimensions = "size = 100\ncompute_ranks = 7\nplacement = ['fill', 'span']"
    site = SITE.replace("2", "3") + "directives = ['--job-name=overruled']\n"
    path = write_campaign(dimensions, site)
    solvemeter("campaign submit", path)
    jobs = collected(path)["jobs"]
    names = dict(jobs.select("placement", "name").rows())
    for placement, counts in {"fill": (3, 3, 1), "span": (3, 2, 2)}.items():
        folder = Path("sweep.campaign/jobs", names[placement], "1")
        assert_placed(folder / "run.h5", *counts)
        assert_true_energy(folder / "run.h5")
    assert jobs["hosts"].to_list() == [",".join(HOSTS)] * 2


def test_a_job_that_loses_a_node_starts_again_within_its_allocation(tmp_path):
    dimensions = "size = 1800\nblock = 9\ncompute_ranks = 3\nnodes = 3\ncheckpoint_every = 20\n"
    path = write_campaign(f"{dimensions}checkpoint_dir = '{tmp_path / 'saved'}'", SITE)
    with in_background("campaign submit --json", path) as submitter:
        wait_until(lambda: any(checkpoints_in(own)[1:] for own in Path().glob("saved/*")))
        execute("kill-host", "host3")
        assert strict_json(submitter.communicate(timeout=180)[0])["statuses"] == {"passed": 1}
    jobs = collected(path)["jobs"]
    assert jobs.select("restarts", "energy_complete").rows() == [(1, False)]
    assert_placed(*Path().glob("sweep.campaign/jobs/*/1/run.h5"), 2, 1)
    assert not list(Path("saved").iterdir())


def test_jobs_that_squeue_would_hide_are_followed_and_cancelled():
    path = write_campaign("size = [80, 90]", SITE.replace("'p'", "'hidden'") + "setup = 'sleep 60'")
    filters = {"SQUEUE_PARTITION": "p", "SQUEUE_STATES": "CD", "SCANCEL_PARTITION": "p"}
    for _ in range(2):
        solvemeter("campaign submit --no-wait", path, env=filters)
    assert len(list(Path().glob("sweep.campaign/jobs/*/*"))) == 2
    assert "afterany" in execute("squeue", "-ah", "-o", "%E").stdout
    solvemeter("campaign cancel", path, env=filters)
    assert execute("squeue", "-ah", "-t", "PD,R").stdout == ""


def test_a_refusal_that_lasts_is_reported():
    path = write_campaign("size = 80", SITE.replace("'p'", "'absent'") + "submit_retries = 1")
    assert "partition" in solvemeter("campaign submit", path, exit_code=1).stderr


def test_limits_and_variables_reach_every_node_and_a_cancelled_job_leaves_none_behind():
    hosts = [Sysfs(Path("/run/cluster", host, "sys")) for host in HOSTS]
    for host in hosts:
        host.adjustable()
    report = (
        "echo $MODE $(cat $SOLVEMETER_SYSFS/devices/system/cpu/cpufreq/policy0/scaling_max_freq)"
    )
    Path("app.sh").write_text(f"{report} >$1/seen-$(hostname)\nsleep $2\n")
    dimensions = "command = '{launch} sh app.sh {folder} {seconds}'\ncompute_ranks = 3\nnodes = 3\n"
    dimensions += "placement = 'span'\ncpu_frequency_mhz = 1500\npower_cap_watts = 80\n"
    path = write_campaign(f"{dimensions}environment.MODE = 'x'\nparameters.seconds = [2, 99]", SITE)
    solvemeter("campaign submit --no-wait", path)
    wait_until(lambda: len(list(Path().rglob("seen-*"))) == 6, 120)
    assert [host.limits() for host in hosts] == [({1500}, 80)] * 3
    solvemeter("campaign cancel", path)
    wait_until(lambda: all(host.limits() == UNLIMITED for host in hosts))
    assert {seen.read_text() for seen in Path().rglob("seen-*")} == {"x 1500000\n"}

    tables = collected(path)
    first = tables["jobs"].row(0, named=True)
    assert (first["cpu_frequency_mhz"], first["power_cap_watts"]) == (1500, 80)
    watts = dict(tables["nodes"].filter(job=0).select("node", "mean_power_watts").rows())
    assert watts == pytest.approx(WATTS, rel=0.02)
    assert "\nhost3 drew " in "\n" + reported("all.h5")["By node"].finding


def test_a_rank_is_really_killed_within_the_nodes_that_the_job_asked_for():
    dimensions = "size = 300\ncompute_ranks = 3\ntolerance = 1\nfaults = 1\nfault_mode = 'kill'"
    # Which nodes a job gets is Slurm's choice: an earlier job may still be leaving one.
    granted = Path("granted").absolute()
    path = write_campaign(dimensions, SITE + f"setup = 'scontrol show hostnames >{granted}'")
    solvemeter("campaign submit", path)
    jobs, hosts = collected(path)["jobs"], ",".join(granted.read_text().split())
    assert jobs.select("faults_recovered", "nodes", "hosts").rows() == [(1, 2, hosts)]
