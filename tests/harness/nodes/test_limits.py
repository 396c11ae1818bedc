import math
import os
import signal
from pathlib import Path

import psutil
import pytest

from solvemeter import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.meters import limits as meter
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.nodes import limits
from solvemeter.harness.nodes.limits import limits_applied, restore_abandoned
from solvemeter.harness.records.configuration import MeasurementOptions, PowerLimits

from support.commands import in_background, refusal, result_of, solvemeter, wait_until
from support.sysfs import UNLIMITED

LIMITED = "measure --cpu-frequency 1200 --power-cap 60 -o m.h5 --force"
WAITING = "--", "sh", "-c", "touch begun; sleep 60"
CPUFREQ = "devices/system/cpu/cpufreq"
# Each driver's files for a CPU whose base frequency is 2250 or 2200 MHz, and which boosts to 3000.
EPYC = {
    "scaling_driver": "acpi-cpufreq",
    "scaling_available_frequencies": "2250000 2000000 1500000 ",
}
EPYC |= {"cpuinfo_min_freq": 1_500_000}
XEON = {"scaling_driver": "intel_pstate", "base_frequency": 2_200_000}
CPPC = {"scaling_driver": "amd-pstate-epp", "affected_cpus": "0 1"}
UNKNOWN = {"cpuinfo_max_freq": 2_250_000}


@pytest.fixture(autouse=True)
def _adjustable(sysfs):
    sysfs.adjustable()


@pytest.mark.parametrize("launcher", [[], ["--node-launcher=env", "--nodes=1"]])
def test_limits_hold_while_the_command_runs_are_recorded_and_are_put_back(sysfs, launcher):
    files = "sys/devices/system/cpu/cpufreq/*/scaling_m* sys/class/powercap/*/constraint*"
    solvemeter(LIMITED, *launcher, "--", "sh", "-c", f"cat {files} >seen; exit 3", exit_code=3)
    assert Path("seen").read_text().split() == ["1200000"] * 4 + ["60000000"]
    (job,) = result_of("history m.h5")
    assert (job["cpu_frequency_mhz"], job["power_cap_watts"]) == (1200, 60)
    assert sysfs.limits() == UNLIMITED


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_they_are_put_back_however_it_ends(sysfs, ending, tmp_path):
    with in_background(LIMITED, *WAITING) as measure:
        wait_until(Path("begun").exists)
        tree = psutil.Process(measure.pid).children(recursive=True)
        assert sysfs.limits() == ({1200}, 60)
        assert "another job is holding" in refusal(
            LIMITED, "-o", "other.h5", "--", "true", env={"TMPDIR": str(tmp_path)}
        )
        measure.send_signal(ending)
        wait_until(lambda: sysfs.limits() == UNLIMITED)
        processes.kill_all(tree)


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGUSR1, signal.SIGALRM])
def test_and_when_a_signal_reaches_the_guard_too(sysfs, number):
    with in_background(LIMITED, "--idle", 60, "true") as measure:
        wait_until(lambda: sysfs.limits() == ({1200}, 60))
        guards = [p for p in psutil.process_iter(["cwd", "cmdline"]) if _is_own_guard(p.info)]
        for process in (*guards, measure):
            process.send_signal(number)
        wait_until(lambda: sysfs.limits() == UNLIMITED)


def test_old_values_that_cannot_be_written_back_stay_on_record(sysfs):
    cap = sysfs.root / "class/powercap/intel-rapl:0/constraint_0_power_limit_uw"
    with limits_applied(PowerLimits(1200, 60)):
        cap.rename("cap")
        cap.mkdir()
    for _ in range(5):  # That is more jobs than there are folders for their records.
        with limits_applied(PowerLimits(1200)):
            pass
    assert restore_abandoned() == [str(cap)]
    cap.rmdir()
    Path("cap").rename(cap)
    assert (restore_abandoned(), sysfs.limits()) == ([], UNLIMITED)


@pytest.mark.parametrize(
    "line", ["measure -o next.h5 true", "run --size 9 --grid 1x1", "recover m.h5"]
)
@pytest.mark.slow
def test_what_a_job_left_behind_is_put_back_by_the_next(sysfs, tmp_path, line):
    with in_background(LIMITED, *WAITING) as measure:
        wait_until(Path("begun").exists)
        guards = [p for p in psutil.process_iter(["cwd", "cmdline"]) if _is_own_guard(p.info)]
        job = psutil.Process(measure.pid)
        processes.kill_all([*guards, job, *job.children(recursive=True)])
    assert sysfs.limits() == ({1200}, 60)
    solvemeter(line, env={"TMPDIR": str(tmp_path)})
    assert sysfs.limits() == UNLIMITED


def _is_own_guard(info):
    return info["cwd"] == str(Path.cwd()) and "guard" in (info["cmdline"] or ())


def test_a_limit_that_did_not_take_is_recorded_as_it_was_read(sysfs):
    policy = "devices/system/cpu/cpufreq/policy1"
    sysfs.write(policy, scaling_governor="userspace", scaling_setspeed=1_000_000)
    solvemeter(LIMITED, "--", "true")
    (job,) = result_of("history m.h5")
    assert job["cpu_frequency_mhz"] == 1000
    assert "was to be 1200" in job["notes"]


@pytest.mark.parametrize("launcher", [[], ["--node-launcher=env", "--nodes=1"]])
def test_a_limit_that_cannot_be_set_stops_the_job_before_it_runs(sysfs, launcher):
    asked = *launcher, "--", "touch", "ran"
    assert "800 to 3000 MHz" in refusal("measure --cpu-frequency 5000", *asked)
    assert "no RAPL package" in refusal(
        "measure --power-cap 9", *asked, env={"SOLVEMETER_SYSFS": "x"}
    )
    assert (Path("ran").exists(), sysfs.limits()) == (False, UNLIMITED)


def test_a_frequency_that_only_slurm_may_set_is_left_to_it_also_by_an_agent(sysfs, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    monkeypatch.setenv("SLURM_CPU_FREQ_REQ", "1200000")
    of_agents = Launcher("srun", ("srun",)).plan(Placement(1, "agents")).environment
    for name, value in of_agents.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
    assert "SLURM_CPU_FREQ_REQ" not in os.environ
    with limits_applied(PowerLimits(cpu_frequency_mhz=1200)):
        assert sysfs.limits() == UNLIMITED


def boosting(sysfs, files):
    """Give the node's CPUs these files, turn boost on, and return the file of its switch."""
    for cpu in (0, 1):
        sysfs.write(f"{CPUFREQ}/policy{cpu}", **files)
    sysfs.write("devices/system/cpu/cpu0/acpi_cppc", nominal_freq=2250 * (files is CPPC))
    sysfs.write(CPUFREQ, boost=1)
    return sysfs.root / CPUFREQ / "boost"


def megahertz_read():
    search = DiscoverySettings.of_this_process(MeasurementOptions(), PowerLimits(1000))
    return meter.discover(search).read()[0]


@pytest.mark.parametrize(
    ("files", "asked", "held", "boost"),
    [
        (EPYC, 2250, 2250, 0),
        (EPYC, 2260, 2250, 0),
        (EPYC, 2000, 2000, 1),
        (UNKNOWN, 2250, 2250, 0),
        (XEON, 2200, 2200, 1),
        (XEON, 1195, 1200, 1),
        (CPPC, 2250, 2250, 1),
        (CPPC, 1234, 1234, 1),
    ],
)
def test_boost_is_off_while_it_would_exceed_the_frequency(sysfs, files, asked, held, boost):
    switch = boosting(sysfs, files)
    with limits_applied(PowerLimits(asked)):
        assert (sysfs.limits()[0], int(switch.read_text())) == ({held}, boost)
        assert megahertz_read() == held
    assert (sysfs.limits(), switch.read_text()) == (UNLIMITED, "1\n")


@pytest.mark.parametrize(
    ("files", "asked", "message"),
    [
        (EPYC, 2800, "1500 to 2250 MHz, not 2800"),
        (EPYC, 2100, "choose 2000 or 2250"),
        (XEON, 2600, "800 to 2200 MHz, not 2600"),
        (XEON, 1250, "choose 1200 or 1300"),
        (CPPC, 2600, "800 to 2250 MHz, not 2600"),
    ],
)
def test_a_frequency_that_the_cpus_would_not_keep_is_refused(sysfs, files, asked, message):
    switch = boosting(sysfs, files)
    with pytest.raises(InputError, match=message), limits_applied(PowerLimits(asked)):
        pass
    assert (sysfs.limits(), switch.read_text()) == (UNLIMITED, "1\n")


def test_slurms_highest_frequency_is_refused_if_boost_cannot_be_turned_off(sysfs, monkeypatch):
    boosting(sysfs, EPYC | {"scaling_max_freq": 2_250_000})
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    monkeypatch.setenv("SLURM_CPU_FREQ_REQ", "2250000")
    with pytest.raises(InputError, match="boost beyond 2250"), limits_applied(PowerLimits(2250)):
        pass
    assert megahertz_read() == math.inf


def test_a_frequency_that_the_kernel_lowers_is_refused(sysfs, monkeypatch):
    monkeypatch.setattr(limits, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(limits, "_write", lambda path, value: path.write_text("1000000"))
    with pytest.raises(InputError, match="1000 MHz, not 1200"), limits_applied(PowerLimits(1200)):
        pass
    assert sysfs.limits() == UNLIMITED


def test_boost_is_turned_on_again_after_a_kill(sysfs):
    switch = boosting(sysfs, EPYC)
    with in_background("measure --cpu-frequency 2250 -o m.h5", *WAITING) as measure:
        wait_until(Path("begun").exists)
        tree = psutil.Process(measure.pid).children(recursive=True)
        assert switch.read_text() == "0\n"
        measure.kill()
        wait_until(lambda: (switch.read_text(), sysfs.limits()) == ("1\n", UNLIMITED))
        processes.kill_all(tree)
