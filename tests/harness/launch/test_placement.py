import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import InputError
from solvemeter.harness.launch import allocation
from solvemeter.harness.launch.allocation import available_hosts
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement

from support.commands import write_program


def hosts_of(nodes, cores):
    return {f"node{number}": cores for number in range(nodes)}


@given(
    st.integers(1, 900), st.integers(1, 16), st.integers(2, 48), st.sampled_from(["fill", "span"])
)
def test_every_node_gets_ranks_and_span_keeps_them_within_one(ranks, nodes, cores, policy):
    counts = Placement(ranks, policy, hosts_of(nodes, cores)).ranks_by_host.values()
    assert (sum(counts), len(counts)) == (ranks, min(ranks, nodes))
    assert max(counts) <= max(cores, -(-ranks // nodes))
    assert policy == "fill" or max(counts) - min(counts) <= 1


@pytest.mark.parametrize(
    ("job", "counts"),
    [
        (Placement(9, "span", hosts_of(4, 48)), [3, 2, 2, 2]),
        (Placement(100, "span", hosts_of(16, 48)), [7] * 4 + [6] * 12),
        (Placement(100, "fill", hosts_of(3, 48)), [48, 48, 4]),
        (Placement(6, "span", {"small": 2, "large": 8}), [2, 4]),
    ],
)
def test_shares(job, counts):
    assert list(job.ranks_by_host.values()) == counts


@pytest.mark.parametrize(
    "text",
    [
        "b\nb\na\n",
        "b\na\nb",
        "# ours\nb slots=2 max_slots=9\n\na\n",
        "\ufeffb:2\r\na:1\r\n",
        "b\tslots = 2\nidle slots=0\n  a  # small\n",
    ],
)
def test_host_files(monkeypatch, text):
    Path("hosts").write_bytes(text.encode())
    assert list(available_hosts(["mpiexec", "--hostfile", "hosts"]).items()) == [("b", 2), ("a", 1)]
    for variable in ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "hosts")
            assert available_hosts() == {"b": 2, "a": 1}


def test_a_host_file_without_hosts_is_not_taken_for_this_machine():
    Path("hosts").write_text("# none yet\n")
    with pytest.raises(InputError, match="names no host"):
        available_hosts(["mpiexec", "--hostfile", "hosts"])


def test_slurms_counts_follow_the_order_of_its_list(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "z[08-09,11],a1")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "48(x3),8")
    assert list(available_hosts().items()) == [("z08", 48), ("z09", 48), ("z11", 48), ("a1", 8)]


# Both nodes have 8 cores of 2 hardware threads, but on the second a CPU is a whole core.
THREADS, CORES = (f"NodeName=far CoresPerSocket=4 CPUTot={n} Sockets=2 Boards=1" for n in (16, 8))


@pytest.mark.parametrize(
    ("node", "cpus", "limit", "asked_cores", "cores", "is_one_to_a_core"),
    [
        (THREADS, 16, "", None, 8, True),
        (THREADS, 6, "", None, 3, True),
        (THREADS, 1, "", None, 1, True),
        (THREADS, 4, "1", None, 4, True),
        (THREADS, 16, "", 16, 16, False),
        (CORES, 8, "", None, 8, False),
        (CORES, 1, "", None, 1, False),
        ("slurm_load_node error: Access/permission denied", 16, "", None, 16, False),
    ],
)
def test_slurms_cpus_may_be_hardware_threads(
    monkeypatch, tmp_path, node, cpus, limit, asked_cores, cores, is_one_to_a_core
):
    write_program(tmp_path / "scontrol", f"#!/bin/sh\necho '{node}'")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = {"JOB_ID": 1, "JOB_NODELIST": "far", "JOB_CPUS_PER_NODE": cpus, "THREADS_PER_CORE": limit}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    allocation._describe_slurm_nodes.cache_clear()
    placement = Placement(cores, cores_per_node=asked_cores)
    assert placement.cores_by_host == {"far": cores}
    command = Launcher("srun", ("srun",)).plan(placement).command
    assert ("--threads-per-core=1" in command) == is_one_to_a_core


def test_a_shell_under_srun_is_no_rank_but_what_mpiexec_starts_there_is(monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert is_under_launcher()
    monkeypatch.setenv("SLURM_PTY_PORT", "4242")
    assert not is_under_launcher()
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    assert is_under_launcher()
