"""Slurm allocations whose shell is on a login node, and nodes with hardware threads."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from solvemeter.harness import machine
from solvemeter.harness.launch.processes import running
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.cluster import WATTS, joules_by_node
from support.commands import SOLVEMETER, execute, strict_json, wait_until
from support.programs import IMBALANCE, OWN_MPI
from support.sysfs import UNLIMITED, Sysfs

SECOND_SLURM = """
ClusterName=second
SlurmctldHost=host1
SlurmctldPort=7001
SlurmdPort=7002
SlurmUser=root
AuthInfo=socket=/run/cluster/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
NodeName=host2 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2
PartitionName=p Nodes=ALL Default=YES State=UP
"""


def on_login_node(*words, allocation="--exclusive"):
    """Run solvemeter on host1, in an allocation of host2 alone, and return its output."""
    done = execute("salloc", "--nodelist=host2", allocation, *SOLVEMETER, *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_only_host2_is_metered(path):
    run = read_run(Path(path), TABLES)
    truth = {"host2": WATTS["host2"] * run.result.seconds}
    assert joules_by_node(run) == pytest.approx(truth, rel=0.2)
    assert (run.result.energy_measured, run.result.energy_complete) == (True, True)


@pytest.mark.parametrize("options", [[], ["--nodes=1"]])
def test_measure_meters_the_allocated_node(options):
    on_login_node("measure", "-o", "job.h5", *options, "--", "srun", "sleep", "1")
    assert_only_host2_is_metered("job.h5")


def test_trace_meters_the_allocated_node():
    program = OWN_MPI.build(IMBALANCE.with_suffix(".c"))
    on_login_node("trace", "-o", "t.h5", "--", "mpiexec", "-n", "2", program, "0.05")
    assert read_run(Path("t.h5")).result.ranks_by_host == {"host2": 2}
    assert_only_host2_is_metered("t.h5")


def test_a_command_that_stays_on_the_login_node_has_partial_energy():
    spin = "import time\nwhile time.process_time() < 0.7: pass"
    result = strict_json(on_login_node("measure", "--json", "--", sys.executable, "-c", spin))
    assert result["energy_complete"] is False
    assert any(note.startswith("host1: most of the command ran") for note in result["notes"])


def test_an_srun_inside_the_command_makes_the_login_nodes_energy_partial(monkeypatch):
    monkeypatch.delenv("PRTE_MCA_prte_default_hostfile")
    words = "measure", "--json", "--", "env", "OMP_NUM_THREADS=1", "srun", "-whost3", "sleep", "1"
    result = strict_json(execute(*SOLVEMETER, *words).stdout)
    assert result["energy_complete"] is False
    assert any(note.startswith("host1: the command started srun") for note in result["notes"])


@pytest.mark.parametrize(("host", "is_complete"), [("host2", True), ("host3", False)])
def test_a_step_outside_the_metered_nodes_makes_the_energy_partial(host, is_complete):
    words = "measure", "--json", "--nodes=1", "--", "srun", "-N1", "-w", host, "sleep", "0.5"
    done = execute("salloc", "--nodelist=host2,host3", "--exclusive", *SOLVEMETER, *words)
    result = strict_json(done.stdout)
    assert (result["energy_measured"], result["energy_complete"]) == (True, is_complete)


def test_a_size_in_percent_is_of_the_allocated_nodes_memory():
    percent = 100 * 8 * 800**2 / machine.total_memory_bytes()
    # The hosts share one memory, so the login node's process is made to see almost none of it.
    little_memory = (
        "from solvemeter.harness import machine\n"
        "machine.total_memory_bytes = machine.available_memory_bytes = lambda: 1000\n"
        "from solvemeter.benchmarks.cli.main import main; main()"
    )
    run = "run", f"--size={percent:.7f}%", "--grid=1x1", "--json"
    done = execute("salloc", "--nodelist=host2", sys.executable, "-c", little_memory, *run)
    assert done.returncode == 0, done.stderr
    assert strict_json(done.stdout)["size"] == 768  # It is rounded down to a multiple of 768.


def test_the_frequency_is_set_on_the_allocated_node():
    sysfs = Sysfs(Path("/run/cluster/host2/sys"))
    sysfs.adjustable()
    try:
        show = f"cat {os.environ['SOLVEMETER_SYSFS']}/devices/system/cpu/cpufreq/*/scaling_m* >seen"
        words = "measure", "--json", "--cpu-frequency=1200", "--", "srun", "-n1", "sh", "-c", show
        result = strict_json(on_login_node(*words))
        assert (result["cpu_frequency_mhz"], result["energy_complete"]) == (1200, True)
        assert Path("seen").read_text().split() == ["1200000"] * 4
        assert sysfs.limits() == UNLIMITED
    finally:
        shutil.rmtree(sysfs.root / "devices")


def test_run_sets_the_frequency_on_the_allocated_node():
    sysfs = Sysfs(Path("/run/cluster/host2/sys"))
    sysfs.adjustable()
    try:
        result = strict_json(on_login_node("run", "--size=100", "--json", "--cpu-frequency=1200"))
        assert (result["cpu_frequency_mhz"], result["status"]) == (1200, "passed")
        assert sysfs.limits() == UNLIMITED
    finally:
        shutil.rmtree(sysfs.root / "devices")


@pytest.fixture
def _hardware_threads(monkeypatch, tmp_path):
    """Run a second Slurm, to which host2 has 2 sockets, each with 4 cores of 2 hardware threads.

    Its slurmd sees that topology and works out each task's CPUs. Only the system call that binds
    the task does nothing, since this machine may lack those CPUs.
    """
    Path("unbound.c").write_text("int sched_setaffinity(void) { return 0; }")
    assert execute("cc", "-shared", "unbound.c", "-o", "unbound.so").returncode == 0
    Path("slurm.conf").write_text(SECOND_SLURM.format(folder=tmp_path))
    node = {"HWLOC_SYNTHETIC": "pack:2 core:4 pu:2", "LD_PRELOAD": str(tmp_path / "unbound.so")}
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        with running(["slurmctld", "-D"]), running(["enter-host", "host2", "slurmd", "-D"], node):
            wait_until(lambda: execute("sinfo", "-h", "-o", "%T").stdout.split() == ["idle"])
            yield


@pytest.mark.usefixtures("_hardware_threads")
def test_srun_gives_each_thread_a_core_of_its_own():
    for allocation, ranks, threads in [("--exclusive", 6, 1), ("--exclusive", 2, 4), ("-n4", 2, 1)]:
        words = "launch", "--launcher=srun", f"--ranks={ranks}", f"--threads={threads}", "--"
        masks = on_login_node(*words, "printenv", "SLURM_CPU_BIND_LIST", allocation=allocation)
        cpus = [int(mask, 16) for mask in masks.split()[0].split(",")]
        cores = [{cpu // 2 for cpu in range(16) if mask >> cpu & 1} for mask in cpus]
        assert list(map(len, cores)) == [threads] * ranks
        assert len(set().union(*cores)) == ranks * threads

    # More ranks than the allocation has cores still start.
    words = "launch", "--launcher=srun", "--ranks=4", "--", "hostname"
    assert on_login_node(*words, allocation="-n4").split() == ["host2"] * 4
