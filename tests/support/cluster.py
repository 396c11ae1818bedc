"""The truth about the mock cluster of .ci/cluster."""

import os
from collections import Counter
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.storage.run_file import TABLES, read_run

from support.commands import execute, ranks_among

WATTS = {"host1": 100, "host2": 200, "host3": 300}
HOSTS = list(WATTS)
# The meters step every 4 ms, so a run must last for its energy to be known to 1%.
LASTING = "--size 3000 --block 100 --repeat 3"


def joules_by_node(run):
    energy = run.tables["energy"]
    nodes, joules = (energy[name][energy["in_total"]] for name in ("node", "energy_joules"))
    return {node: joules[nodes == node].sum() for node in nodes}


def assert_true_energy(path, hosts=HOSTS):
    run = read_run(Path(path), TABLES)
    truth = {host: WATTS[host] * run.result.seconds for host in hosts}
    assert joules_by_node(run) == pytest.approx(truth, rel=0.01), run.result.notes
    assert run.result.energy_joules == pytest.approx(sum(truth.values()), rel=0.01)
    assert (run.result.energy_measured, run.result.energy_complete) == (True, True)


def assert_placed(path, *counts):
    """By the result, and by what each process says of itself."""
    run = read_run(Path(path), TABLES)
    expected = dict(zip(HOSTS, counts, strict=False))
    assert run.result.ranks_by_host == Counter(run.tables["ranks"]["node"]) == expected
    assert run.result.status == "passed"


def ranks_on(host):
    network = _network_of(int(Path("/run/cluster", host, "pid").read_text()))
    ranks = ranks_among(psutil.process_iter())
    return [rank for rank in ranks if _network_of(rank.pid) == network]


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net").resolve().name


def reset_hosts():
    if os.environ["SLURM_CONF"]:
        execute("scancel", "--me")
    for host in HOSTS:
        assert execute("boot-host", host).returncode == 0
