"""hwmon's sensors are used where it is known what they measure, and named where it is not."""

import pytest

from solvemeter.benchmarks.doctor.availability import _check_meter
from solvemeter.errors import Unavailable
from solvemeter.harness.meters import hwmon

from support.commands import solvemeter, strict_json
from support.meters import SEARCH, account, sampled_node


@pytest.fixture(autouse=True)
def _every_gpu_is_visible(monkeypatch):
    for name in ("CUDA", "ROCR", "HIP"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)


def add(sysfs, driver, watts, label=None, **files):
    folder = f"class/hwmon/hwmon{len(list(sysfs.root.glob('class/hwmon/*')))}"
    if driver == "power_meter":
        labels = {"power1_oem_info": label or ""}
        sysfs.write(f"{folder}/device", name=driver, power1_average=watts * 10**6, **labels)
    else:
        labels = {"power1_label": label} if label else {}
        sysfs.write(folder, name=driver, power1_input=watts * 10**6, **labels, **files)


def measured():
    """The watts of each part of the total, and the notes."""
    node = sampled_node("hwmon", hwmon.discover)
    watts = {name: round(node.components[name].joules.sum() / 10) for name in node.parts_of_total}
    return watts, "\n".join(node.notes)


def test_counters_add_up_over_sockets_and_power_is_integrated(sysfs):
    def set_time(t):
        cores = {f"energy{n}_label": f"Ecore{n:03}" for n in range(1, 13)}
        cores |= {f"energy{n}_input": 5 * t * 10**6 for n in range(1, 13)}
        sockets = {"energy13_label": "Esocket0", "energy13_input": 70 * t * 10**6}
        sockets |= {"energy14_label": "Esocket1", "energy14_input": 50 * t * 10**6}
        sysfs.write("class/hwmon/hwmon2", name="amd_energy", **cores, **sockets)
        sysfs.write("class/hwmon/hwmon0", name="amd_hsmp_hwmon", power1_input=71 * 10**6)
        acpi = {"name": "power_meter", "power1_average": (200 + 20 * t) * 10**6}
        sysfs.write("class/hwmon/hwmon1/device", **acpi)

    assert account("hwmon", hwmon.discover, set_time) == ({"cpu": 1200, "node": 3000}, ["node"])
    hsmp, cores = sampled_node("hwmon", hwmon.discover, set_time).notes
    assert "amd_hsmp_hwmon/power1: hwmon2/amd_energy/energy13 Esocket0 measures the same" in hsmp
    assert cores.endswith("Ecore012 (12 sensors): a core lies inside its socket")


@pytest.mark.parametrize(
    ("levels", "total"),
    [
        ({"Module Power Socket": 600, "Grace Power Socket": 200}, {"module": 1200}),
        ({"CPU Power Socket": 120, "Grace Power Socket": 200}, {"socket": 400}),
        ({"CPU Rail Power in uW socket": 90, "Total Power in uW socket": 135}, {"socket": 270}),
        ({"Total Input Power in uW socket": 135, "Total Power socket": 130}, {"socket": 270}),
        (
            {
                "SOC Rail Power socket": 9,
                "DRAM Power socket": 20,
                "CPU Rail Input Power socket": 90,
            },
            {"memory": 40, "cpu": 180},
        ),
        ({"CPU Rail Output Power in uW socket": 55, "Total CPU Energy In uJ socket": 1}, {}),
    ],
)
def test_the_levels_of_grace_and_vera_are_never_added_or_taken_for_the_node(sysfs, levels, total):
    for socket in (0, 1):
        for label, watts in levels.items():
            add(sysfs, "power_meter", watts, f"{label} {socket}")
    assert measured()[0] == total


def test_a_level_that_one_socket_lacks_is_not_the_total(sysfs):
    for label, watts in {"Module": 600, "Grace": 200}.items():
        add(sysfs, "power_meter", watts, f"{label} Power Socket 0")
    add(sysfs, "power_meter", 210, "Grace Power Socket 1")
    watts, notes = measured()
    assert watts == {"socket": 410}
    assert "Module Power Socket 0: socket 1 has no such sensor" in notes


def test_of_two_acpi_meters_the_second_is_named(sysfs):
    add(sysfs, "power_meter", 300, "Intel(R) Node Manager")
    add(sysfs, "power_meter", 290)
    watts, notes = measured()
    assert watts == {"node": 300}
    assert "left out hwmon1/power_meter/power1: it may measure the same power supply" in notes


def test_amperes_sockets_add_up_and_their_io_is_reported(sysfs):
    for watts in (60, 50):
        add(
            sysfs, "apm_xgene", watts, "CPU power", power2_label="IO power", power2_input=25 * 10**6
        )
    assert account("hwmon", hwmon.discover) == ({"cpu": 1100, "io": 500}, ["cpu"])


def test_amds_sockets_and_gpus(sysfs, monkeypatch):
    for driver, watts in [("amd_hsmp_hwmon", 100)] * 2 + [("amdgpu", 400), ("amdgpu", 0)]:
        add(sysfs, driver, watts)
    watts, notes = measured()
    assert watts == {"cpu": 200, "gpu0": 400}
    assert notes == "hwmon: left out hwmon3/amdgpu/power1: it gives no reading"
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    watts, notes = measured()
    assert watts == {"cpu": 200}
    assert "hwmon2/amdgpu/power1: ROCR_VISIBLE_DEVICES gives the job some GPUs" in notes


def test_a_gpu_in_the_cpus_package_is_not_added_to_it(sysfs):
    add(sysfs, "amd_hsmp_hwmon", 100)
    add(sysfs, "amdgpu", 105, "PPT", in1_label="vddnb")
    assert measured()[0] == {"cpu": 100}
    add(sysfs, "amdgpu", 500, "PPT")
    sysfs.write("class/hwmon/hwmon2/device", device="0x74a0")
    assert measured()[0] == {"module": 500}


def test_intels_gpus_count_once(sysfs):
    def set_time(t):
        sysfs.write("class/hwmon/hwmon0", name="i915", energy1_input=300 * t * 10**6)
        sysfs.write("class/hwmon/hwmon1", name="i915_gt0", energy1_input=140 * t * 10**6)

    assert account("hwmon", hwmon.discover, set_time) == ({"gpu0": 3000}, ["gpu0"])


def test_a_run_and_the_doctor_name_what_is_left_out(sysfs):
    add(sysfs, "ina226", 7)
    unknown = "left out hwmon0/ina226/power1: it is not known which part of the node it measures"
    with pytest.raises(Unavailable, match=unknown):
        _check_meter("hwmon", hwmon.discover, SEARCH, {})
    add(sysfs, "amd_hsmp_hwmon", 100)
    repeated = "left out hwmon1/amd_hsmp_hwmon/power1: site measures the same"
    assert (
        _check_meter("hwmon", hwmon.discover, SEARCH, {"cpu": "site"})
        == f"cpu; {unknown}; {repeated}"
    )
    done = solvemeter("measure -o m.h5 --json --meter-command", "echo cpu 90 W", "--", "true")
    result = strict_json(done.stdout)
    notes = [note.partition("hwmon: ")[2] for note in result["notes"]]
    assert (result["energy_source"], unknown in notes, repeated in notes) == ("site", True, True)


def test_temperatures_and_fans(sysfs):
    sysfs.write("class/hwmon/hwmon0", name="board", temp1_input=45500, fan1_input=3000)
    meter = hwmon.discover_climate(SEARCH)
    readings = dict(zip((sensor.quantity for sensor in meter.sensors), meter.read(), strict=True))
    assert readings == {"temperature": 45.5, "fan": 3000}
