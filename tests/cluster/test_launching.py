"""Each way to start a run puts its ranks where they belong, and meters every host."""

import os
import shlex
import sys
from collections import Counter
from pathlib import Path

import pytest

from solvemeter.harness.launch import library
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.cluster import HOSTS, LASTING, assert_placed, assert_true_energy, joules_by_node
from support.commands import ROOT, SOLVEMETER, execute, result_of, solvemeter

RUN = f"run {LASTING} -o run.h5"
only_open_mpi = pytest.mark.skipif(library.vendor() != library.OPEN_MPI, reason="it needs PMIx")


def in_allocation(*command):
    done = execute("salloc", "--nodes=3", "--exclusive", *command)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_run_spreads_over_a_batch_systems_nodes_and_binds():
    Path("nodes").write_text("host1\nhost1\nhost2\nhost2\nhost3\nhost3\n")
    result = result_of(RUN, env={"PBS_NODEFILE": "nodes"})
    assert_placed("run.h5", 2, 2, 2)
    assert_true_energy("run.h5")
    ranks = read_run(Path("run.h5"), TABLES).tables["ranks"]
    assert len(set(zip(ranks["node"], ranks["binding"], strict=True))) == 6
    assert not any("placed" in note or "cores" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("options", "counts"),
    [("--grid 2x2", (2, 1, 1)), ("--grid 1x7", (3, 2, 2)), ("--grid 1x3 --nodes 2", (2, 1))],
)
def test_ranks_that_do_not_divide_are_within_one(options, counts):
    Path("nodes").write_text("host1:2\nhost2:2\nhost3:2\n")
    solvemeter(f"run --size 100 {options} -o run.h5", env={"LSB_DJOB_HOSTFILE": "nodes"})
    assert_placed("run.h5", *counts)


def test_under_mpiexec_an_idle_node_and_another_placement_are_noted():
    Path("nodes").write_text("host1\nhost2\nhost3\n")
    launcher = "mpiexec", "-n", "4", "-host", "host1:2,host2:2"
    words = *RUN.split(), "--placement", "span"
    assert execute(*launcher, *SOLVEMETER, *words, env={"PBS_NODEFILE": "nodes"}).returncode == 0
    assert_placed("run.h5", 2, 2)
    assert_true_energy("run.h5", ["host1", "host2"])
    misplaced, idle, *_ = read_run(Path("run.h5")).result.notes
    assert misplaced.endswith("but the launcher placed 2 on host1, 2 on host2")
    assert idle.startswith("1 of the 3 nodes (host3) got no rank")


def test_measure_meters_every_host_of_a_host_file():
    Path("hosts").write_text("host2\nhost3\n")
    option = "--hostfile" if library.vendor() == library.OPEN_MPI else "-f"
    solvemeter(f"measure -o job.h5 -- mpiexec {option} hosts -n 2 sleep 4")
    assert_true_energy("job.h5", ["host2", "host3"])


@pytest.mark.parametrize("make", [None, "srun"])
def test_the_lines_of_agents_that_print_at_once_arrive_whole(make):
    line = "x" * 250
    program = f"""import os, time
for _ in range(50):
    time.sleep(0.02 - time.time() % 0.02)
    for _ in range(12): os.write(1, b"{line}\\n")"""
    launch = Launcher.find(make).plan(Placement(3, "agents", dict.fromkeys(HOSTS, 1)))
    done = execute(*launch.command, sys.executable, "-c", program, env=launch.environment)
    assert Counter(done.stdout.splitlines()) == {line: 3 * 50 * 12}


@only_open_mpi
def test_under_srun():
    in_allocation("srun", "--mpi=pmix", "--ntasks-per-node=1", *SOLVEMETER, *RUN.split())
    assert_placed("run.h5", 1, 1, 1)
    assert_true_energy("run.h5")


@only_open_mpi
@pytest.mark.parametrize("launcher", ["mpiexec", "srun --mpi=pmix"])
def test_a_run_starts_itself_in_a_slurm_allocation(monkeypatch, launcher):
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", launcher)
    in_allocation(*SOLVEMETER, *RUN.split(), "--grid", "2x2")
    assert_placed("run.h5", 2, 1, 1)
    assert_true_energy("run.h5")


@only_open_mpi
@pytest.mark.parametrize("mpi", ["none", "pmix"])
def test_a_run_typed_in_the_shell_of_srun_pty_starts_its_own_ranks(mpi):
    typed = shlex.join([*SOLVEMETER, "run", "--size", "100", "--grid", "1x3", "-o", "run.h5"])
    # Only the first task has the terminal. The others read nothing, and end.
    session = f"if [ -t 0 ]; then {typed}; exit; fi"
    shell = ["srun", "-N3", f"--mpi={mpi}", "--exclusive", "--pty", "bash", "-c", session]
    done = execute("script", "-qec", shlex.join(shell), os.devnull)
    assert done.returncode == 0, done.stdout
    assert_placed("run.h5", 1, 1, 1)


@only_open_mpi
def test_measure_meters_every_node_of_a_slurm_allocation():
    in_allocation(*SOLVEMETER, "measure", "-o", "job.h5", "--", "srun", "sleep", "4")
    assert_true_energy("job.h5")


@only_open_mpi
@pytest.mark.parametrize("launcher", ["srun -n 3", "mpiexec -n 3 --map-by node"])
def test_an_estimate_has_the_ranks_time_to_their_exits_between_two_samples(launcher):
    spin = "import time\nwhile time.process_time() < 0.5: pass"
    words = "measure", "-o", "job.h5", "--meters", "none", "--sample-interval", "2", "--"
    in_allocation(*SOLVEMETER, *words, *launcher.split(), sys.executable, "-S", "-c", spin)
    joules = joules_by_node(read_run(Path("job.h5"), TABLES))
    assert all(10 * 0.45 <= joules[host] < 10 * 0.8 for host in HOSTS[1:]), joules


@only_open_mpi
@pytest.mark.parametrize("directive", ["#SBATCH", "#PBS", "#BSUB"])
def test_the_manuals_job_scripts(directive):
    blocks = (ROOT / "docs/how-to/run-on-a-cluster.md").read_text().split("```sh\n")
    (script,) = (block.partition("```")[0] for block in blocks if directive in block)
    script = script.replace("~/solvemeter/bin/solvemeter", shlex.join(SOLVEMETER))
    Path("job.sh").write_text(script.replace("module load", ": load").replace("40000", "200"))
    Path("nodes").write_text("host1\nhost1\nhost2\nhost2\n")
    command, environment = {
        "#SBATCH": (["sbatch", "--wait"], {}),
        "#PBS": (["bash"], {"PBS_NODEFILE": "nodes", "PBS_O_WORKDIR": str(Path.cwd())}),
        "#BSUB": (["bash"], {"LSB_DJOB_HOSTFILE": "nodes"}),
    }[directive]
    assert execute(*command, "job.sh", env=environment).returncode == 0
    assert list(result_of("show two-nodes.h5")["ranks_by_host"]) == ["host1", "host2"]
