"""The checks of `solvemeter doctor`: which libraries, counters and meters this machine offers.

Each check returns a description of what it found, or raises an error with the cause and a remedy.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from solvemeter.benchmarks.peers.hpl import find_hpl
from solvemeter.errors import InputError, Unavailable
from solvemeter.harness import machine
from solvemeter.harness.counters import papi
from solvemeter.harness.counters.selection import SOURCES, counting_error
from solvemeter.harness.launch import library, processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.meters.base import (
    DiscoverySettings,
    Meter,
    Sensor,
    describe_left_out,
    measured_by,
)
from solvemeter.harness.meters.sampler import ENERGY_METERS, OTHER_METERS, Discovery
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.solvers.methods.scalapack import load_scalapack

_LAUNCH_SECONDS = 60
# A counter that is updated this often must advance within `_ADVANCE_SECONDS`. A slower one, such as
# a BMC's, may take minutes.
_QUICK_UPDATE_SECONDS, _ADVANCE_SECONDS, _POLL_SECONDS = 0.1, 1.0, 0.02
_OTHER_PAPI = "load another module of PAPI"
_COUNT_RANKS = "from mpi4py import MPI; print('ranks', MPI.COMM_WORLD.size)"


@dataclass(frozen=True)
class Finding:
    """The outcome of one check. `detail` says what was found, or why the feature is unavailable."""

    name: str
    available: bool
    detail: str
    remedy: str | None = None


def examine(options: MeasurementOptions) -> Iterator[Finding]:
    """Check MPI, the numerical libraries, the counters and the meters, and yield each finding."""
    checks: dict[str, Callable[[], str]] = {
        "MPI": _check_mpi,
        "mpiexec": _check_launcher,
        "ULFM": _check_ulfm,
        "BLAS": _check_blas,
        "ScaLAPACK": _check_scalapack,
        "HPL": find_hpl,
    }
    checks |= {f"counters: {name}": partial(_check_counters, name, options) for name in SOURCES}
    search, meter_of = DiscoverySettings.of_this_process(options), dict[str, str]()
    for name, discover in (ENERGY_METERS | OTHER_METERS).items():
        checks[f"meter: {name}"] = partial(_check_meter, name, discover, search, meter_of)

    for name, check in checks.items():
        yield (finding := _finding(name, check))
        if name == "counters: papi":  # The PAPI of python-papi may have replaced a broken one.
            unnamed = (why for why in papi.problems if why not in finding.detail)
            yield from (Finding("the site's PAPI", False, why, _OTHER_PAPI) for why in unnamed)


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except Unavailable as error:
        return Finding(name, False, str(error), error.remedy or None)
    except InputError as error:
        cause, _, remedy = str(error).partition("; ")
        return Finding(name, False, cause, remedy or None)
    except (OSError, ValueError) as error:
        return Finding(name, False, str(error))


def _check_mpi() -> str:
    name, version = library.load_library().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _check_launcher(ulfm: bool = False) -> str:
    """Start a job of two ranks to test the MPI launcher, and return the launcher's path.

    With `ulfm`, the job is launched with fault tolerance on. Raise `Unavailable` if the two ranks
    do not start as one job.
    """
    launch = Launcher.find().plan(Placement(2, ulfm=ulfm))
    command = [*launch.command, *processes.PYTHON, "-c", _COUNT_RANKS]
    output = processes.output_of(command, launch.environment, _LAUNCH_SECONDS)
    if "ranks 2" not in output:
        output_end = processes.output_tail(output)
        remedy = f"set SOLVEMETER_MPIEXEC to the launcher of {library.vendor()}"
        raise Unavailable(f"{command[0]} did not start a job of 2 ranks: {output_end}", remedy)
    return command[0]


def _check_ulfm() -> str:
    library.require_ulfm()
    _check_launcher(ulfm=True)
    return "--fault-mode kill can be used"


def _check_scalapack() -> str:
    library.load_library()
    return str(load_scalapack()._name)


def _check_blas() -> str:
    blas = machine.blas()
    if blas.blas is None:
        raise Unavailable("SciPy's BLAS is not recognised", "limit it to one thread yourself")
    forced = " (forced by OPENBLAS_CORETYPE)" if os.environ.get("OPENBLAS_CORETYPE") else ""
    return f"{blas.blas}, kernel {blas.blas_kernel or 'unknown'}{forced}"


def _check_counters(source: str, options: MeasurementOptions) -> str:
    """List the requested events that a counter source can count, and why it refuses the others.

    Raise `Unavailable` if it can count none of them.
    """
    refusals = {event: counting_error(SOURCES[source], [event]) for event in options.events}
    counted = [event for event, why in refusals.items() if not why]
    if not counted:
        why = next(filter(None, refusals.values()), Unavailable("no event was asked for"))
        if counting_error(SOURCES[source], ["perf::TASK-CLOCK"]):
            raise why
        reason = f"only software events can be counted, such as perf::TASK-CLOCK ({why})"
        raise Unavailable(reason, "use bare metal, or a VM with a virtual PMU")
    absent = [f"{event} ({why})" for event, why in refusals.items() if why]
    return ", ".join(counted) + (f"; not counted: {', '.join(absent)}" if absent else "")


def _check_meter(
    name: str, discover: Discovery, search: DiscoverySettings, meter_of: dict[str, str]
) -> str:
    """Read a meter, and describe the components that it measures and the sensors left out.

    `meter_of` maps each component to the first meter that offered it, which takes priority. This
    function adds the meter's new components to that mapping. It raises `Unavailable` if the meter
    offers nothing.
    """
    meter = discover(search)
    left_out, offered, values = dict(meter.left_out), [], meter.read()
    stuck = _stuck_counters(meter, values)
    for sensor, value in zip(meter.sensors, values, strict=True):
        is_energy = sensor.quantity in ("energy", "power")
        if not math.isfinite(value):
            left_out |= {sensor.name: "it cannot be read"} if is_energy else {}
        elif sensor.quantity == "power" and value >= sensor.max_watts:
            left_out[sensor.name] = f"its reading of {value:,.0f} W is impossible"
        elif not is_energy:
            offered.append(sensor.component or sensor.quantity)
        elif sensor.component in (each.component for each in stuck):
            # A run takes a component's energy only if all of its counters advance.
            subject = "it" if sensor in stuck else f"another counter of {sensor.component}"
            left_out[sensor.name] = f"{subject} did not advance in {_ADVANCE_SECONDS:g} s"
        elif sensor.component:
            offered.append(sensor.component)
            if (preferred := meter_of.setdefault(sensor.component, name)) != name:
                left_out[sensor.name] = measured_by(preferred)
    lines = describe_left_out(left_out)
    if not offered:
        remedy = "" if meter.left_out else "check the permissions of the sensors' files"
        remedy = "use bare metal, as a VM may show counters that never advance" if stuck else remedy
        raise Unavailable("; ".join(lines) or "its sensors cannot be read", remedy)
    return "; ".join([", ".join(dict.fromkeys(offered)), *lines])


def _stuck_counters(meter: Meter, first_values: Sequence[float]) -> list[Sensor]:
    """Return the meter's quick energy counters that stay at `first_values` for a second."""
    stuck = {
        index: sensor
        for index, sensor in enumerate(meter.sensors)
        if sensor.quantity == "energy"
        and sensor.component
        and sensor.update_seconds <= _QUICK_UPDATE_SECONDS
        and math.isfinite(first_values[index])
    }
    deadline = time.monotonic() + _ADVANCE_SECONDS
    while stuck and time.monotonic() < deadline:
        time.sleep(max(_POLL_SECONDS, meter.min_interval_seconds))
        values = meter.read()
        stuck = {i: s for i, s in stuck.items() if not abs(values[i] - first_values[i]) > 0}
    return list(stuck.values())
