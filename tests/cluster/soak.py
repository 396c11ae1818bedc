"""End jobs of every kind at random moments, and check what each of them leaves.

    sudo env PATH="$PWD/.venv/bin:$PATH" PYTHONPATH=tests PROCTRACK=pgid \\
      .ci/cluster/with-cluster --slurm 3 python tests/cluster/soak.py --jobs 100

Each job must leave a readable result, by itself or through `recover`. Each host's energy must be
within 1% of its meter's truth up to its last sample, no process may hang, and no limit may stay.
"""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from itertools import product
from pathlib import Path

import click
import numpy as np
import psutil

from solvemeter.harness.launch import processes
from solvemeter.harness.storage.run_file import TABLES, read_run

from support.cluster import HOSTS, WATTS, joules_by_node, reset_hosts
from support.commands import SOLVEMETER, execute, has_recorded, wait_until, write_program
from support.sysfs import UNLIMITED, Sysfs

ENDINGS = ("SIGTERM", "SIGKILL", "scancel", "lost host")
# A simulated meter steps every 4 ms, and later than that when the shared cores are busy.
_METER_STEP_SECONDS = 0.03
_END_SECONDS = 120
_MARK = "SOLVEMETER_SOAK_JOB"
_LOOP = """
import time
from mpi4py import MPI
for _ in range(1500): MPI.COMM_WORLD.Barrier(); time.sleep(0.01)
"""
_SESSION = f"import solvemeter\nwith solvemeter.Session('job.h5'): exec({_LOOP!r})"
_OURS, _PYTHON = shlex.join(SOLVEMETER), shlex.join([sys.executable, "-c"])
_RANKS, _LIMITS = "mpiexec -n 3 --map-by node", "--cpu-frequency 1500 --power-cap 80"
_REPEATED = f"{_OURS} run --size 600 --grid 1x3 --repeat 1000 -o job.h5 --recovery-timeout 5"
KINDS = {
    "run": _REPEATED,
    "run under mpiexec": f"{_RANKS} {_REPEATED}",
    "run with checkpoints": f"{_OURS} run --size 2400 --block 8 --grid 1x3 -o job.h5 "
    "--checkpoint-dir saved --checkpoint-every 5 --recovery-timeout 5",
    "campaign job": f"{_OURS} measure -o job.h5 --nodes 3 {_LIMITS} -- {_REPEATED}",
    "measure": f"{_OURS} measure -o job.h5 --nodes 3 {_LIMITS} -- sleep 12",
    "trace": f"{_OURS} trace -o job.h5 --nodes 3 {_LIMITS} -- {_RANKS} {_PYTHON} "
    + shlex.quote(_LOOP),
    "Session": f"{_RANKS} {_PYTHON} {shlex.quote(_SESSION)}",
    "monitor": f"{_OURS} monitor -o job.h5 --seconds 8",
}


def members(mark):
    """Every process of the job, on any host, as a batch system's control groups would have it."""
    found = []
    for process in psutil.process_iter(["environ", "cwd", "name", "status"]):
        is_marked = (process.info["environ"] or {}).get(_MARK) == mark
        is_there = process.info["cwd"] == mark and process.pid != os.getpid()
        is_daemon = process.info["name"].startswith("slurm")
        if (is_marked or is_there) and not is_daemon and process.info["status"] != "zombie":
            found.append(process)
    return found


def signal_all(mark, number):
    for process in members(mark):
        with suppress(psutil.Error):
            process.send_signal(number)


def start_and_end(kind, ending, delay_seconds, draw):
    mark = str(Path.cwd())
    script = write_program(Path("job.sh").absolute(), f"#!/bin/bash\n{KINDS[kind]}\n")
    Path("nodes").write_text("".join(f"{host}:2\n" for host in HOSTS))
    if ending == "scancel":
        command, environment = ["sbatch", "-N3", "--exclusive", "-o", "log", script], {}
    else:
        command, environment = [script], {"PBS_NODEFILE": f"{mark}/nodes"}
    with Path("log").open("a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with processes.running(command, environment | {_MARK: mark}, **streams):
            wait_until(lambda: has_recorded("Described"), _END_SECONDS)
            time.sleep(delay_seconds)
            if ending == "scancel":
                execute("scancel", "--me")
                wait_until(lambda: not execute("squeue", "-h").stdout, _END_SECONDS)
            elif ending == "lost host":
                execute("kill-host", draw.choice(HOSTS[1:]))
                # A job that had not yet used that host, or starts again without it, goes on.
                with suppress(AssertionError):
                    wait_until(lambda: not members(mark), 20)
                signal_all(mark, signal.SIGTERM)
            else:
                signal_all(mark, getattr(signal, ending))
            if ending == "SIGKILL":  # Some may have started others meanwhile.
                wait_until(lambda: signal_all(mark, signal.SIGKILL) or not members(mark))
            wait_until(lambda: not members(mark), _END_SECONDS)


def check():
    """Return how the result came about, and the largest error of any host's energy."""
    is_by_itself = Path("job.h5").exists() and not list(Path().glob("*.spool-*"))
    done = execute(*SOLVEMETER, "recover", "job.h5", "--json")
    assert done.returncode == 0, done.stderr
    run = read_run(Path("job.h5"), TABLES)
    assert json.loads(done.stdout)["status"] == run.result.status
    assert not list(Path().glob("*.spool-*")), "a spool is left"
    errors, phases, sensors = [0.0], run.tables["phases"], run.tables["sensors"]
    metered = joules_by_node(run) if run.result.energy_measured else {}
    for host, joules in metered.items():
        sensor = np.flatnonzero((sensors["node"] == host) & (sensors["meter"] == "rapl"))
        times = run.tables["samples"]["time_seconds"][
            np.isin(run.tables["samples"]["sensor"], sensor)
        ]
        start, end = phases["start_seconds"][0], phases["end_seconds"][-1]
        covered = (
            (start, end) if run.result.energy_complete else np.clip(times[[0, -1]], start, end)
        )
        seconds = covered[1] - covered[0]
        error_seconds = abs(joules / WATTS[host] - seconds)
        # Up to the end of the run, a last interval without a sample may have been filled in.
        error_seconds = min(error_seconds, abs(joules / WATTS[host] - (end - covered[0])))
        assert error_seconds <= max(0.01 * seconds, _METER_STEP_SECONDS), (host, joules, seconds)
        errors += [error_seconds / seconds] if seconds >= 1 else []
    # Only a job that was ended before its work began may have no energy.
    assert metered or set(phases.get("phase", ())) <= {"startup"} or run.result.seconds < 0.2
    return (
        run.result.status,
        "by itself" if is_by_itself else "recovered",
        bool(metered),
        max(errors),
    )


def restore_hosts(ending):
    """SIGKILL or a lost host takes the guard too. The next job, or the epilogue, then restores."""
    reset_hosts()
    for host in HOSTS:
        sysfs = Sysfs(Path("/run/cluster", host, "sys"))
        if sysfs.limits() != UNLIMITED and ending != "SIGTERM":
            yield host
            execute("on-host", host, *SOLVEMETER, "restore")
        assert sysfs.limits() == UNLIMITED, f"{host} has stayed at {sysfs.limits()}"


def soak(cases, seed):
    """Yield a row for each job. Its last field is None, or says what went wrong."""
    draw = random.Random(seed)
    for host in HOSTS:
        Sysfs(Path("/run/cluster", host, "sys")).adjustable()
    for kind, ending in cases:
        folder, delay_seconds = tempfile.mkdtemp(prefix="soak-", dir="."), draw.uniform(0, 8)
        with chdir(folder):
            try:
                start_and_end(kind, ending, delay_seconds, draw)
                facts = check()
                yield kind, ending, *facts, len(list(restore_hosts(ending))), None
            except Exception as error:
                signal_all(str(Path.cwd()), signal.SIGKILL)
                with suppress(AssertionError):
                    list(restore_hosts("SIGKILL"))
                fault = f"{folder}, after {delay_seconds:.2f} s: {error!r}"
                yield kind, ending, "", "", False, 0, 0, fault
                continue
        shutil.rmtree(folder)


@click.command()
@click.option("--jobs", default=300, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--kind", type=click.Choice(list(KINDS)), multiple=True, help="[default: all]")
@click.option("--ending", type=click.Choice(ENDINGS), multiple=True, help="[default: all]")
def main(jobs, seed, kind, ending):
    cases = list(product(kind or KINDS, ending or ENDINGS))
    random.Random(seed).shuffle(cases)
    rows = []
    for row in soak((cases[number % len(cases)] for number in range(jobs)), seed):
        rows.append(row)
        print(*row, sep=" | ", flush=True)
    for outcome, count in sorted(Counter(row[1:4] for row in rows).items()):
        print(count, *outcome, sep="\t")
    faults = sum(row[-1] is not None for row in rows)
    print(f"{len(rows)} jobs, {faults} faults; {sum(row[4] for row in rows)} had metered energy")
    print(f"largest error of a host's energy over 1 s or more: {max(r[5] for r in rows):.2%}")
    print(f"jobs whose limits waited for `restore`: {sum(row[6] > 0 for row in rows)}")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
