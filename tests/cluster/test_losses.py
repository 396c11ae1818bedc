"""Losing a host's ranks, a whole host, or only its voice."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import numpy as np
import psutil
import pytest

from solvemeter.harness.launch import processes
from solvemeter.harness.storage.run_file import TABLES, read_run
from solvemeter.solvers.resilience.disk import checkpoints_in

from support.cluster import WATTS, assert_true_energy, joules_by_node, ranks_on
from support.commands import (
    SOLVEMETER,
    execute,
    has_recorded,
    in_background,
    needs_ulfm,
    result_of,
    solvemeter,
    strict_json,
    wait_until,
)

SLOW = "--size 1800 --block 9 --json -o run.h5"
SAVED = "--checkpoint-dir saved --checkpoint-every 20"


def await_solve():
    wait_until(lambda: has_recorded('"solve",0]'))


def await_energy_of(host):
    """Wait for two more samples of a host, since one that is lost before them has no energy."""
    (journal,) = Path().glob(f"*.spool-*/{host}.samples")
    known = len(journal.read_text())
    wait_until(lambda: journal.read_text()[known:].count('"sample","rapl"') >= 2)


def await_checkpoint():
    wait_until(lambda: len(checkpoints_in(Path("saved"))) > 1)


def outcome_of(run):
    return strict_json(run.communicate(timeout=120)[0]), run.returncode


@pytest.fixture(autouse=True)
def _allocation(monkeypatch, tmp_path):
    (tmp_path / "nodes").write_text("host1:2\nhost2:2\nhost3:2\n")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))


@needs_ulfm
def test_a_host_whose_ranks_all_die_is_still_metered():
    with in_background(
        f"run {SLOW} --solver ime --grid 1x2 --tolerance 2 --fault-mode kill"
    ) as run:
        await_solve()
        for rank in ranks_on("host2"):
            rank.kill()
        result, exit_code = outcome_of(run)
    assert (exit_code, result["restarts"], result["faults_recovered"] >= 1) == (0, 0, True)
    assert_true_energy("run.h5")


def is_solving(process):
    """Tell a solve's rank from the launcher's other processes, some of which end at once."""
    with suppress(psutil.NoSuchProcess):
        return "rank" in process.cmdline()
    return False


def test_a_rank_that_dies_in_a_restart_leads_to_another():
    with in_background(f"run {SLOW} {SAVED} --grid 1x3") as run:
        await_checkpoint()
        execute("kill-host", "host3")
        wait_until(lambda: has_recorded("AttemptBegan", 2))
        wait_until(lambda: next(filter(is_solving, ranks_on("host2")), None)).kill()
        result, exit_code = outcome_of(run)
    assert (exit_code, result["status"], result["restarts"]) == (0, "passed", 2)


def test_a_host_that_falls_silent_while_mpi_starts_is_in_the_time_and_the_energy():
    # The limit on MPI's start is a minute, which the test need not wait for.
    impatient = "from solvemeter.benchmarks.run import restarts; restarts._MIN_START_SECONDS = 0"
    program = f"{impatient}; from solvemeter.benchmarks.cli.main import main; main()"
    words = f"run {SLOW} {SAVED} --size 600 --grid 1x3 --recovery-timeout 8".split()
    with processes.running([sys.executable, "-c", program, *words], stdout=PIPE) as run:
        wait_until(lambda: [rank for rank in ranks_on("host3") if "rank" in rank.cmdline()])
        execute("kill-host", "--cut", "host3")
        result, exit_code = outcome_of(run)
    assert (exit_code, result["restarts"], result["energy_complete"]) == (0, 1, False)
    assert result["seconds"] > result["restart_lost_seconds"] > 8
    joules = joules_by_node(read_run(Path("run.h5"), TABLES))
    for host in ("host1", "host2"):
        assert joules[host] == pytest.approx(WATTS[host] * result["seconds"], rel=0.01)
    solvemeter("report run.h5 -o report.html")
    assert "not shown, because it is partly missing" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ("--solver lu", []),
        pytest.param("--solver ime --tolerance 1 --fault-mode kill", [], marks=needs_ulfm),
        ("--solver lu --recovery-timeout 5", ["--cut"]),
    ],
)
def test_a_run_that_loses_a_host_goes_on_from_its_checkpoint(options, loss):
    with in_background(f"run {SLOW} {SAVED} --grid 1x3 {options} --solution x.npy") as run:
        await_checkpoint()
        execute("kill-host", *loss, "host3")
        result, exit_code = outcome_of(run)
    assert (exit_code, result["status"], result["restarts"]) == (0, "passed", 1)
    assert (set(result["ranks_by_host"]), result["gflops"]) == ({"host1", "host2"}, None)
    assert result["resumed_from_step"] >= 20
    assert 0 < result["restart_lost_seconds"] < result["seconds"]
    assert any(note.startswith("attempt 1 ended: host3 was lost") for note in result["notes"])
    joules = joules_by_node(read_run(Path("run.h5"), TABLES))
    for host in ("host1", "host2"):
        assert joules[host] == pytest.approx(WATTS[host] * result["seconds"], rel=0.01)
    assert (joules["host3"] > 0, result["energy_complete"]) == (True, False)
    result_of("run --size 1800 --grid 1x1 --solution whole.npy")
    np.testing.assert_allclose(np.load("x.npy"), np.load("whole.npy"), atol=1e-8)


@pytest.mark.parametrize(("loss", "cause"), [([], ""), (["--cut"], " (host2 was silent for 4 s)")])
def test_without_checkpoints_a_lost_host_is_recorded_in_time(loss, cause):
    with in_background(f"run {SLOW} --grid 1x3 --recovery-timeout 5") as run:
        await_solve()
        await_energy_of("host2")
        execute("kill-host", *loss, "host2")
        lost_at = time.time()
        result, exit_code = outcome_of(run)
    assert (exit_code, result["status"]) == (1, "unrecoverable")
    assert result["error"].startswith(f"host2 was lost{cause}")
    assert Path("run.h5").stat().st_mtime - lost_at < 20
    assert joules_by_node(read_run(Path("run.h5"), TABLES)).keys() == WATTS.keys()
    wait_until(lambda: not ranks_on("host1") and not ranks_on("host3"), 10)


@pytest.mark.parametrize("nodes", ["host1\nhost2\n", "host2\nhost3\n"], ids=["inside", "login"])
def test_a_mistyped_option_of_the_launcher_is_no_lost_host(nodes, tmp_path):
    (tmp_path / "nodes").write_text(nodes)
    result = result_of(f"run --size 100 {SAVED} --launcher-option=--no-such-option", exit_code=1)
    assert (result["status"], result["restarts"]) == ("failed", 0)
    assert "lost" not in result["error"]


@needs_ulfm
def test_under_the_users_mpiexec_a_lost_host_leaves_a_result_file():
    launcher = "mpiexec -n 3 --map-by node --with-ft ulfm --mca async_mpi_finalize 1"
    words = *SOLVEMETER, "run", *SLOW.split(), "--fault-mode", "kill"
    with processes.running([*launcher.split(), *words]):
        await_solve()
        execute("kill-host", "host2")
        wait_until(Path("run.h5").exists)
    assert read_run(Path("run.h5")).result.status in ("unrecoverable", "interrupted")


@needs_ulfm
@pytest.mark.parametrize(
    ("ending", "home"),
    [("mpiexec", "."), ("SIGTERM", "."), ("SIGKILL", "."), ("none", "/dev/shm/home")],
)
def test_a_host_that_does_not_see_the_output_keeps_its_energy_and_its_bursts(ending, home):
    """Each host has a /dev/shm of its own, so in the last case the hosts share no folder."""
    output, home = Path(f"/dev/shm/{ending}.h5"), str(Path(home).absolute())
    program = f"""
import os, pathlib, time, solvemeter
os.makedirs({home!r}, exist_ok=True)
os.environ["HOME"] = {home!r}
with solvemeter.Session({str(output)!r}) as session:
    for _ in range(100):
        session.comm.Barrier()
    time.sleep(1)
    pathlib.Path("begun").touch()
    time.sleep({0 if ending == "none" else 60})
    session.comm.Barrier()
session.comm.Barrier()
assert not list(pathlib.Path({home!r}).glob(".solvemeter-*"))
"""
    launcher = ["mpiexec", "-n", "2", "--host", "host1,host2"]
    with processes.running([*launcher, sys.executable, "-c", program]) as job:
        wait_until(Path("begun").exists)
        if ending == "mpiexec":
            job.terminate()  # It passes SIGTERM on to one host after the other.
        elif ending != "none":
            for process in psutil.process_iter(["cmdline"]):
                if process.info["cmdline"] == [sys.executable, "-c", program]:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.Signals[ending])
        assert (job.wait(30) == 0) == (ending == "none")
    if ending == "SIGKILL":
        result_of(f"recover {output}")
    run = read_run(wait_until(lambda: output.exists() and output), TABLES)
    joules, bursts = joules_by_node(run), run.tables["bursts"]
    assert joules["host2"] == pytest.approx(2 * joules["host1"], rel=0.05)
    assert run.result.energy_complete
    assert ((bursts["rank"] == 1) & (bursts["call"] == "MPI_Barrier")).sum() >= 100
    wait_until(lambda: not list(Path().glob(".solvemeter-*")), 10)


@pytest.mark.parametrize(
    "options",
    [
        "",
        pytest.param(
            "--tolerance 1 --protection reconstruction --fault-mode kill", marks=needs_ulfm
        ),
    ],
)
def test_cg_loses_a_host_and_goes_on_from_its_checkpoint(options):
    saving = "--checkpoint-dir saved --checkpoint-every 2"
    with in_background(f"run --solver cg --poisson 72 {saving} --grid 1x3 {options} --json") as run:
        await_checkpoint()
        execute("kill-host", "host3")
        result, exit_code = outcome_of(run)
    assert (exit_code, result["restarts"], set(result["ranks_by_host"])) == (
        0,
        1,
        {"host1", "host2"},
    )
    assert (result["resumed_from_step"] >= 2, result["relative_error"] < 1e-6) == (True, True)
