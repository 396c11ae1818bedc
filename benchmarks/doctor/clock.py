"""The check of a core's real clock rate against the rate that cpufreq claims."""

import math
import time

import numpy as np

from solvemeter.benchmarks.doctor.checks import Check
from solvemeter.harness.machine import read_text, sysfs
from solvemeter.harness.meters.base import read_number
from solvemeter.kernels import _known

_SOURCE, _NAME = "clock", "rate of one busy core"
_ITERATIONS, _LONG_FACTOR, _MIN_ROUNDS = 5000, 3, 20
_TOLERANCE = 0.1


def check_clock(cpu: int, seconds: float) -> Check:
    """Time a chain of known cycles for about `seconds`, and compare that rate with cpufreq's.

    The calling thread must be bound to `cpu`.
    """
    if not _known.CYCLES_PER_CHAIN:
        return Check(_SOURCE, _NAME, "not checked", "no kernel has known cycles on this CPU")
    cpus = sysfs() / "devices/system/cpu"
    policy, end = cpus / f"cpu{cpu}/cpufreq", time.monotonic() + seconds
    rounds: list[tuple[float, float, float]] = []
    while len(rounds) < _MIN_ROUNDS or time.monotonic() < end:
        durations = _seconds_of(_ITERATIONS), _seconds_of(_LONG_FACTOR * _ITERATIONS)
        rounds.append((*durations, read_number(policy / "scaling_cur_freq", 1e-3)))
    # The core gathers speed in the first half, and other work slows some of the later rounds.
    short, long, claims_mhz = np.transpose(rounds[len(rounds) // 2 :])
    difference_seconds = np.quantile(long, 0.1) - np.quantile(short, 0.1)
    cycles = _known.CYCLES_PER_CHAIN * (_LONG_FACTOR - 1) * _ITERATIONS
    may_boost = "1" in (read_text(cpus / "cpufreq/boost"), read_text(policy / "boost"))
    ceiling_mhz = read_number(policy / "cpuinfo_max_freq", 1e-3) if may_boost else math.nan
    measured_mhz = float(cycles / difference_seconds / 1e6)
    return judge_rate(measured_mhz, float(np.quantile(claims_mhz, 0.9)), ceiling_mhz)


def judge_rate(measured_mhz: float, claimed_mhz: float, boost_from_mhz: float) -> Check:
    """Compare a measured clock rate with cpufreq's, which is NaN if there is none.

    `boost_from_mhz` is the highest rate that cpufreq knows if boost is on, and otherwise NaN. Some
    drivers report that rate for all boosted ones.
    """
    if not claimed_mhz > 0:
        detail = "there is no cpufreq to compare it with"
        return Check(_SOURCE, _NAME, "not checked", detail, measured_mhz, None, "MHz")
    if measured_mhz > (1 + _TOLERANCE) * claimed_mhz and claimed_mhz >= 0.99 * boost_from_mhz:
        detail = "boost is on, and cpufreq reports no rate above its highest"
        return Check(_SOURCE, _NAME, "not checked", detail, measured_mhz, claimed_mhz, "MHz")
    rates = measured_mhz, claimed_mhz
    return Check.of_agreement(
        _SOURCE, _NAME, *rates, "MHz", tolerance=_TOLERANCE, reference_name="cpufreq's rate"
    )


def _seconds_of(iterations: int) -> float:
    began = time.perf_counter()
    _known.chain(iterations)
    return time.perf_counter() - began
