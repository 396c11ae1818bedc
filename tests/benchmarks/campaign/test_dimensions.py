import json
import shlex
import shutil
import sys
from pathlib import Path
from statistics import fmean

import pytest

from solvemeter import InputError, load
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.records.configuration import RunConfig

from support.campaigns import AWKWARD, collected, write_campaign
from support.commands import FIXTURES, needs_ulfm, refusal, result_of, solvemeter
from support.jobs import reported
from support.programs import IMBALANCE
from support.sysfs import UNLIMITED

FAULTED = "size = 2400\nblock = 25\ncompute_ranks = 1\ntolerance = 1\nfaults = 1\n"


def share_redone(job):
    plan = (problem := Problem.of(job.run)).plan
    (fault,), interval = problem.faults, plan.checkpoint_interval_steps
    struck = fault.when * interval if fault.unit == "checkpoint" else fault.step(plan.steps)
    saved = struck - interval if fault.unit == "checkpoint" else struck // interval * interval
    return (1 - saved / plan.steps) ** 3 - (1 - struck / plan.steps) ** 3


@pytest.mark.parametrize(("repetitions", "error"), [(1, 0.05), (2, 0.05), (5, 0.04), (40, 0.01)])
def test_lu_redoes_over_the_repetitions_what_it_would_at_random_moments(repetitions, error):
    quarters = [((5 - k) / 4) ** 3 - ((4 - k) / 4) ** 3 for k in range(1, 5)]
    jobs = Campaign(write_campaign(f"{FAULTED}repetitions = {repetitions}")).jobs
    at_random = sum(share**2 / 2 for share in quarters)
    assert fmean(map(share_redone, jobs)) == pytest.approx(at_random, abs=error)


def test_naming_a_solvers_own_pivoting_makes_no_other_job():
    sweep = "size = 90\ncompute_ranks = 2\nsolver = ['lu', 'scalapack']\n"
    usual = Campaign(write_campaign(sweep)).jobs
    jobs = Campaign(write_campaign(f"{sweep}pivoting = ['tournament', 'partial']")).jobs
    assert [job for job in jobs if not job.run.pivoting] == usual
    assert [(job.run.solver, job.run.pivoting) for job in jobs if job not in usual] == [
        ("lu", "partial")
    ]


def test_an_automatic_grid_is_the_one_that_run_chooses():
    (job,) = Campaign(write_campaign("size = 300\ncompute_ranks = 4\ngrid = 'auto'")).jobs
    assert job.run.grid == Problem.of(RunConfig(size=300), cores=4).plan.grid


def test_a_stored_campaign_keeps_its_jobs_at_their_moment_and_can_add_fair_ones():
    shutil.copytree(FIXTURES / "campaign-v1", "old")
    Path("old/state").rename("old/sweep.campaign")
    before = Campaign(path := Path("old/sweep.toml")).jobs
    assert before[1].run.faults == ("0@0.5",)
    solvemeter("campaign submit", path, exit_code=1)  # It opens the journal, and runs nothing.
    moments = "fault_moment = [0.5, 'spread']\n[measurement]"
    path.write_text(path.read_text().replace("[measurement]", moments))
    campaign = Campaign(path)
    assert campaign.jobs[:2] == before
    assert [campaign.status_of(job) for job in campaign.jobs] == [
        "passed",
        "unrecoverable",
        "planned",
    ]


@pytest.mark.slow
def test_a_stored_campaign_runs_new_jobs_at_the_spread_moment():
    shutil.copytree(FIXTURES / "campaign-v1", "old")
    Path("old/state").rename("old/sweep.campaign")
    path = Path("old/sweep.toml")
    path.write_text(path.read_text().replace("[0, 1]", "1\nrepetitions = 3"))
    solvemeter("campaign submit", path, exit_code=1)
    assert len(list(Path("old/sweep.campaign/jobs").glob("*/[2-9]"))) == 0
    solvemeter("campaign collect -o old.h5", path)
    jobs = load("old.h5").tables["jobs"]
    assert jobs["name"][0] == "lu-n40-p1-247712cdf2"
    assert jobs["fault_moment"].to_list() == ["0.5", "spread", "spread"]
    fresh = Campaign(
        write_campaign("size = 40\ncompute_ranks = 1\nfaults = 1\nrepetitions = 3")
    ).jobs
    assert jobs["fault_schedule"].to_list() == ["0@0.5", *(job.run.faults[0] for job in fresh[1:])]
    assert jobs["fault_schedule"][2] != "0@0.5"


def test_a_journal_that_names_its_moment_keeps_it():
    shutil.copytree(FIXTURES / "campaign-v1-spread", "old")
    Path("old/state").rename("old/sweep.campaign")
    campaign = Campaign(Path("old/sweep.toml"))
    assert [(campaign.status_of(j), *j.run.faults) for j in campaign.jobs] == [("passed", "0@0.1")]


@pytest.mark.parametrize(
    ("dimensions", "flags"),
    [
        ("faults = 1\nfault_moment = [0.25, 'step:3']", ["--fault=0@0.25", "--fault=0@step:3"]),
        ("fault_mode = ['wipe', 'kill']", ["--fault-mode=wipe", "--fault-mode=kill"]),
        ("random_faults = 2\nrepetitions = 2", ["--fault-seed=1", "--fault-seed=2"]),
        ("mtbf = [10, 1e3]", ["--mtbf=10.0", "--mtbf=1000.0"]),
        ("grid = ['1x2', '2x1']", ["--grid=1x2", "--grid=2x1"]),
        ("threads = [1, 2]", ["--threads=1", "--threads=2"]),
        ("power_cap_watts = [90, 120]", ["--power-cap=90.0", "--power-cap=120.0"]),
        ("environment.A = ['$(x) y', false]", ["A=$(x) y", "-uA"]),
    ],
)
def test_each_dimension_makes_its_own_jobs(dimensions, flags):
    campaign = Campaign(write_campaign(f"size = 99\ntolerance = 1\n{dimensions}"))
    for job, flag in zip(campaign.jobs, flags, strict=True):
        assert flag in shlex.split(campaign.script(job), comments=True)


def test_slurm_is_asked_for_the_frequency():
    site = "scheduler = 'slurm'\ncores_per_node = 2"
    campaign = Campaign(write_campaign("size = 9\ncpu_frequency_mhz = 1800", site))
    assert "\n#SBATCH --cpu-freq=1800000" in campaign.script(campaign.jobs[0])
    assert 'launcher = "srun"' in solvemeter("campaign plan sweep.toml").stderr


@pytest.mark.parametrize(
    ("dimensions", "cause"),
    [
        ("size = 9\nfaults = 1\nfault_moment = 2", "fault_moment must be"),
        ("size = 9\ngrid = '2x2'\ncompute_ranks = 3", "would get no job"),
        ("size = 9\ngrid = 'wide'", "grid"),
        ("size = 9\nenvironment.OMP_NUM_THREADS = 2", "dimension threads"),
        ("size = 9\nenvironment = ['A=1']", "must be a table"),
        ("size = 9\ncpu_frequency_mhz = -1", "cpu_frequency_mhz"),
        ("command = 'app {n}'", "has no value"),
        ("command = 'app'\nparameters.n = 1", "no effect"),
        ("command = 'app | tee log'", "no shell"),
        ("command = 'app'\ntolerance = 1", "does not apply"),
        ("size = 9\ncolour = 1", "colour(?!.*did you mean)"),
    ],
)
def test_a_mistake_is_named(dimensions, cause):
    with pytest.raises(InputError, match=cause):
        Campaign(write_campaign(dimensions))


def test_plan_warns_of_jobs_that_cannot_recover_and_predict_refuses_them():
    path = write_campaign("size = 99\ntolerance = 1\nfaults = [1, 2]")
    assert "1 of the 2 jobs cannot recover" in solvemeter("campaign plan", path).stderr
    model = FIXTURES / "model-v1-jobs.json"
    assert "cannot recover" in refusal("predict jobs --campaign", path, model)
    assert "cannot recover" in refusal("predict jobs --size 99 --tolerance 1 --faults 2", model)
    assert solvemeter("campaign plan", write_campaign(FAULTED)).stderr == ""


@needs_ulfm
@pytest.mark.slow
def test_a_dataset_keeps_phases_faults_nodes_and_the_limits_that_were_read_back(sysfs):
    sysfs.adjustable()
    dimensions = "size = 200\nblock = 10\ncompute_ranks = 1\ntolerance = 1\nfaults = 1\n"
    dimensions += "fault_mode = ['wipe', 'kill']\nfault_moment = 0.4\ncpu_frequency_mhz = 1500"
    path = write_campaign(dimensions, "[measurement]\nmeter_command = 'echo node 100 W'")
    solvemeter("campaign submit", path)
    tables = collected(path)
    jobs, phases = tables["jobs"], tables["phases"]
    assert tables["faults"].select("job", "step", "redone_steps").rows() == [(0, 8, 3), (1, 8, 3)]
    assert (
        jobs.select("cpu_frequency_mhz", "recoveries", "redone_steps").rows() == [(1500, 1, 3)] * 2
    )
    checkpoints = phases.filter(job=0, phase="checkpoint")
    seconds = checkpoints["end_seconds"] - checkpoints["start_seconds"]
    assert (len(seconds), seconds.sum()) == pytest.approx((3, jobs["checkpoint_seconds"][0]))
    nodes = tables["nodes"]
    assert nodes["energy_joules"].to_list() == pytest.approx(
        (100 * jobs["runtime_seconds"]).to_list()
    )
    assert sysfs.limits() == UNLIMITED
    assert len(reported("all.h5")["Cost of protection"].rows) == 2


PROGRAM = """
import os, sys
from solvemeter import Session
with Session(sys.argv[1], parameters={"text": sys.argv[2], "half": int(sys.argv[3]) / 2,
                                      "seen": os.environ.get("MODE", "unset")}) as session:
    with session.phase("sweep"):
        session.comm.Barrier()
"""


@pytest.mark.slow
def test_a_users_command_gets_its_parameters_as_text_and_its_sessions_become_columns():
    command = f"{{launch}} {sys.executable} program.py {{output}} {{name}} {{n}}"
    dimensions = f"command = {json.dumps(command)}\ncompute_ranks = 2\nparameters.n = 6\n"
    dimensions += f"parameters.name = {json.dumps(AWKWARD)}\nenvironment.MODE = ['a b', false]"
    path = write_campaign(dimensions, folder="own")
    Path("own/program.py").write_text(PROGRAM)
    solvemeter("campaign submit", path, env={"MODE": "outer"})
    tables = collected(path)
    columns = (
        "parameter_n",
        "parameter_half",
        "parameter_text",
        "parameter_seen",
        "env_MODE",
        "ranks",
    )
    assert tables["jobs"].select(columns).rows() == [
        (6, 3, AWKWARD, "a b", "a b", 2),
        (6, 3, AWKWARD, "unset", None, 2),
    ]
    assert len(tables["phases"].filter(phase="sweep")) == 2
    assert not list(Path().rglob("pwned"))
    assert [row["n"] for row in result_of("table all.h5 --where half=3")] == [1, 1]


@pytest.mark.slow
def test_a_users_command_is_traced_or_measured_and_a_failure_is_one():
    commands = [f"{{launch}} {sys.executable} {IMBALANCE.with_suffix('.py')} 0.002", "false"]
    dimensions = f"command = {json.dumps(commands)}\nrecording = ['trace', 'measure']\n"
    path = write_campaign(
        f"{dimensions}compute_ranks = 2\n[[exclude]]\ncommand = 'false'\nrecording = 'trace'"
    )
    solvemeter("campaign submit", path, exit_code=1)
    jobs = collected(path)["jobs"]
    assert jobs["status"].to_list() == ["completed", "completed", "failed"]
    assert jobs["load_balance"].is_null().to_list() == [False, True, True]
