"""From samples to joules, through wraps and failing sensors."""

import math
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from solvemeter.analysis.traces.totals import phase_totals
from solvemeter.harness.energy.job import JobEnergy
from solvemeter.harness.energy.node import NodeEnergy, account_node
from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.meters import sample_log, sampler, site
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


@given(st.lists(st.sampled_from([0.002, 0.007, 0.4, 1]), min_size=1, max_size=6), st.floats(0, 1))
@example([0.007, 0.4, 1], 0.6)
def test_a_wrap_among_a_few_uneven_readings_is_undone(lengths, fraction):
    seconds = np.cumsum([0, *lengths])
    values = 300 * (seconds - fraction * seconds[-1]) % 3000
    node = node_with(values, 3000, seconds[[0, -1]] + [1e-7, -1e-7], seconds)
    assert node.components["cpu"].joules == pytest.approx([300 * seconds[-1]], rel=1e-3)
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


def node_of(sensor, seconds, values, boundaries):
    lines = [*sample_log.sensor_lines("site", [sensor])]
    for second, value in zip(seconds, values, strict=True):
        lines.append(sample_log.sample_line("site", int(second * 1e9), [float(value)]))
    return account_node(sample_log.NodeSamples(lines), np.array(boundaries, float))


@pytest.mark.parametrize(
    ("component", "watts", "is_possible"),
    [
        ("node", 65535, False),
        ("node", 32767, False),
        ("node", 15_000, True),
        ("gpu3", 25_000, False),
        ("cpu", 15_000, False),
    ],
)
def test_an_impossible_power_is_a_failed_reading(component, watts, is_possible):
    seconds, gauge = np.arange(21), Sensor("s", "power", component, 1.0)
    node = node_of(gauge, seconds, np.full(21, watts), [0, 20])
    assert node.is_measured == is_possible
    assert is_possible or f"impossible readings, such as {watts:,} W" in node.notes[0]
    spike = np.where(seconds == 9, watts, 300)
    for sensor, values in [(gauge, spike), (replace(gauge, quantity="energy"), spike.cumsum())]:
        (joules,) = node_of(sensor, seconds, values, [0, 20]).components[component].joules
        assert joules == pytest.approx(6000 + is_possible * (watts - 300))


def test_a_counter_that_is_refreshed_rarely_is_not_taken_for_impossible():
    node = node_with(900 * np.floor(SECONDS + 0.9), boundaries=np.array([0, 20.0]))
    assert (node.components["cpu"].joules.sum(), node.notes) == (pytest.approx(18_000), [])


def site_counter(unit):
    options = MeasurementOptions(meter_command=f"echo node 7 {unit}")
    return site.discover(DiscoverySettings(options)).sensors[0]


@pytest.mark.parametrize(
    ("watts", "step_joules", "seconds", "is_measured"),
    [
        (400, 3600, 400, True),
        (3000, 3600, 400, True),
        (400, 1000, 400, True),
        (400, 3.6e6, 400, False),
        (400, 3600, 12, False),
        (400, 3600, 0.25, False),
    ],
)
def test_a_sites_coarse_counter_is_right_in_every_phase_or_set_aside(
    watts, step_joules, seconds, is_measured
):
    times, boundaries = np.arange(0, seconds + 0.1, 0.25), np.array([0, 0.11, 0.12, 1]) * seconds
    values = np.floor(watts * times / step_joules + 7.99) * step_joules
    node = node_of(site_counter("Wh"), times, values, boundaries)
    assert node.is_measured == is_measured
    if is_measured:
        joules = node.components["node"].joules
        np.testing.assert_allclose(joules, watts * np.diff(boundaries), rtol=0.06)
    else:
        assert "advanced too rarely" in node.notes[0]


@pytest.mark.parametrize("refresh_seconds", [0.001, 1])
def test_a_sites_fine_counter_gives_the_difference_of_its_readings(refresh_seconds):
    times = np.arange(0, 5.1, 0.25)
    values = np.round(true_joules(times // refresh_seconds * refresh_seconds))
    node = node_of(site_counter("J"), times, values, [0, 2, 5])
    np.testing.assert_allclose(node.components["node"].joules, np.diff(values[[0, 8, 20]]))
    assert node.notes == []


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


def sample_briefly(monkeypatch, discover, meters=("ipmi",), meanwhile=lambda: None):
    """Return a patient sampler's samples, and the times at which its work began and ended."""
    monkeypatch.setitem(sampler.ENERGY_METERS, "ipmi", discover)
    monkeypatch.setattr(sampler, "_TIMEOUT_SECONDS", 0.1)
    samples, search = sample_log.NodeSamples(), DiscoverySettings(MeasurementOptions(meters=meters))
    sampling = sampler.Sampler(search, samples.add, is_patient=True)
    began_ns = time.monotonic_ns()
    meanwhile()
    ended_ns = time.monotonic_ns()
    sampling.stop()
    return samples, began_ns, ended_ns


def test_a_slow_meter_is_read_before_the_work_and_after_it(monkeypatch):
    meter = Meter([Sensor("s", "power", "node")], lambda: time.sleep(0.3) or [9.0])
    samples, began_ns, ended_ns = sample_briefly(monkeypatch, lambda _: time.sleep(0.3) or meter)
    first_ns, *_, last_ns = samples.series["ipmi", "s"].times_ns
    assert (first_ns < began_ns, last_ns > ended_ns) == (True, True)
    assert "ipmi" not in samples.problems


@pytest.mark.parametrize("case", ["not requested", "failing", "terminated"])
def test_no_long_wait_is_spent_on_a_meter_that_is_not_worth_it(monkeypatch, case):
    release, outcomes = threading.Event(), [lambda: 1 / (case != "failing")]

    def read():
        return [outcomes.pop()() if outcomes else release.wait(5)]

    def discover(_):
        release.wait(5 * (case == "not requested"))
        return Meter([Sensor("s", "power", "node")], read)

    def meanwhile():
        if case == "terminated":
            signal.raise_signal(signal.SIGTERM)

    with catching_signals():
        meters = None if case == "not requested" else ("ipmi",)
        samples, *_ = sample_briefly(monkeypatch, discover, meters, meanwhile)
    release.set()
    assert samples.problems["ipmi"] == "a reading hung"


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


@pytest.mark.slow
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
