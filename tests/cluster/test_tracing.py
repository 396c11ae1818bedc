"""A trace reaches the ranks on every host, and puts them on one clock."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from solvemeter.harness.storage.run_file import TABLES, read_run

from support.cluster import HOSTS, assert_true_energy
from support.commands import (
    SOLVEMETER,
    execute,
    has_recorded,
    in_background,
    result_of,
    strict_json,
    wait_until,
)
from support.programs import DEBIAN_MPIS, IMBALANCE, OWN_MPI, traced

ON_EVERY_HOST = "-n", "3", "-host", ",".join(HOSTS)


def command_of(mpi, seconds=0.05):
    program = mpi.build(IMBALANCE.with_suffix(".c"))
    return mpi.program("mpiexec"), *ON_EVERY_HOST, str(program), str(seconds)


def assert_on_one_clock():
    """No rank leaves a reduction before all have entered it."""
    run = read_run(Path("t.h5"), TABLES)
    assert run.result.ranks_by_host == dict.fromkeys(HOSTS, 1)
    bursts = run.tables["bursts"]
    entered, lengths = (
        bursts[name][bursts["call"] == "MPI_Allreduce"].reshape(3, 10)
        for name in ("end_seconds", "call_seconds")
    )
    assert np.min((entered + lengths).min(axis=0) - entered.max(axis=0)) > -0.005
    assert run.result.load_balance == pytest.approx(2 / 3, abs=0.1)


def test_with_the_hosts_named_to_the_launcher():
    traced("trace -o t.h5 --json --", *command_of(OWN_MPI))
    assert_on_one_clock()
    assert_true_energy("t.h5")


@pytest.mark.parametrize("mpi", [OWN_MPI, DEBIAN_MPIS[0]], ids=str)
def test_hosts_that_only_a_script_knows_are_traced_and_their_energy_is_missed_aloud(mpi):
    script = f"OMPI_MCA_plm_rsh_agent=on-host {shlex.join(command_of(mpi, 0.02))}"
    result = traced("trace -o t.h5 --json -- sh -c", script)
    assert_on_one_clock()
    assert result["energy_complete"] is False
    assert any(note.startswith("host2, host3: the ranks there") for note in result["notes"])


def test_a_trace_that_loses_a_host_is_interrupted_whatever_its_launcher_returns():
    words = "trace -o t.h5 --json --", *command_of(OWN_MPI, 5)
    with in_background(*words) as trace:
        wait_until(lambda: has_recorded("Started", 3))
        execute("kill-host", "host3")
        result = strict_json(trace.communicate(timeout=60)[0])
    assert (result["status"], result["error"]) == ("interrupted", "host3 was lost")


def test_hosts_that_do_not_share_the_spool_are_named():
    command = command_of(OWN_MPI, 0.001)
    result = traced("trace -o t.h5 --spool-dir /run/cluster/tmp --json --", *command)
    assert (result["ranks"], result["load_balance"]) == (3, None)
    assert any(note.startswith("ranks 1, 2 left no record") for note in result["notes"])


@pytest.mark.skipif(not Path("/run/cluster/slurm.conf").exists(), reason="it needs Slurm")
def test_under_srun():
    program, seconds = command_of(OWN_MPI)[-2:]
    srun = (
        "srun",
        "--mpi=pmix" if OWN_MPI.is_open_mpi else "--mpi=pmi2",
        "-n",
        "3",
        program,
        seconds,
    )
    done = execute("salloc", "--nodes=3", *SOLVEMETER, "trace", "-o", "t.h5", "--", *srun)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_on_one_clock()
    assert result_of("show t.h5")["energy_complete"]
