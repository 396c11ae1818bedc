"""Energy accounting under a real Slurm with its database: ACCOUNTING=yes with-cluster ..."""

import os
import random
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from ClusterShell.NodeSet import NodeSet

from support.cluster import HOSTS, WATTS
from support.commands import (
    SOLVEMETER,
    execute,
    result_of,
    solvemeter,
    strict_json,
    wait_until,
    write_program,
)

pytestmark = pytest.mark.skipif(not os.environ.get("ACCOUNTING"), reason="it needs ACCOUNTING=yes")

JOB_SECONDS = int(os.environ.get("JOB_SECONDS", "3"))
USERS = ["daemon", "bin", "nobody"]
STATE = "/run/cluster/tmp/solvemeter"  # Each host has a /run/cluster/tmp of its own.
AWKWARD = 'a b";$(touch /run/cluster/ran)`\n  Nodes=host1 CPU_IDs=0-2 Mem=0 ü'
# The oracle notes the time before and after each call of the hook. The service inherits a high
# priority, since a reading that waits for a core that other tests are using has an uncertain time.
TIMED = """#!/bin/bash
before=$EPOCHREALTIME
/usr/bin/nice -n -19 {folder}/hook
echo $SLURM_JOB_ID $SLURMD_NODENAME $SLURM_SCRIPT_CONTEXT $before $EPOCHREALTIME >>{folder}/times
"""


@pytest.fixture
def site():
    """An accounting directory that belongs to a service account, with the hook installed."""
    folder = Path(tempfile.mkdtemp(dir="/run/cluster"))
    folder.chmod(0o755)
    (records := folder / "records").mkdir()
    shutil.chown(records, "games", "games")
    hook = solvemeter("accounting hook slurm", records, "--state-directory", STATE).stdout
    write_program(folder / "hook", hook)
    Path("/run/cluster/hook").write_text(TIMED.format(folder=folder))
    yield SimpleNamespace(records=records, times=folder / "times", hook=folder / "hook")
    execute("scancel", "--partition", "p")
    wait_until(lambda: not in_queue())
    for host in HOSTS:
        execute("enter-host", host, *SOLVEMETER, "accounting", "stop", "--state-directory", STATE)


def as_user(user):
    return "env", "-C", "/", "setpriv", "--reuid", user, "--regid", "nogroup", "--clear-groups"


def submit(user, script, *options):
    command = ["sbatch", "--parsable", "-D", "/", "-o", "/dev/null", *options, "--wrap", script]
    done = execute(*as_user(user), *command)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def in_queue(*options):
    return execute("squeue", "-h", "-o", "%i", *options).stdout.split()


def settled_jobs(site, count):
    """Run the collector until it has nothing left to do for this many jobs, and return them."""

    def if_settled():
        solvemeter("accounting collect", site.records)
        jobs = result_of("history", site.records)
        is_over = len(jobs) == count and not {"ended", "running"} & {job["status"] for job in jobs}
        running = (path.read_text() for path in site.records.glob("incoming/*.running"))
        is_idle = not any("job_id" in text for text in running)
        return is_over and is_idle and not any(site.records.glob("incoming/*.final")) and jobs

    return {job["job_id"]: job for job in wait_until(if_settled)}


def cores_by_host(job_id):
    cores = {}
    for line in execute("scontrol", "-d", "show", "job", job_id).stdout.splitlines():
        if line.startswith("     Nodes="):
            hosts, cpus = (word.partition("=")[2] for word in line.split()[:2])
            cores |= dict.fromkeys(NodeSet(hosts), len(NodeSet(f"x[{cpus}]")))
    return cores


def bounds_on_energy(times):
    """The least and the most that each job can have used, as each hook took its time somewhere."""
    calls = defaultdict(dict)
    for job_id, host, context, *span in map(str.split, times.read_text().splitlines()):
        calls[host].setdefault(job_id, {})[context] = list(map(float, span))
    bounds = defaultdict(lambda: [0.0, 0.0])
    for host, jobs in calls.items():
        cores = {job_id: cores_by_host(job_id)[host] for job_id in jobs}
        spans = {i: (call["prolog_slurmd"], call["epilog_slurmd"]) for i, call in jobs.items()}
        moments = sorted(t for begin, end in spans.values() for t in (*begin, *end))
        for early, late in pairwise(moments):
            surely = {i for i, (begin, end) in spans.items() if begin[1] <= early < end[0]}
            maybe = {i for i, (begin, end) in spans.items() if begin[0] <= early < end[1]}
            joules = WATTS[host] * (late - early)
            for i in maybe:
                bounds[i][0] += joules * cores[i] * (i in surely) / sum(cores[j] for j in maybe)
                bounds[i][1] += joules * cores[i] / sum(cores[j] for j in surely | {i})
    return bounds


def test_fifty_jobs_of_several_users_get_their_true_energy(site):
    # The services start first, so that each timed call of the hook is brief.
    assert execute("srun", "-N", 3, "true").returncode == 0
    (first,) = settled_jobs(site, 1)
    draw, asked = random.Random(1), {}
    for number in range(46):
        nodes, user = draw.choice([1, 1, 1, 1, 2, 3]), draw.choice(USERS)
        options = ["-N", nodes, "-n", nodes + draw.choice([0, 0, 1]), "-A", f"project{number % 2}"]
        options += ["--exclusive"] * (number % 8 == 0) + ["--comment", "Mine"] * (number == 5)
        status = {3: "cancelled", 4: "failed"}.get(number % 9, "completed")
        script = "sleep 600" if status == "cancelled" else f"sleep {JOB_SECONDS}"
        script += "; false" * (status == "failed")
        name = AWKWARD if nodes == 2 else f"job{number}"
        asked[submit(user, script, *options, "-J", name)] = {
            **{"user": user, "account": f"project{number % 2}", "queue": "p", "name": name},
            **{"nodes": nodes, "status": status, "energy_complete": True},
        }
    array = submit("bin", f"sleep {JOB_SECONDS}", "--array", "1-4")
    for job_id in (job_id for job_id, job in asked.items() if job["status"] == "cancelled"):
        wait_until(lambda i=job_id: has_run_long_enough(i), 40 * JOB_SECONDS)
        execute("scancel", job_id)
    wait_until(lambda: not in_queue(), 40 * JOB_SECONDS)
    jobs = settled_jobs(site, 51)
    del jobs[first]

    assert {i: {key: jobs[i][key] for key in asked[i]} for i in asked} == asked
    assert not Path("/run/cluster/ran").exists()
    assert len(result_of("history", site.records, "-j", array)) == 4
    bounds = bounds_on_energy(site.times)
    for job_id, job in jobs.items():
        least, most = bounds[job_id]
        assert 0.99 * least < job["energy_joules"] < 1.01 * most, job
        assert job["cpu_energy_joules"] == pytest.approx(job["energy_joules"])
    alone = [job for job in jobs.values() if not job["node_shared"]]
    assert 6 <= len(alone) < 30
    assert {job["energy_share"] for job in jobs.values() if job["node_shared"]} == {"cores"}
    for job in alone:
        watts = sum(WATTS[host] for host in job["hosts"].split(","))
        assert job["mean_power_watts"] == pytest.approx(watts, rel=0.1)
    errors = sorted(abs(2 * job["energy_joules"] / sum(bounds[i]) - 1) for i, job in jobs.items())
    print(f"errors: median {errors[25]:.2%}, from {errors[0]:.2%} to {errors[-1]:.2%}")

    for node in result_of("accounting nodes", site.records):
        truth = WATTS[node["node"]] * node["sampled_seconds"]
        assert node["energy_joules"] == pytest.approx(truth, rel=0.01)
        parts = node["jobs_energy_joules"] + node["idle_energy_joules"]
        assert parts == pytest.approx(node["energy_joules"], rel=1e-9)

    assert_slurm_has_the_energy(jobs, commented=[*asked][5])
    assert_users_can_only_read(site, jobs)
    assert execute("sinfo", "-h", "-p", "p", "-o", "%T").stdout == "idle\n"


def has_run_long_enough(job_id):
    elapsed = execute("squeue", "-h", "-j", job_id, "-t", "R", "-o", "%M").stdout.strip()
    return elapsed > f"0:{JOB_SECONDS:02}"


def assert_slurm_has_the_energy(jobs, commented):
    columns = "JobIDRaw,State,Start,End,Comment,AdminComment"
    Path("sacct.txt").write_text(
        execute("sacct", "-aP", "-o", columns, "-j", ",".join(jobs)).stdout
    )
    solvemeter("import sacct sacct.txt -o sacct.h5")
    for job in (imported := result_of("history sacct.h5")):
        recorded = jobs[job["job_id"]]
        assert job["energy_joules"] == round(recorded["energy_joules"])
        labels = "status", "energy_share", "energy_scope", "energy_complete"
        assert [job[name] for name in labels] == [recorded[name] for name in labels]
    assert len(imported) == len(jobs)
    for job_id, job in jobs.items():
        for_users, for_root = comments_of(job_id)
        assert for_root.startswith(f"solvemeter(joules={job['energy_joules']:.0f} ")
        assert for_users == ("Mine" if job_id == commented else for_root)


def comments_of(job_id):
    lines = execute("sacct", "-aXPn", "-o", "JobIDRaw,Comment,AdminComment", "-j", job_id).stdout
    return next(line.split("|")[1:] for line in lines.splitlines() if line.startswith(f"{job_id}|"))


def assert_users_can_only_read(site, jobs):
    environment = {"SOLVEMETER_ACCOUNTING": str(site.records), "LOGNAME": "nobody"}
    done = execute(*as_user("nobody"), *SOLVEMETER, "history", "--last", "--json", env=environment)
    own = (job for job in jobs.values() if job["user"] == "nobody")
    assert strict_json(done.stdout) == [max(own, key=lambda job: job["end_unix_seconds"])]
    found = execute(*as_user("nobody"), "find", site.records, "-writable")
    assert (found.returncode, found.stdout) == (0, "")
    assert {path.owner() for path in site.records.rglob("*")} == {"games"}


def test_a_job_keeps_what_was_measured_on_a_node_that_goes_down(site):
    job_id = submit("bin", "sleep 100", "-w", "host2,host3", "--no-requeue")

    def published():
        return result_of("history", site.records)

    (before,) = wait_until(lambda: [j for j in published() if (j["energy_joules"] or 0) > 2000])
    assert (before["status"], before.get("end_unix_seconds")) == ("running", None)
    execute("kill-host", "host3")
    execute("scontrol", "update", "NodeName=host3", "State=DOWN", "Reason=crash")
    wait_until(lambda: not in_queue())
    execute("boot-host", "host3")
    later = submit("bin", "sleep 1", "-w", "host3")
    jobs = settled_jobs(site, 2)

    assert (jobs[job_id]["status"], jobs[job_id]["hosts"]) == ("failed", "host2,host3")
    assert jobs[job_id]["energy_joules"] >= before["energy_joules"]
    assert (jobs[job_id]["energy_complete"], jobs[job_id].get("mean_power_watts")) == (False, None)
    assert comments_of(job_id)[1].endswith(" partial)")
    assert not jobs[later]["node_shared"]
    assert jobs[later].get("mean_power_watts") == pytest.approx(300, rel=0.05), jobs[later]


def test_a_job_whose_epilog_never_runs_takes_nothing_from_the_next(site):
    hook = Path("/run/cluster/hook")
    installed = hook.read_text()
    write_program(
        hook, installed.replace("\n", "\n[[ $SLURM_SCRIPT_CONTEXT = epilog* ]] && exit\n", 1)
    )
    submit("bin", "sleep 3", "-w", "host2")
    wait_until(lambda: not in_queue())
    write_program(hook, installed)
    later = submit("bin", "sleep 1", "-w", "host2")
    job = settled_jobs(site, 2)[later]
    assert (job["node_shared"], job["mean_power_watts"]) == (False, pytest.approx(200, rel=0.05))


def test_a_service_that_hangs_or_cannot_start_drains_no_node(site):
    submit("bin", "true", "-w", "host2")
    settled_jobs(site, 1)
    (service,) = (
        each for each in psutil.process_iter(["cmdline"]) if "serve" in each.info["cmdline"]
    )
    service.suspend()
    site.hook.write_text(site.hook.read_text().replace(SOLVEMETER[0], "/no/python"))
    try:
        assert execute("srun", "-w", "host2,host3", "true").returncode == 0
        wait_until(lambda: not in_queue())
    finally:
        with suppress(psutil.Error):
            service.resume()
    assert execute("sinfo", "-h", "-p", "p", "-o", "%T").stdout == "idle\n"
