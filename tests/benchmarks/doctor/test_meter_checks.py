"""The checks of meters, with simulated meters that are right and that are wrong."""

import os
import time

import numpy as np
import pytest

from solvemeter.benchmarks.doctor import availability, meters
from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf
from solvemeter.harness.meters import nvml, rapl_perf, sample_log, sampler
from solvemeter.harness.meters.base import Meter, Sensor
from solvemeter.harness.records.configuration import MeasurementOptions

from support.commands import refusal, result_of, solvemeter
from support.meters import SEARCH

SECONDS = np.arange(0, 50.01, 0.1)
BOUNDARIES = np.array([10, 25, 35, 50.0])


def watts(idle, loaded, lag_seconds=0):
    noise = np.random.default_rng(0).normal(1, 0.01, len(SECONDS))
    return np.where(SECONDS - lag_seconds < 25.05, idle, loaded) * noise


def joules(idle, loaded):
    return 5000 + np.cumsum(watts(idle, loaded)) * 0.1


def counter(component, values, name=None, **fields):
    return Sensor(name or component, "energy", component, 0.1, **fields), values


def gauge(component, values):
    return Sensor(component, "power", component, 1.0), values


def judged(node, percents=(2, 100), more_lines=()):
    """Return the status and the detail of each check, by its source and name."""
    lines = []
    for meter, readings in node.items():
        sensors, columns = zip(*readings, strict=True)
        lines += sample_log.sensor_lines(meter, sensors)
        for second, *values in zip(SECONDS, *columns, strict=False):
            lines.append(sample_log.sample_line(meter, int(second * 1e9), values))
    samples = sample_log.NodeSamples([*lines, *more_lines])
    return list(meters.judge(meters.Observation(samples, BOUNDARIES, *percents)))


def having(status, checks):
    return [f"{c.source}: {c.name}: {c.detail}" for c in checks if c.status == status]


CPU, MEMORY = counter("cpu", joules(60, 200)), counter("memory", joules(10, 20))
HEALTHY = {
    "nvml": [counter("gpu0", joules(70, 70))],
    "rapl": [counter("cpu", CPU[1] % 900, wrap_joules=900), MEMORY],
    "rapl-perf": [CPU],
    "ipmi": [gauge("node", watts(200, 370, lag_seconds=8))],
    meters.GPU_POWER: [gauge("gpu0", watts(72, 72))],
}


def test_a_healthy_node_passes_all_but_the_rise_of_its_gpu():
    checks = judged(HEALTHY)
    assert having("failed", checks) == []
    assert having("not checked", checks) == [
        "nvml: gpu0 rises under load: the check loads only the CPUs, and does not drive a GPU"
    ]
    values = {(c.source, c.name): (c.measured, c.reference) for c in checks}
    assert values["rapl", "cpu rises under load"] == pytest.approx((200, 60), rel=0.01)
    assert values["ipmi", "parts stay below the node"] == pytest.approx((290, 370), rel=0.01)
    assert values[meters.GPU_POWER, "gpu0 agrees"] == pytest.approx((72, 70), rel=0.01)


RESET = np.where(SECONDS < 30, CPU[1], CPU[1] - CPU[1][300])


@pytest.mark.parametrize(
    ("meter", "sensor", "failure"),
    [
        ("rapl", counter("cpu", CPU[1] * 0 + 7), "never advanced"),
        ("rapl", counter("cpu", np.minimum(CPU[1], CPU[1][400])), "stood still for 10 s"),
        ("rapl", counter("cpu", 10**5 - CPU[1]), "fell by"),
        ("rapl", counter("cpu", RESET, wrap_joules=262_143), "fell by"),
        ("rapl", counter("cpu", CPU[1] * 1000), "outside the plausible"),
        ("rapl", counter("cpu", CPU[1] / 1000), "outside the plausible"),
        ("rapl", counter("memory", MEMORY[1] * 1000), "outside the plausible"),
        ("rapl", counter("memory", MEMORY[1] / 1000), "outside the plausible"),
        ("rapl", counter("cpu", np.where(SECONDS < 40, CPU[1], np.nan)), "gave no value"),
        ("rapl", counter("cpu", joules(60, 61)), "cpu rises under load: less than 5% above"),
        ("rapl-perf", counter("cpu", CPU[1] / 2), "cpu agrees: 0.5 times rapl"),
        ("nvml", counter("gpu0", joules(70, 70) * 1000), "outside the plausible"),
        ("nvml", counter("gpu0", joules(70, 70) / 1000), "outside the plausible"),
        ("nvml", counter("gpu0", joules(35, 35)), "gpu0 agrees: 2.06 times nvml"),
        ("ipmi", gauge("node", watts(200, 370) * 1000), "outside the plausible"),
        ("ipmi", gauge("node", watts(200, 370) / 1000), "outside the plausible"),
        ("ipmi", gauge("node", watts(0, 0)), "gave no value"),
        ("ipmi", gauge("node", watts(400, 400)), "node rises under load: less than 5% above"),
        ("ipmi", gauge("node", watts(200, 250)), "gpu0 + memory against the node, under load"),
        ("ipmi", gauge("node", watts(100, 370)), "against the node, idle"),
    ],
)
def test_a_wrong_meter_fails_for_its_fault(meter, sensor, failure):
    assert failure in having("failed", judged(HEALTHY | {meter: [sensor]}))[0]


@pytest.mark.parametrize(
    ("sensor", "percents", "reason"),
    [
        (counter("cpu", joules(200, 200)), (97, 100), "went only from 97% to 100%"),
        (counter("cpu", joules(60, 62)), (1, 3), "went only from 1% to 3%"),
        (counter("memory", joules(9, 9)), (1, 100), "may not drive this component"),
        (counter("uncore", CPU[1] * 0), (1, 100), "no integrated GPU works"),
        (counter("node", joules(200, 400) // 3600 * 3600), (1, 100), "too few readings or steps"),
        (counter("node", joules(50, 100) // 7200 * 7200), (1, 100), "advanced only once"),
        (counter("cpu", CPU[1][:2]), (1, 100), "too short"),
    ],
)
def test_what_cannot_be_known_neither_passes_nor_fails(sensor, percents, reason):
    checks = judged({"site": [sensor]}, percents)
    assert reason in having("not checked", checks)[0]
    assert having("failed", checks) == []
    assert not any("rises" in text or "parts" in text for text in having("passed", checks))


@pytest.mark.parametrize(
    ("stuck_at", "status"), [(1234 * 3.6e6, "not checked"), (88_310, "failed")]
)
def test_a_counter_of_whole_kwh_need_not_advance_but_a_fine_one_must(stuck_at, status):
    checks = judged({"redfish": [counter("node", SECONDS * 0 + stuck_at, may_be_coarse=True)]})
    assert (checks[0].name, checks[0].status) == ("readings of node", status)


@pytest.mark.parametrize(("loaded_percent", "status"), [(100, "failed"), (50, "not checked")])
def test_each_socket_must_rise_if_the_load_reaches_it(loaded_percent, status):
    sockets = [counter("cpu", CPU[1], "package-0"), counter("cpu", joules(60, 60), "package-1")]
    statuses = {c.name: c.status for c in judged({"rapl": sockets}, (2, loaded_percent))}
    rises = [statuses[f"{name} rises under load"] for name in ("cpu", "package-0", "package-1")]
    assert rises == ["passed", "passed", status]


def test_a_rare_impossible_reading_is_left_out_and_frequent_ones_fail():
    def check(every):
        values = np.where(np.arange(len(SECONDS)) % every == 1, 65535, watts(300, 300))
        return judged({"ipmi": [gauge("node", values)]})[0]

    assert (check(100).status, check(100).measured) == ("passed", pytest.approx(300, rel=0.01))
    assert (check(5).status, "gave no value" in check(5).detail) == ("failed", True)


@pytest.mark.parametrize(
    ("options", "settings_file", "failed"),
    [
        ({"meters": ("cray",)}, "absent.toml", ["cray"]),
        ({"meter_command": "false"}, "", ["site"]),
        ({"meter_command": "echo inlet 20 C"}, "", ["site"]),
        ({}, "absent.toml", ["redfish"]),
        ({}, "", []),
    ],
)
def test_only_a_meter_that_was_asked_for_must_work(monkeypatch, options, settings_file, failed):
    monkeypatch.setenv("SOLVEMETER_REDFISH", settings_file)
    checks = meters.judge(meters.observe(MeasurementOptions(**options), 0.01))
    assert [check.source for check in checks if check.status == "failed"] == failed


def test_dies_that_mirror_one_counter_are_not_taken_for_more_than_the_node():
    dies = [counter("cpu", CPU[1], f"die-{n}", may_mirror="package-0") for n in (0, 1)]
    assert having("failed", judged(HEALTHY | {"rapl": dies})) == []


@pytest.mark.parametrize("node", [{}, {"ipmi": [gauge("node", watts(200, 370)[:99])]}])
def test_a_meter_that_hangs_fails(node):
    checks = judged(node, more_lines=[sample_log.log_line("problem", "ipmi", "a reading hung")])
    assert [text.endswith("a reading hung") for text in having("failed", checks)] == [True]


def test_the_load_raises_a_meter_that_follows_the_cpu_time(monkeypatch):
    def read():
        return [time.monotonic() + 1000 * time.process_time()]

    meter = Meter([Sensor("package-0", "energy", "cpu", 0.001)], read)
    monkeypatch.setitem(sampler.ENERGY_METERS, "rapl", lambda search: meter)
    seen = meters.observe(MeasurementOptions(meters=("rapl",)), 1)
    series = seen.samples.series["rapl", "package-0"]
    used = np.diff(np.interp(seen.boundaries, np.array(series.times_ns) / 1e9, series.values))
    assert used[2] > 2 * used[0] > 0


def test_a_gpus_own_power_is_read_beside_its_counter(monkeypatch):
    def unsupported(*_):
        raise nvml.pynvml.NVMLError(nvml.pynvml.NVML_ERROR_NOT_SUPPORTED)

    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}",
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: 5000 if gpu else unsupported(),
        "nvmlDeviceGetPowerUsage": lambda gpu: 70_000 + gpu,
        "nvmlDeviceGetTemperatureV": unsupported,
        "nvmlDeviceGetUtilizationRates": unsupported,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(nvml.pynvml, name, stand_in)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    series = meters.observe(MeasurementOptions(meters=("nvml",)), 0.01).samples.series
    assert {key: each.values[0] for key, each in series.items() if "nvml" in key[0]} == {
        ("nvml", "gpu0/power"): 70,
        ("nvml", "gpu1/energy"): 5,
        (meters.GPU_POWER, "gpu1/power"): 70.001,
    }


def test_a_stuck_meter_fails_the_command(sysfs):
    sysfs.zone(0, "package-0", 7)
    line = "doctor --check --check-seconds 0.5 --meters rapl,cray --counter-source clocks"
    report = result_of(line, exit_code=1)
    assert (report["passed"], report["failed"], report["not_checked"]) == (0, 2, 2)
    assert report["checks"][2] == {
        "source": "rapl",
        "name": "readings of package-0",
        "status": "failed",
        "detail": "its counter never advanced",
        "measured": None,
        "reference": None,
        "unit": "W",
    }
    assert os.uname().release in report["machine"]["kernel"]
    assert (report["machine"]["host"], report["machine"]["cpufreq"]) == (os.uname().nodename, None)


def test_the_table_of_a_node_without_meters_comes_at_once():
    line = "doctor --check --meters cray --events PAPI_NO_SUCH --check-seconds 0.1"
    lines = [" ".join(line.split()) for line in solvemeter(line, exit_code=1).stdout.splitlines()]
    assert any(line.startswith("cray readings FAILED - - no ") for line in lines)
    assert ", 1 failed, " in lines[-1]
    began = time.monotonic()
    meters.observe(MeasurementOptions(meters=("cray",)), 200)
    assert time.monotonic() - began < 100
    assert "needs that option" in refusal("doctor --check-seconds 5")


@pytest.mark.parametrize("advancing", [[], ["pkg"], ["pkg", "psys"]])
def test_plain_doctor_offers_only_the_counters_that_advance(sysfs, monkeypatch, advancing):
    pmu, names = "bus/event_source/devices/power", {2: "pkg", 5: "psys"}
    sysfs.write(pmu, type=23, cpumask="0")
    for code, name in names.items():
        files = {f"energy-{name}": f"event={code}", f"energy-{name}.scale": 1}
        sysfs.write(f"{pmu}/events", **files)

    def open_for_cpu(kind, code, cpu):
        reading, writing = os.pipe()
        os.write(writing, (np.arange(99, dtype=np.uint64) * (names[code] in advancing)).tobytes())
        os.close(writing)
        return reading

    monkeypatch.setattr(perf, "open_for_cpu", open_for_cpu)
    monkeypatch.setattr(availability, "_ADVANCE_SECONDS", 0.1)
    meter_of = {}
    try:
        detail = availability._check_meter("rapl-perf", rapl_perf.discover, SEARCH, meter_of)
    except Unavailable as error:
        detail = f"no: {error}"
    assert (
        detail
        == [
            "no: left out pkg@cpu0, psys@cpu0: it did not advance in 0.1 s",
            "cpu; left out psys@cpu0: it did not advance in 0.1 s",
            "cpu, platform",
        ][len(advancing)]
    )
    assert len(meter_of) == len(advancing)
