"""From samples to joules, through wraps and failing sensors."""

import math
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.analysis.traces.totals import phase_totals
from solvemeter.harness.energy.job import JobEnergy
from solvemeter.harness.energy.node import NodeEnergy, account_node
from solvemeter.harness.meters import sample_log, sampler
from solvemeter.harness.meters.base import DiscoverySettings, Meter, Sensor
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.storage.run_file import read_run

from support.commands import ROOT, SOLVEMETER, execute, on_ranks, result_of, strict_json

SECONDS = np.arange(0, 20.01, 0.05)
BOUNDARIES = np.array([0.02, 3.33, 11.11, 19.97])


def true_joules(seconds):
    """Between 100 and 300 W."""
    return 200 * seconds + 100 * np.sin(seconds)


def node_with(values, wrap_joules=None, boundaries=BOUNDARIES, seconds=SECONDS, **options):
    sensor = Sensor("package-0", "energy", "cpu", 0.001, wrap_joules)
    samples = sample_log.NodeSamples(sample_log.sensor_lines("rapl", [sensor]))
    for second, value in zip(seconds, values, strict=True):
        samples.add(sample_log.sample_line("rapl", int(second * 1e9), [value]))
    return account_node(samples, boundaries, **options)


@given(st.floats(40, 10_000), st.floats(0, 10_000))
def test_any_number_of_wraps_is_undone(wrap_joules, offset):
    node = node_with((true_joules(SECONDS) + offset) % wrap_joules, wrap_joules)
    np.testing.assert_allclose(
        node.components["cpu"].joules, np.diff(true_joules(BOUNDARIES)), rtol=1e-3
    )
    assert node.notes == []


@given(st.integers(5, 380), st.sampled_from(["reset", "failed reads", "one zero", "one leap"]))
def test_a_mishap_is_bridged_and_noted(index, mishap):
    values = true_joules(SECONDS) + 100_000
    if mishap == "reset":
        values[index:] -= values[index]
    elif mishap == "failed reads":
        values[index : index + 10] = np.nan
    else:
        values[index] = 0 if mishap == "one zero" else 250_000
    node = node_with(values, 262_143)
    np.testing.assert_allclose(
        node.components["cpu"].joules, np.diff(true_joules(BOUNDARIES)), rtol=0.01
    )
    assert bool(node.notes) == (mishap != "failed reads")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.where(SECONDS < 9, SECONDS * 200, np.nan), "could not be read"),
        (SECONDS * 0 + 5, "never advanced"),
    ],
)
def test_a_sensor_that_vanishes_or_stands_still_gives_way_to_a_labelled_estimate(values, cause):
    job = JobEnergy(BOUNDARIES, watts_per_core=10)
    job.add_node("n1", node_with(values), np.diff(BOUNDARIES))
    summary = job.summary()
    assert (summary.energy_source, summary.energy_measured) == ("estimate", False)
    assert summary.energy_joules == pytest.approx(199.5)
    assert cause in job.notes()[0]


def test_peak_power_is_that_of_the_nodes_together_on_one_clock():
    job = JobEnergy(BOUNDARIES, watts_per_core=10)
    job.add_node("n1", node_with(true_joules(SECONDS)), None)
    later = SECONDS + 0.013
    job.add_node("n2", node_with(400 * later - true_joules(later), seconds=later), None)
    summary = job.summary()
    assert [summary.peak_power_watts, summary.mean_power_watts] == pytest.approx(
        [400, 400], rel=0.01
    )
    assert summary.energy_scope == "components"


def test_short_phases_shared_nodes_and_idle_power():
    boundaries = np.array([5, 5.002, 15])
    node = node_with(
        np.maximum(50 * SECONDS, 200 * SECONDS - 750), boundaries=boundaries, idle_span=(0, 5)
    )
    node.busy_cpu_seconds = 40
    job = JobEnergy(boundaries, watts_per_core=10)
    job.add_node("n1", node, np.array([0, 10.0]))
    assert job.too_short.tolist() == [True, False]
    assert job.summary().node_shared is True
    assert job.summary().energy_above_idle_joules == pytest.approx(1500)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_meter_whose_sensor_was_lost_on_the_way_is_named(lost):
    sensors = [Sensor(f"package-{number}", "energy", "cpu") for number in (0, 1)]
    lines = list(sample_log.sensor_lines("rapl", sensors))
    lines[lost] = lines[lost][:30]
    lines += [sample_log.sample_line("rapl", second * 10**9, [second] * 2) for second in range(21)]
    node = account_node(sample_log.NodeSamples(lines), BOUNDARIES)
    assert not node.is_measured
    assert node.notes[0] == "rapl: its samples were dropped, as its list of sensors was lost"


def test_a_meter_that_hangs_or_raises_holds_up_no_other(monkeypatch):
    release, sensors = threading.Event(), [Sensor("s", "power", "node")]
    reads = {"rapl": lambda: [release.wait(30)], "cray": lambda: [1 / 0], "ipmi": lambda: [9.0]}
    for name, read in reads.items():
        monkeypatch.setitem(sampler.ENERGY_METERS, name, lambda _, read=read: Meter(sensors, read))
    monkeypatch.setattr(sampler, "_TIMEOUT_SECONDS", 0.3)
    samples = sample_log.NodeSamples()
    sampler.Sampler(DiscoverySettings(MeasurementOptions(meters=tuple(reads))), samples.add).stop()
    release.set()
    assert samples.problems == {"rapl": "a reading hung", "cray": "a read failed: division by zero"}
    assert len(samples.series["ipmi", "s"].values) > 1


# The meter's thread moves the clock and the counter together, so no load can part them.
PHASES_PROGRAM = """
import math, os, pathlib, threading, time, solvemeter
from solvemeter.harness.nodes.session_agent import SessionAgent
from support.sysfs import Sysfs

sysfs, lock, reads = Sysfs(pathlib.Path(os.environ["SOLVEMETER_SYSFS"])), threading.Lock(), 0
sysfs.zone(0, "package-0", 0, range_joules=90)

def monotonic_ns():
    global reads
    if threading.current_thread().name == "rapl":
        with lock:
            reads += 1
            seconds = (reads + 1) // 2 / 100
            sysfs.zone(0, "package-0", 200 * seconds + 100 * math.sin(seconds), range_joules=90)
    return (reads + 1) // 2 * 10**7

time.monotonic_ns = monotonic_ns
SessionAgent.start = lambda *_: False  # The session then samples from its own threads.
with solvemeter.Session("run.h5", sample_seconds=0.001) as session:
    for name in "abcd":
        with lock:
            session.enter_phase(name)
            print(began := monotonic_ns())
        while monotonic_ns() < began + 2e9:
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_phases_are_within_one_per_cent_on_a_driven_tree_through_many_wraps():
    done = execute(sys.executable, "-c", PHASES_PROGRAM, env={"PYTHONPATH": str(ROOT / "tests")})
    expected = np.diff(true_joules(np.array(done.stdout.split(), float) / 1e9))
    run = read_run(Path("run.h5"), ["phases"])
    joules = {row.phase: row.energy_joules for row in phase_totals(run)}
    assert [joules[name] for name in "abc"] == pytest.approx(expected, rel=0.01)
    assert math.fsum(joules.values()) == pytest.approx(run.result.energy_joules)


@pytest.mark.parametrize("has_meter", [False, True])
def test_a_shared_node_is_blamed_on_its_meters_only_if_it_has_some(has_meter):
    node = node_with(true_joules(SECONDS)) if has_meter else NodeEnergy()
    node.busy_cpu_seconds, job = 40, JobEnergy(BOUNDARIES, watts_per_core=10)
    job.add_node("n1", node, np.diff(BOUNDARIES))
    (note,) = job.notes()
    assert ("shared the node" in note, "meters" in note) == (True, has_meter)


def test_two_nodes_of_two_ranks_count_once_each():
    as_node = 'SOLVEMETER_NODE=node$((${PMIX_RANK:-$PMI_RANK} / 2)) exec "$@"'
    options = ["run", "--size", "300", "--json", "--meter-command", "echo node 100 W"]
    result = strict_json(on_ranks(4, "sh", "-c", as_node, "sh", *SOLVEMETER, *options).stdout)
    assert (result["energy_source"], result["energy_scope"]) == ("site", "node")
    assert result["energy_joules"] == pytest.approx(200 * result["seconds"])


def test_gflops_per_watt_comes_from_the_solve_alone(sysfs):
    watts = {"power1_average": 100 * 10**6, "power1_average_interval": 1}
    sysfs.write("class/hwmon/hwmon0", name="power_meter", **watts)
    result = result_of("run --size 1500 --grid 1x1 --idle 0.2 --meters hwmon")
    assert result["gflops_per_watt"] == pytest.approx(result["gflops"] / 100)
    assert result["idle_power_watts"] == pytest.approx(100)
