"""The hooks and their service, on simulated meters. tests/cluster has them under a real Slurm."""

import time
from pathlib import Path

import psutil
import pytest

from solvemeter.harness.machine import node_name

from support import pbs_stand_in as pbs
from support.commands import execute, refusal, result_of, solvemeter, wait_until, write_program

AWKWARD = "a b'\";$(touch ran)`\nü=1"
METER = "--meter-command", "printf 'node 400 W\\ncpu 300 W\\nmemory 50 W'"


@pytest.fixture
def make_hook(tmp_path):
    """Print a hook whose node draws 400 W, and stop its service afterwards."""
    Path("the records").mkdir(0o755)
    states = []

    def make(scheduler, meter=METER):
        states.append(tmp_path / f"it's state {len(states)}")
        options = "--state-directory", states[-1], "--sample-interval", "0.05", *meter
        return solvemeter(f"accounting hook {scheduler}", "the records", *options).stdout

    yield make
    for state in states:
        solvemeter("accounting stop --state-directory", state)


def lsf_hook(make_hook, is_started=True, **options):
    """Return a function that calls the hook. The end of an unknown job starts the service."""
    hook = write_program(Path("bin/hook").absolute(), make_hook("lsf", **options))

    def call(event, job_id, slots=1, **more):
        variables = {"LSB_JOBID": job_id, "LSB_MCPU_HOSTS": f"{node_name()} {slots} "}
        done = execute(hook, event, env={"LSFUSER": "ada", "LSB_JOBINDEX": "0"} | variables | more)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")

    if is_started:
        call("end", "99")
        wait_for_services(1)
    return call


def wait_for_services(count):
    wait_until(lambda: sum(bool(each.read_text()) for each in Path().glob("*/*/ready")) == count)


def jobs_once(condition):
    def if_met():
        jobs = {job["job_id"]: job for job in result_of("history", "the records")}
        return jobs if condition(jobs) else None

    return wait_until(if_met)


def have_ended(*ids):
    return lambda jobs: all(jobs.get(i, {}).get("status", "running") != "running" for i in ids)


def service():
    (ready,) = Path().glob("*/*/ready")
    return psutil.Process(int(ready.read_text().split()[0]))


def test_lsf_jobs_are_recorded_and_their_environment_stays_text(make_hook, tmp_path):
    call = lsf_hook(make_hook)
    write_program(tmp_path / "evil/mkdir", f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    hostile = {"BASH_ENV": f"{tmp_path}/evil/mkdir", "PATH": f"{tmp_path}/evil", "EXECIGNORE": "*"}
    hostile |= {
        "BASH_FUNC_read%%": f"() {{ touch {tmp_path}/ran; }}",
        "PYTHONHOME": "/",
        "host": "..",
    }
    described = {"LSB_JOBNAME": AWKWARD, "LSB_QUEUE": "normal", "LSB_PROJECT_NAME": "p1"}
    call("begin", "7", LSB_JOBINDEX="2", **described, **hostile)
    jobs_once(lambda jobs: jobs)
    call("end", "7", LSB_JOBINDEX="2", LSB_JOBEXIT_STAT="768")
    (job,) = jobs_once(have_ended("7[2]")).values()
    expected = {"name": AWKWARD, "user": "ada", "queue": "normal", "account": "p1", "nodes": 1}
    expected |= {"status": "failed", "exit_code": 3, "energy_scope": "node", "node_shared": False}
    assert {name: job[name] for name in expected} == expected
    assert job["cpu_energy_joules"] == pytest.approx(0.75 * job["energy_joules"])
    assert not Path("ran").exists()
    assert set(service().environ()) <= {"PATH", "SOLVEMETER_SYSFS", "LSF_ENVDIR"}


@pytest.mark.slow
def test_jobs_that_share_a_node_split_it_by_the_cpu_time_of_their_cgroups(make_hook, sysfs):
    call = lsf_hook(make_hook)

    def use(seconds):
        sysfs.write("fs/cgroup/lsf/c/job.1.99.5", **{"cpu.stat": f"usage_usec {seconds * 10**6}"})
        sysfs.write("fs/cgroup/cpuacct/lsf/c/job.12.99.5", **{"cpuacct.usage": 0})

    use(0)
    call("begin", "12", slots=7)
    call("begin", "1")
    for step in range(1, 200):
        use(step)
        time.sleep(0.01)
    call("end", "1")
    call("end", "12")
    jobs = jobs_once(have_ended("1", "12"))
    assert (jobs["1"]["cpu_seconds"] > 100, jobs["12"]["cpu_seconds"]) == (True, 0)
    assert "cpu-time" in jobs["1"]["energy_share"]
    # By cores, the busy job would have got an eighth of the 800 J or more.
    assert jobs["1"]["energy_joules"] > 600
    assert "share of a node" in solvemeter("history", "the records").stdout


@pytest.mark.slow
def test_a_killed_service_is_replaced_and_its_job_becomes_partial(make_hook):
    call = lsf_hook(make_hook)
    call("begin", "1")
    jobs_once(lambda jobs: jobs)
    call("begin", "2")
    call("end", "2")
    before = jobs_once(have_ended("2"))["1"]["energy_joules"]
    (killed := service()).kill()
    wait_until(lambda: not killed.is_running() or killed.status() == psutil.STATUS_ZOMBIE)
    call("end", "1", LSB_JOBEXIT_STAT="0")
    job = jobs_once(lambda jobs: jobs["1"]["status"] == "completed")["1"]
    assert (job["energy_joules"] >= before > 0, job["energy_complete"]) == (True, False)


@pytest.mark.slow
def test_shares_wait_while_the_directory_is_unsafe_or_missing(make_hook):
    call = lsf_hook(make_hook, is_started=False, meter=["--meters", "none"])
    Path("the records").rename("away")
    Path("the records").symlink_to("bin")
    call("begin", "1")
    call("end", "1")
    wait_until(lambda: not any(Path().glob("it's state 0/*/*.event")))
    assert [path.name for path in Path("bin").iterdir()] == ["hook"]
    Path("the records").unlink()
    Path("away").rename("the records")
    assert jobs_once(have_ended("1"))["1"]["energy_joules"] is None


def test_a_hook_uses_no_state_directory_that_others_can_write(make_hook):
    call = lsf_hook(make_hook, is_started=False)
    Path("it's state 0").mkdir()
    Path("it's state 0").chmod(0o777)
    call("begin", "1")
    assert not any(path.is_file() for path in Path("it's state 0").rglob("*"))


def test_a_meter_that_the_service_would_not_find_is_refused():
    Path("records").mkdir(0o755)
    assert "absolute path" in refusal("accounting hook lsf records --meter-command ./meter")


@pytest.mark.parametrize(
    ("folder", "mode", "cause"),
    [("a/b", 0o775, "b can be written by"), ("a", 0o777, "a can be written by")],
)
def test_a_directory_that_users_could_change_is_refused(folder, mode, cause):
    Path("a/b").mkdir(parents=True)
    Path(folder).chmod(mode)
    assert cause in refusal("accounting hook slurm a/b")
    assert cause in refusal("accounting collect a/b")
    assert "No such file" in refusal("accounting hook slurm absent")


@pytest.mark.slow
def test_pbs_gets_the_sum_over_the_nodes_and_import_reads_it_back(make_hook):
    moms = [pbs.Mom("n1", make_hook("pbs")), pbs.Mom("n2", make_hook("pbs"))]
    job = {"id": "5.server", "euser": "ada", "Job_Name": AWKWARD, "queue": "workq", "project": "p"}
    job["exec_host2"] = "n1.test:15002/0*2+n1.test:15002/1*2+n2.test:15002/0*8"
    other = job | {"id": "6.server", "exec_host2": "n2.test:15002/1*24"}
    for mom in moms:
        mom.run_hook(pbs.END, **other)
    wait_for_services(2)
    for mom, begun in ((moms[1], other), (moms[1], job), (moms[0], job)):
        mom.run_hook(pbs.BEGIN, **begun)
    jobs_once(lambda jobs: jobs.get("5.server", {}).get("hosts") == "n1,n2")
    used = [mom.run_hook(pbs.EPILOGUE, **job, Exit_status=271) for mom in moms[::-1]][::-1]
    for mom in moms:
        mom.run_hook(pbs.END, **job)
    Path("qstat.txt").write_text(pbs.qstat_text("5.server", "n1/0*4+n2/0*8", used))
    solvemeter("import pbs qstat.txt -o pbs.h5")

    (imported,) = result_of("history pbs.h5")
    jobs_once(lambda jobs: jobs.get("5.server", {}).get("energy_complete"))
    shares = result_of("history -j 5", "the records")[0]
    assert (shares["name"], shares["account"], shares["status"]) == (AWKWARD, "p", "cancelled")
    assert imported["energy_joules"] == pytest.approx(shares["energy_joules"], abs=1)
    assert imported["memory_energy_joules"] == pytest.approx(shares["energy_joules"] / 8, abs=1)
    assert (imported["energy_scope"], imported["energy_share"]) == ("node", "unspecified")
    moms[1].run_hook(pbs.PERIODIC, job_list=["6.server"])
    moms[1].run_hook(pbs.ABORT, **other)
    assert jobs_once(have_ended("6.server"))["6.server"]["processors"] == 24
    assert [mom.log for mom in moms] == [[], []]


def test_the_pbs_hook_accepts_the_job_whatever_goes_wrong(make_hook):
    mom = pbs.Mom("n1", make_hook("pbs"))
    mom.run_hook(pbs.BEGIN, id="1.server", exec_host2="n1.test:15002/0")  # This job has no owner.
    assert "could not record" in mom.log[0]
