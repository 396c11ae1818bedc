from array import array

import numpy as np
import pytest

from solvemeter.harness.assembly.climate import Climate
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.meters.sample_log import Series

from support.commands import result_of


class Node:
    origin_ns = 0

    def __init__(self, seconds=range(101), **readings):
        self.series = {}
        for name, values in readings.items():
            quantity = "fan" if "fan" in name else "temperature"
            times = array("q", [10**9 * each for each in seconds])
            values = array("d", np.broadcast_to(values, len(times)))
            self.series["climate", name] = Series("climate", Sensor(name, quantity), times, values)


def fields_of(*nodes):
    climate = Climate(10, 90)
    for node in nodes:
        climate.add_node(node)
    return climate.fields()


def test_means_cover_only_the_run_and_weigh_the_nodes_equally():
    rising, steady = Node(package0=np.arange(101.0), coretemp_core=99), Node(cpu0=20, cpu1=40)
    assert fields_of(rising, steady) == pytest.approx(
        {"mean_cpu_celsius": 40, "peak_cpu_celsius": 90}
    )


def test_empty_connectors_and_impossible_readings_are_left_out():
    node = Node(fan1=3000, fan2=0, fan3=5000, cpu0=50, cpu1=-128, cpu2=0, fan4=65535, inlet=np.nan)
    assert fields_of(node) == {"mean_fan_rpm": 4000, "mean_cpu_celsius": 50, "peak_cpu_celsius": 50}


@pytest.mark.parametrize("other", [None, Node(), Node(range(50), cpu=50)])
def test_a_node_without_readings_for_all_of_the_run_leaves_the_value_unknown(other):
    assert fields_of(Node(cpu=50, gpu0=70), other) == {
        "mean_gpu_celsius": 70,
        "peak_gpu_celsius": 70,
    }


def test_a_runs_sensors_reach_the_job_table(sysfs):
    sysfs.write(
        "class/hwmon/hwmon0", name="coretemp", temp1_input=61_000, temp1_label="Package id 0"
    )
    sysfs.write("class/hwmon/hwmon1", name="nct6775", fan1_input=1200, fan2_input=1800)
    result_of("run --size 300 --grid 1x1 -o a.h5 --meter-command", "echo inlet 21.5 C")
    (row,) = result_of("history a.h5")
    expected = {"mean_cpu_celsius": 61, "mean_fan_rpm": 1500, "mean_inlet_celsius": 21.5}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (0 < row["mean_cpu_percent"] <= 100, 0 < row["mean_memory_percent"] < 100) == (
        True,
        True,
    )
    assert row.get("mean_gpu_celsius") is None
