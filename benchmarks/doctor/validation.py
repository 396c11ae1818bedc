"""`solvemeter doctor --check`: running every check, and describing the machine for a bug report."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import asdict

from solvemeter.benchmarks.doctor import meters
from solvemeter.benchmarks.doctor.checks import Check
from solvemeter.benchmarks.doctor.clock import check_clock
from solvemeter.benchmarks.doctor.counters import check_counters
from solvemeter.harness import machine
from solvemeter.harness.counters.selection import SOURCES
from solvemeter.harness.records.configuration import MeasurementOptions

_CLOCK_FRACTION = 0.04
# The fields of /proc/cpuinfo that identify a core, on x86-64, Arm and POWER.
_CPU_FIELDS = "vendor_id", "cpu family", "model", "stepping", "CPU implementer", "CPU part", "cpu"
_VERSIONS = "solvemeter_version", "python_version", "python_papi_version"


def validate(options: MeasurementOptions, seconds: float) -> list[Check]:
    """Check the counters, the clock and the meters that `options` select, in about `seconds`."""
    checks: list[Check] = []
    cpu = machine.allowed_cpus()[0]
    with _bound_to(cpu):
        clock = check_clock(cpu, _CLOCK_FRACTION * seconds)
        for source in SOURCES:
            if options.counter_source in ("auto", source):
                checks += check_counters(source, options.events)
    observation = meters.observe(options, (1 - _CLOCK_FRACTION) * seconds)
    return [*checks, clock, *meters.judge(observation)]


def describe_machine() -> dict[str, str | None]:
    """Return the facts that help to explain a failed check, with None for an unknown one."""
    fields = {name: machine.field_of("/proc/cpuinfo", name) for name in _CPU_FIELDS}
    policy = machine.sysfs() / f"devices/system/cpu/cpu{machine.allowed_cpus()[0]}/cpufreq"
    scaling = (machine.read_text(policy / f"scaling_{name}") for name in ("driver", "governor"))
    provenance = asdict(machine.provenance())
    facts = {
        "host": machine.node_name(),
        "cpu": machine.cpu_description(),
        "cpu_id": ", ".join(f"{name} {value}" for name, value in fields.items() if value),
        "usable_cpus": f"{len(machine.allowed_cpus())} of {os.cpu_count()}",
        "kernel": f"{platform.system()} {platform.release()} {platform.machine()}",
        "perf_event_paranoid": machine.read_text("/proc/sys/kernel/perf_event_paranoid"),
        "cpufreq": ", ".join(filter(None, scaling)),
        "nvidia_driver": machine.read_text(machine.sysfs() / "module/nvidia/version"),
    } | {name: provenance[name] for name in _VERSIONS}
    return {name: value or None for name, value in facts.items()}


@contextmanager
def _bound_to(cpu: int) -> Iterator[None]:
    """Keep this thread on one CPU during the block, since cores may differ in kind and in rate."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
