import csv
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from solvemeter import InputError
from solvemeter.benchmarks.campaign.attempt import Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers import slurm
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.harness.launch.placement import Placement

from support.campaigns import write_campaign
from support.commands import ROOT, refusal, result_of, shared_data

SHIPPED = ROOT / "benchmarks/campaigns"


def test_the_studys_campaign_has_its_jobs_with_their_ranks_and_nodes():
    jobs = result_of("campaign plan", SHIPPED / "c6enpls.toml")
    assert len(jobs) == len({job["name"] for job in jobs}) == 7200
    ours = ("size", "compute_ranks", "ranks", "nodes", "tolerance", "faults", "condition")
    theirs = "matrix_size computing_proc total_proc number_of_nodes"
    theirs += " fault_tolerance fault_happened condition_n"
    with shared_data("c6enpls/CLEAN_C6EnPLS_dataset/jobs_data.csv").open() as file:
        published = {
            (
                row["algorithm"] == "SPK",
                row["precision"],
                row["balanced"] == "y",
                *(int(row[key]) for key in theirs.split()),
            )
            for row in csv.DictReader(file)
        }
    planned = {
        (j["solver"] == "lu", j["precision"], j["placement"] == "span", *(j[key] for key in ours))
        for j in jobs
    }
    assert planned == published


def test_the_other_shipped_campaigns():
    assert Counter(len(job.run.faults) for job in Campaign(SHIPPED / "laptop.toml").jobs) == {
        0: 24,
        1: 8,
    }
    assert len({job.kernel for job in Campaign(SHIPPED / "kernels.toml").jobs}) == 5


@pytest.mark.parametrize(
    ("dimensions", "site", "cause"),
    [
        ("size = 9\nprecison = 'single'", "", r"dimensions.precison; did you mean precision\?"),
        ("size = 9\nsolver = 'lux'", "", r"dimensions.solver .* did you mean lu\?"),
        ("size = 9", "sheduler = 'pbs'", r"site.sheduler; did you mean scheduler\?"),
        ("size = 9", "scheduler = 'pbs'", "cores_per_node is missing"),
        ("size = 9", "wall_time = 30", "site.wall_time"),
        ("size = 9", "wall_time = '00:00:00'", "must be a positive time"),
        ("size = 9", 'queue = "a\\nrm x"', "one line"),
        ("size = [9, true]", "", "dimensions.size must be a whole number"),
        ("size = []", "", "is empty"),
        ("size = 9 9", "", "line 2"),
        ("size = 9\nsolver = ['lu', 'scalapack']\ntolerance = 1", "", "solver = scalapack"),
        ("size = 9\nnodes = 2", "", "cannot be placed"),
        ("size = 9\n[[exclude]]\nsize = 90", "", "exclude.size"),
        ("size = [1, 2]\nrepetitions = 99_000_000", "", "the limit is 100,000"),
    ],
)
def test_a_mistake_is_named(dimensions, site, cause):
    with pytest.raises(InputError, match=cause):
        Campaign(write_campaign(dimensions, site))


def test_a_mistake_is_one_message_and_a_file_from_windows_is_no_mistake():
    assert "did you mean size" in refusal("campaign submit", write_campaign("sizes = 9"))
    Path("windows.toml").write_bytes(b"\xef\xbb\xbf[dimensions]\r\nsize = 9\r\nsolver = 'IMe'\r\n")
    assert Campaign(Path("windows.toml")).jobs[0].run.solver == "ime"


def on_cluster(scheduler, more=""):
    site = f"scheduler = '{scheduler}'\ncores_per_node = 48\n"
    site += "wall_time = '26:30:30'\n"
    sweep = "size = 999\ncompute_ranks = 100\nsolver = 'ime'\ntolerance = 1\n"
    sweep += "placement = ['fill', 'span']"
    return Campaign(write_campaign(sweep, f"{site}queue = 'big'\naccount = 'a $(b)'\n{more}"))


@pytest.mark.parametrize(
    ("scheduler", "directives"),
    [
        (
            "slurm",
            "--nodes=3|--ntasks-per-node=48|--time=26:30:30|--exclusive|"
            "--partition=big|--account='a $(b)'",
        ),
        (
            "pbs",
            "-l select=3:ncpus=48:mpiprocs=48|-l place=scatter:excl|"
            "-l walltime=26:30:30|-q big|-A 'a $(b)'",
        ),
        ("lsf", "-n 144|-R \"span[ptile=48]\"|-W 26:31|-x|-q big|-P 'a $(b)'"),
    ],
)
def test_directives_come_first_and_ask_for_whole_nodes(scheduler, directives):
    campaign = on_cluster(scheduler)
    script = campaign.script(campaign.jobs[0])
    head = script.partition("solvemeter_folder")[0].splitlines()[1:]
    assert set(directives.split("|")) <= {line.partition(" ")[2] for line in head}
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        ("/plain", []),
        ("/x%j%%", ["--output=/x%%j%%%%/output.log"]),
        (r"/a\b%j", [r"--output=/a\\b%j/output.log"]),
    ],
)
def test_slurm_is_given_the_logs_folder_as_text(folder, options, monkeypatch):
    words = []
    monkeypatch.setattr(slurm, "call", lambda *command, cwd: words.extend(command) or "7")
    slurm.submit(Attempt("job", 1, "label", Path(folder), 0.0), None, Site())
    assert [word for word in words if word.startswith("--output")] == options


def test_a_job_places_its_own_ranks_with_the_launcher_that_a_run_would_use(monkeypatch):
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", "'/opt/my mpi/mpirun' --mca pml ucx")
    campaign = on_cluster("pbs", "launcher = 'mpich'\nlauncher_options = ['-v', 'a b']")
    for job, policy in zip(campaign.jobs, ("fill", "span"), strict=True):
        words = shlex.split(campaign.script(job), comments=True)
        assert "SOLVEMETER_MPIEXEC='/opt/my mpi/mpirun' --mca pml ucx" in words
        expected = f"--placement={policy}", "--nodes=3", "--cores-per-node=48", "--launcher=mpich"
        assert {*expected, "--launcher-option=-v", "--launcher-option=a b"} <= set(words)


def test_each_span_job_of_the_study_uses_all_of_its_nodes_evenly():
    jobs = Campaign(SHIPPED / "c6enpls.toml").jobs
    for ranks, nodes in {(job.ranks, job.nodes) for job in jobs if job.placement == "span"}:
        hosts = {f"node{number}": 48 for number in range(nodes)}
        counts = Placement(ranks, "span", hosts).ranks_by_host.values()
        assert (len(counts), max(counts) - min(counts) <= 1) == (nodes, True)


def test_a_cluster_campaign_is_planned_where_there_is_no_mpi():
    path = on_cluster("lsf").settings.path
    jobs = result_of("campaign plan --scripts", path, env={"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert "--solver=ime" in jobs[0]["script"]
