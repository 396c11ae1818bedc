"""Each meter finds its sensors, and a node's components add up with nothing counted twice."""

import os
import shutil

import numpy as np
import pytest

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf
from solvemeter.harness.meters import cray, ipmi, nvml, rapl, rapl_perf, site
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.records.configuration import MeasurementOptions

from support.commands import shared_data, wait_until, write_program
from support.meters import SEARCH, account


def test_rapl_counts_packages_and_memory_once(sysfs):
    def set_time(t):
        sysfs.zone(0, "package-0", 100 * t, range_joules=450)
        sysfs.zone("0:0", "core", 70 * t)
        sysfs.zone("0:1", "dram", 10 * t)
        sysfs.zone("a", "package-1", 90 * t)
        sysfs.zone("b", "psys", 300 * t)
        sysfs.zone(0, "package-0", 100 * t, kind="intel-rapl-mmio")

    joules, total = account("rapl", rapl.discover, set_time)
    assert joules == {"cpu": 1900, "core": 700, "memory": 100, "platform": 3000}
    assert sorted(total) == ["cpu", "memory"]


@pytest.mark.parametrize(("second_die_watts", "expected"), [(100, 1000), (80, 1800)])
def test_mirrored_dies_count_once_and_real_ones_add_up(sysfs, second_die_watts, expected):
    def set_time(t):
        sysfs.zone(0, "package-0-die-0", 100 * t)
        sysfs.zone(1, "package-0-die-1", second_die_watts * t)

    assert account("rapl", rapl.discover, set_time)[0] == {"cpu": expected}


def test_a_captured_powercap_tree(sysfs):
    shutil.copytree(shared_data("meters/powercap/procfs"), sysfs.root / "class/powercap")
    meter = rapl.discover(SEARCH)
    assert [sensor.component for sensor in meter.sensors] == ["cpu", "core", "cpu"]
    package = sysfs.root / "class/powercap/intel-rapl:0"
    assert meter.read()[0] == pytest.approx(int((package / "energy_uj").read_text()) / 1e6)


def test_root_only_rapl_gets_the_remedy(sysfs, monkeypatch):
    sysfs.zone(0, "package-0")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root could read it whatever its mode.
    with pytest.raises(Unavailable, match="root") as refusal:
        rapl.discover(SEARCH)
    assert "chmod" in refusal.value.remedy


def test_the_power_pmu_is_opened_on_each_listed_cpu_and_scaled(sysfs, monkeypatch):
    pmu = "bus/event_source/devices/power"
    sysfs.write(pmu, type=23, cpumask="0,24")
    sysfs.write(f"{pmu}/events", **{"energy-pkg": "event=0x02", "energy-pkg.scale": 2**-32})
    opened = []

    def open_for_cpu(*event):
        opened.append(event)
        reading, writing = os.pipe()
        os.write(writing, (np.arange(11, dtype=np.uint64) * (50 << 32)).tobytes())
        os.close(writing)
        return reading

    monkeypatch.setattr(perf, "open_for_cpu", open_for_cpu)
    assert account("rapl-perf", rapl_perf.discover, lambda t: None)[0] == {"cpu": 1000}
    assert opened == [(23, 2, 0), (23, 2, 24)]


def test_crays_node_contains_its_components(sysfs):
    def set_time(t):
        watts = {"": 900, "cpu_": 200, "memory_": 80, "accel0_": 250, "accel1_": 240, "capped_": 5}
        files = {
            f"{name}energy": f"{12044825101 + w * t} J 78102138 us" for name, w in watts.items()
        }
        sysfs.write("cray/pm_counters", **files, freshness=t, startup=1, raw_scan_hz=10)

    joules, total = account("cray", cray.discover, set_time)
    assert joules == {"node": 9000, "cpu": 2000, "memory": 800, "gpu0": 2500, "gpu1": 2400}
    assert total == ["node"]


def test_ipmi_takes_the_instantaneous_reading(tmp_path, monkeypatch):
    lines = ["Instantaneous power reading:   312 Watts", "Minimum during sampling period: 90 Watts"]
    script = "".join(
        f"echo '    {line}'\n" for line in [*lines, "Power reading state is: activated"]
    )
    monkeypatch.setenv(
        "PATH", str(write_program(tmp_path / "bin/ipmitool", f"#!/bin/sh\n{script}").parent)
    )
    assert account("ipmi", ipmi.discover, lambda t: None) == ({"node": 3120}, ["node"])


def test_a_deactivated_bmc_is_not_believed():
    with pytest.raises(Unavailable, match="deactivated"):
        ipmi.parse_watts(shared_data("meters/ipmitool/openbmc-deactivated.txt").read_text())


def test_nvml_reads_only_the_jobs_gpus_and_integrates_power_before_volta(monkeypatch):
    now = {}

    def unsupported(*_):
        raise nvml.pynvml.NVMLError(nvml.pynvml.NVML_ERROR_NOT_SUPPORTED)

    stand_ins = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}abc",
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: (
            unsupported() if gpu == 2 else 300_000 * now["t"]
        ),
        "nvmlDeviceGetPowerUsage": lambda gpu: 150_000,
        "nvmlDeviceGetTemperatureV": unsupported,
        "nvmlDeviceGetUtilizationRates": unsupported,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(nvml.pynvml, name, stand_in)
    search = DiscoverySettings(MeasurementOptions(), gpus="1,GPU-2a")
    joules, _ = account("nvml", nvml.discover, lambda t: now.update(t=t), search)
    assert joules == {"gpu1": 3000, "gpu2": 1500}

    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetPowerUsage", unsupported)
    with pytest.raises(Unavailable, match="neither energy nor power"):
        nvml.discover(DiscoverySettings(MeasurementOptions(), gpus="2"))


def test_nvml_takes_the_deprecated_temperature_only_from_a_driver_without_the_new(monkeypatch):
    def absent(*_):
        raise nvml.pynvml.NVMLError(nvml.pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetTemperature", lambda *_: 40)
    for versioned, celsius in ((lambda *_: 50, 50), (absent, 40)):
        monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetTemperatureV", versioned)
        assert nvml._read("temperature", None) == celsius


@pytest.mark.parametrize("line", ["node 400 W", "NODE,0.4,kW\r", "\ufeffPDU 7\n\nnode = 400W"])
def test_a_site_command(tmp_path, line):
    (tmp_path / "my readings").write_text(f"{line}\ncpu0 90 W\ncpu1 60 W\n")
    search = DiscoverySettings(MeasurementOptions(meter_command="cat 'my readings'"))
    assert account("site", site.discover, lambda t: None, search) == (
        {"cpu": 1500, "node": 4000},
        ["node"],
    )


@pytest.mark.parametrize(
    ("counter", "counted"), [("1234 kWh", "power"), ("1.2345 kWh", "energy"), ("7200 J", "energy")]
)
def test_a_sites_power_is_preferred_only_to_a_counter_of_whole_watt_hours(counter, counted):
    command = f"printf 'node 400 W\\nnode {counter}'"
    meter = site.discover(DiscoverySettings(MeasurementOptions(meter_command=command)))
    assert [sensor.quantity for sensor in meter.sensors if sensor.component] == [counted]


def test_a_site_reading_that_cannot_be_read_is_named():
    with pytest.raises(Unavailable, match="node 412,5 W"):
        site.discover(DiscoverySettings(MeasurementOptions(meter_command="echo node 412,5 W")))


def test_a_meter_that_appears_later_is_found_when_the_sampler_looks_again(sysfs):
    samples = NodeSamples()
    sampler = Sampler(DiscoverySettings(MeasurementOptions(meters=("rapl",))), samples.add)
    wait_until(lambda: "rapl" in samples.absent)
    sysfs.zone(0, "package-0")
    wait_until(lambda: sampler.look_again() or ("rapl", "package-0") in samples.series)
    sampler.stop()


def test_a_reading_that_a_sites_meter_gains_is_adopted_unless_it_covers_another(tmp_path):
    (lines := tmp_path / "lines").write_text("cpu 100 W\n")
    search = DiscoverySettings(MeasurementOptions(meters=(), meter_command=f"cat {lines}"))
    meter, samples = site.discover(search), NodeSamples()
    lines.write_text("cpu 100 W\ncpu 5000 J\n")
    meter.read()
    assert not meter.has_grown()

    lines.write_text("cpu 100 W\n")
    sampler = Sampler(search, samples.add)
    wait_until(lambda: ("site", "cpu/power") in samples.series)
    with lines.open("a") as file:
        file.write("gpu0 300 W\n")
    sampler.look_again()
    gpu = wait_until(lambda: samples.series.get(("site", "gpu0/power")))
    wait_until(lambda: gpu.values)
    sampler.stop()
    assert (set(gpu.values), set(samples.series["site", "cpu/power"].values)) == ({300}, {100})
