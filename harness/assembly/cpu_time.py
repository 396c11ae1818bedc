"""A job's CPU time on one node in each phase, from its processes' records and from samples."""

import numpy as np

from solvemeter.harness.assembly.processes import Process
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import seconds_of
from solvemeter.harness.meters import job_cpu
from solvemeter.harness.meters.sample_log import NodeSamples


def cpu_seconds_by_interval(
    boundaries: Floats,
    samples: NodeSamples,
    processes: list[Process],
    total_seconds: float | None,
    is_solve: bool,
) -> tuple[Floats | None, float]:
    """Return the job's CPU time in each interval, and what its launchers used beside that."""
    if total_seconds is None and not processes:
        return None, 0
    of_job = _growth(boundaries, samples, job_cpu.SENSOR)
    of_ranks = sum((p.cpu_seconds_between(boundaries) for p in processes), 0 * of_job)
    if (job_cpu.NAME, job_cpu.RANKS_SENSOR) in samples.series:
        # A session's ranks are older than its record, and tell their own time more exactly.
        sampled = _growth(boundaries, samples, job_cpu.RANKS_SENSOR)
        of_children = np.maximum(of_job - sampled, 0)
        if killed := [p.seconds(p.clocked()[-1][0]) for p in processes if not p.left]:
            untold = np.diff(np.maximum(boundaries, min(killed)))
            of_ranks = _with_rest(boundaries, of_ranks, untold, float(sampled.sum()))
        return of_ranks + of_children, 0
    if processes and is_solve:
        # The rest is that of solvemeter and its launcher, unless a killed rank's is in it.
        rest_seconds = max((total_seconds or 0) - of_ranks.sum(), 0)
        if all(each.left for each in processes):
            return of_ranks, rest_seconds
        return of_ranks + rest_seconds * np.eye(1, len(of_job))[0], 0
    return _with_rest(boundaries, of_ranks, np.maximum(of_job - of_ranks, 0), total_seconds or 0), 0


def _with_rest(boundaries: Floats, told: Floats, weights: Floats, total_seconds: float) -> Floats:
    """Share out by `weights` what the processes did not tell of a total."""
    if not weights.any():
        weights = np.diff(boundaries)
    return told + max(total_seconds - float(told.sum()), 0) * weights / (weights.sum() or 1)


def _growth(boundaries: Floats, samples: NodeSamples, sensor: str) -> Floats:
    """Return how much a sensor of the job's CPU time grew in each interval."""
    series = samples.series.get((job_cpu.NAME, sensor))
    if series is None or not (is_read := np.isfinite(series.values)).any():
        return np.zeros(len(boundaries) - 1)
    seconds = seconds_of(series, samples.origin_ns)[is_read]
    # The readings just before the run and just after it stand for its start and its end.
    first, last = np.searchsorted(seconds, boundaries[[0, -1]])
    around = slice(max(first - 1, 0), last + 1)
    seconds, values = seconds[around], np.asarray(series.values)[is_read][around]
    return np.diff(np.interp(boundaries, np.clip(seconds, *boundaries[[0, -1]]), values))
