"""The service of a node, stepped by hand on a clock that the test moves."""

import syslog
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from solvemeter.analysis.jobs.accounting import AccountingDirectory
from solvemeter.harness.accounting import metering, service
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.meters.sample_log import sample_line, sensor_lines
from solvemeter.harness.records.configuration import MeasurementOptions

from support.commands import write_program

WATTS = 100


@pytest.fixture
def node(monkeypatch, tmp_path):
    """A node of constant power. `start` creates its service, and `wait` moves its clock."""
    node, numbers = SimpleNamespace(now=1000, is_frozen=False, log=[], searches=[]), count()
    (records := tmp_path / "records").mkdir(0o755)

    def sampler(_, write):
        node.write = write
        for line in sensor_lines("cray", [Sensor("node", "energy", "node")]):
            write(line)
        write(sample_line("cray", node.now * 10**9, [node.now * WATTS]))
        return SimpleNamespace(sample_now=lambda: None, look_again=lambda: node.searches.append(1))

    def start(scheduler):
        settings = service.ServiceSettings(scheduler, str(records), MeasurementOptions())
        node.service = service._Service(settings, tmp_path, "n1")

    def wait(seconds):
        for _ in range(seconds):
            node.now += 1
            node.joules = node.joules if node.is_frozen else node.now * WATTS
            node.write(sample_line("cray", node.now * 10**9, [node.joules]))
            node.service.step()

    def hook(event, **variables):
        variables = {"event": event, "uptime": node.now, "wants_reply": ""} | variables
        text = "\0".join(f"{name}={value}" for name, value in variables.items())
        (tmp_path / f"{next(numbers):08}.event").write_text(text)

    def jobs():
        wait(2)
        assert node.service.publisher.wait(60)
        directory = AccountingDirectory(records)
        (total,) = directory.read_nodes().to_dicts()
        parts = total["jobs_energy_joules"] + total["idle_energy_joules"]
        assert parts == pytest.approx(total["energy_joules"])
        columns = ["job_id", "status", "energy_joules", "energy_complete", "energy_share"]
        return {job_id: tuple(rest) for job_id, *rest in directory.read_jobs(columns).rows()}

    midnight = time.time() // 86400 * 86400 + 86400
    monkeypatch.setattr(time, "monotonic", lambda: float(node.now))
    monkeypatch.setattr(time, "time", lambda: midnight - 1050 + node.now)
    monkeypatch.setattr(service, "_suspended_seconds", lambda: 0)
    monkeypatch.setattr(metering, "Sampler", sampler)
    monkeypatch.setattr(syslog, "syslog", lambda _, text: node.log.append(text))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    node.start, node.wait, node.hook, node.jobs = start, wait, hook, jobs
    return node


def scheduler_says(program, text):
    write_program(Path("bin", program), f"#!/bin/sh\necho {text}\n")


def test_a_slurm_job_without_an_epilog_takes_nothing_from_the_next(node):
    scheduler_says("squeue", "1")
    node.start("slurm")
    node.hook("begin", SLURM_JOB_ID=1)
    node.wait(40)  # The job is confirmed after 30 s.
    scheduler_says("squeue", "2")
    node.wait(15)
    node.hook("begin", SLURM_JOB_ID=2)
    node.wait(10)
    node.hook("end", SLURM_JOB_ID=2)
    jobs = node.jobs()
    assert jobs["2"] == ("ended", 10 * WATTS, False, None)  # This squeue gave no number of nodes.
    assert jobs["1"][0] == "interrupted"
    assert 30 * WATTS <= jobs["1"][1] <= 40 * WATTS


def test_a_pbs_job_that_its_node_no_longer_lists_is_dropped(node):
    node.start("pbs")
    node.hook("begin", JOB_ID="1.s", JOB_NODES=1)
    for listed in ("", "7.s 1.s", "7.s"):  # The first list comes too early to count.
        node.wait(40)
        node.hook("list", JOBS_ON_NODE=listed)
    status, joules, *_ = node.jobs()["1.s"]
    assert (status, joules) == ("interrupted", pytest.approx(80 * WATTS, abs=6 * WATTS))


@pytest.mark.parametrize(("delay", "status"), [(10, "completed"), (50, "interrupted")])
def test_lsf_has_some_time_for_the_last_hook_of_a_job_that_is_done(node, delay, status):
    scheduler_says("bjobs", "DONE")
    node.start("lsf")
    node.hook("begin", LSB_JOBID=1, LSB_MCPU_HOSTS="n1 1")
    node.wait(30 + delay)
    node.hook("end", LSB_JOBID=1, LSB_JOBEXIT_STAT=0)
    assert node.jobs()["1"][0] == status


def test_a_node_that_is_never_idle_has_a_total_despite_a_gap(node):
    node.start("pbs")
    node.hook("begin", JOB_ID="1.s", JOB_NODES=1)
    node.wait(10)
    node.is_frozen = True
    node.wait(10)
    assert node.jobs()["1.s"][1:3] == (10 * WATTS, False)


def test_a_frozen_counter_gives_no_energy_and_is_reported_once(node):
    node.start("pbs")
    node.wait(10)
    node.is_frozen = True
    node.hook("begin", JOB_ID="1.s", JOB_NODES=1)
    node.wait(70)
    node.hook("end", JOB_ID="1.s")
    assert node.jobs()["1.s"] == ("ended", None, None, None)
    assert (len(node.log), "did not increase" in node.log[0], node.searches) == (1, True, [1])
