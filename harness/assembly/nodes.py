"""Computing each node's energy, CPU time and power limits from its samples."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from msgspec.structs import asdict

from solvemeter.harness.assembly.climate import Climate
from solvemeter.harness.assembly.history import History, Process
from solvemeter.harness.assembly.phases import SAME_END_SECONDS
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.job import RunAccount, name_nodes
from solvemeter.harness.energy.node import account_node, seconds_of
from solvemeter.harness.meters import job_cpu, limits
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.records.configuration import NO_LIMITS
from solvemeter.harness.records.result import SHUTDOWN
from solvemeter.harness.spool import events

# A node that kept more cores than this busy, on average, did more than run its daemons.
_IDLE_CORES = 0.25
# An energy estimate counts as complete if no more than the larger of these was missed.
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_FRACTION = 0.5, 0.05
_CLOCK_ERROR_SECONDS = 0.05


class Nodes:
    """The step of assembly that adds each node's samples and energy to a run's `account`.

    The constructor does the work, one node at a time. The object keeps the CPU time, the
    climate and the power limits that the result needs.
    """

    def __init__(self, account: RunAccount, history: History) -> None:
        self._account, self._history = account, history
        asked = history.last(events.LimitsAsked)
        self._limits = {k: v for k, v in asdict(asked.limits if asked else NO_LIMITS).items() if v}
        self._limits_read: dict[str, dict[str, float]] = {name: {} for name in self._limits}
        self.unreadable_lines = 0
        #: The sampled CPU time of a measured command, summed over the nodes.
        self.job_cpu_seconds = 0.0
        self.climate = Climate(*np.asarray(account.timeline.boundaries)[[0, -1]])
        processes = defaultdict(list)
        for process in history.processes:
            processes[process.joined.node].append(process)
        lost_hosts = history.lost_hosts if history.kind in ("command", "traced") else []
        for name in dict.fromkeys(history.nodes() + lost_hosts) if account.timeline.phases else ():
            self.climate.add_node(samples := history.samples(name))
            if samples:
                self._add(name, samples, processes[name])
            elif history.wraps_command and name not in lost_hosts:
                why = "the ranks there were not metered; pass --nodes to meter more nodes"
                account.add_unmetered_node(name, why)
            else:
                account.add_unmetered_node(name, "the samples were lost, so the energy is missing")
        for outside in history.all(events.RanOutside):
            if outside.cpu_seconds > max(_NEGLIGIBLE_SECONDS, self.job_cpu_seconds):
                why = "most of the command ran there, outside the job's nodes, and was not metered"
                account.add_unmetered_node(outside.node, f"{why}; start it with srun or mpiexec")
        for reach in history.all(events.ReachedOutside) if account.timeline.phases else ():
            # Ranks that record show which of the launcher's hosts were really used.
            if not (reach.hosts and history.processes):
                account.energy.mark_incomplete(history.spool.header.node, _describe_reach(reach))

    def limits_as_read(self) -> tuple[dict[str, Any], list[str]]:
        """Return the frequency and power limits that were in effect, and notes on any deviation.

        Only requested limits are included. Each node is represented by its reading nearest to the
        request. The value is the furthest of these, or None if a node had no reading.
        """
        values, notes = {}, []
        for name, by_node in self._limits_read.items():
            wanted = self._limits[name]
            unknown = "no node", math.inf
            host, read = max(by_node.items(), key=lambda on: abs(on[1] - wanted), default=unknown)
            values[name] = read if math.isfinite(read) else None
            if not limits.matches_requested_limit(read, wanted):
                found = f"{read:g}" if math.isfinite(read) else "none"
                notes.append(f"{name} was to be {wanted:g}, but {host} had {found}")
        return values, notes

    def _add(self, name: str, samples: NodeSamples, processes: list[Process]) -> None:
        """Add one node's samples and energy to the job's totals.

        Mark the energy as incomplete if part of it is missing, or the node as unmetered if its
        samples end too early. Also collect the node's CPU time and its frequency and power limits.
        """
        account, history, timeline = self._account, self._history, self._account.timeline
        account.add_samples(name, samples)
        self.unreadable_lines += samples.unreadable_lines
        for limit, wanted in self._limits.items():
            readings = _readings(samples, limits.NAME, limit)
            nearest = min(readings, key=lambda value: abs(value - wanted), default=math.inf)
            self._limits_read[limit][name] = nearest

        energy = account_node(samples, timeline.boundaries, timeline.idle_span)
        of_job = max(_readings(samples, job_cpu.NAME, job_cpu.SENSOR), default=None)
        self.job_cpu_seconds += of_job or 0
        has_all_cpu_time = all(each.left for each in processes)
        has_all_cpu_time |= of_job is not None and history.wraps_command
        total = energy.busy_cpu_seconds if history.kind == "monitor" else of_job
        cpu_seconds, launchers_seconds = _cpu_seconds_by_interval(
            timeline.boundaries, samples, processes, total, is_solve=history.kind == "solve"
        )
        # Estimating this node's energy would turn the other nodes' measured total into an estimate.
        lost_its_meter = energy.lost_components and self._was_lost(name, samples)
        if not energy.is_measured and (cpu_seconds is None or lost_its_meter):
            account.add_unmetered_node(name, "the samples end before the energy could be measured")
            return
        is_own = has_all_cpu_time and history.kind != "monitor"
        # A solve's estimate is of its ranks, which stop recording before the shutdown.
        unrecorded = SHUTDOWN if history.kind == "solve" and processes else None
        uncounted_seconds = launchers_seconds if is_own else None
        account.add_energy(name, energy, cpu_seconds, uncounted_seconds, unrecorded)

        if name in history.lost_hosts and not energy.missing_seconds:
            account.energy.mark_incomplete(name, "contact was lost before the end of the run")
        elif not energy.is_measured and not has_all_cpu_time:
            lack = "the estimate of energy lacks the last CPU time of processes that were killed"
            account.energy.mark_incomplete(name, lack)
        elif not energy.is_measured and of_job is not None and history.kind != "solve":
            is_busy = (energy.busy_cpu_seconds or 0) > _IDLE_CORES * (1 + (timeline.seconds or 0))
            is_elsewhere = name != history.spool.header.node
            if gap := self._gap(name, samples, of_job, is_busy and is_elsewhere and not processes):
                account.energy.mark_incomplete(name, f"the estimate of energy lacks {gap}")

    def _gap(self, name: str, samples: NodeSamples, of_job: float, has_work: bool) -> str | None:
        """Describe the job's CPU time that a node's samples missed, or return None if negligible.

        `of_job` is the CPU time that was sampled. `has_work` says that the node is a remote one
        that was busy, although no process of the job recorded there.
        """
        unseen_seconds = max(_readings(samples, job_cpu.NAME, job_cpu.UNSEEN_SENSOR), default=0)
        # A session that ends normally takes its last samples after the end of the run.
        is_session = (job_cpu.NAME, job_cpu.RANKS_SENSOR) in samples.series
        end_seconds = (self._account.timeline.end_seconds or 0) - _CLOCK_ERROR_SECONDS
        if self._was_lost(name, samples) or (is_session and samples.last_seconds < end_seconds):
            return "the CPU time after sampling was cut off"
        if unseen_seconds > max(_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_FRACTION * of_job):
            return "some CPU time of short processes that no process of the job waited for"
        if of_job == 0 and has_work:
            return (
                "the work there, whose processes were too short to be seen or did not inherit the "
                "job's environment"
            )
        return None

    def _was_lost(self, name: str, samples: NodeSamples) -> bool:
        """Return whether a node was reported lost, or its samples end long before the run does."""
        silent_seconds = (self._account.timeline.end_seconds or 0) - samples.last_seconds
        limit_seconds = SAME_END_SECONDS + self._history.config.sample_seconds
        return name in self._history.lost_hosts or silent_seconds > limit_seconds


def _describe_reach(reach: events.ReachedOutside) -> str:
    """Return the note on a launcher that may have run work on hosts that were not metered."""
    started = f"the command started {reach.launcher}"
    if not reach.hosts:
        return f"{started}, whose nodes were not metered; run solvemeter itself inside that job"
    hosts = name_nodes(reach.hosts)
    return f"{started}, which may have used hosts that were not metered: {hosts}"


def _readings(samples: NodeSamples, meter: str, sensor: str) -> list[float]:
    """Return the finite values that were sampled from one sensor."""
    series = samples.series.get((meter, sensor))
    return list(filter(math.isfinite, series.values if series else ()))


def _cpu_seconds_by_interval(
    boundaries: Floats,
    samples: NodeSamples,
    processes: list[Process],
    total_seconds: float | None,
    is_solve: bool,
) -> tuple[Floats | None, float]:
    """Return the job's CPU time on one node in each interval, and its launchers' CPU time.

    The processes' own records are combined with the node's samples. `total_seconds` is the sampled
    total, if there is one. The first value is None if nothing is known. The second is CPU time that
    the first does not include, and is 0 except for a solve whose processes all finished.
    """
    if total_seconds is None and not processes:
        return None, 0
    of_job = _growth(boundaries, samples, job_cpu.SENSOR)
    of_ranks = sum((p.cpu_seconds_between(boundaries) for p in processes), 0 * of_job)
    if (job_cpu.NAME, job_cpu.RANKS_SENSOR) in samples.series:
        # A session's ranks started before the recording, and their own reports are the more exact.
        sampled = _growth(boundaries, samples, job_cpu.RANKS_SENSOR)
        of_children = np.maximum(of_job - sampled, 0)
        if killed := [p.seconds(p.clocked()[-1][0]) for p in processes if not p.left]:
            unreported = np.diff(np.maximum(boundaries, min(killed)))
            of_ranks = _with_rest(boundaries, of_ranks, unreported, float(sampled.sum()))
        return of_ranks + of_children, 0
    if processes and is_solve:
        # The rest was used by solvemeter and its launcher, unless it includes a killed rank's time.
        rest_seconds = max((total_seconds or 0) - of_ranks.sum(), 0)
        if all(each.left for each in processes):
            return of_ranks, rest_seconds
        return of_ranks + rest_seconds * np.eye(1, len(of_job))[0], 0
    return _with_rest(boundaries, of_ranks, np.maximum(of_job - of_ranks, 0), total_seconds or 0), 0


def _with_rest(
    boundaries: Floats, reported: Floats, weights: Floats, total_seconds: float
) -> Floats:
    """Add to each interval's reported CPU time a part of the unreported rest of a total.

    The rest is divided in proportion to `weights`, or to the intervals' lengths if all are zero.
    """
    if not weights.any():
        weights = np.diff(boundaries)
    return reported + max(total_seconds - float(reported.sum()), 0) * weights / (weights.sum() or 1)


def _growth(boundaries: Floats, samples: NodeSamples, sensor: str) -> Floats:
    """Return how much a sensor of the job's CPU time grew in each interval."""
    series = samples.series.get((job_cpu.NAME, sensor))
    if series is None or not (is_read := np.isfinite(series.values)).any():
        return np.zeros(len(boundaries) - 1)
    seconds = seconds_of(series, samples.origin_ns)[is_read]
    # The readings just before and just after the run are taken as those at its start and its end.
    first, last = np.searchsorted(seconds, boundaries[[0, -1]])
    around = slice(max(first - 1, 0), last + 1)
    seconds, values = seconds[around], np.asarray(series.values)[is_read][around]
    return np.diff(np.interp(boundaries, np.clip(seconds, *boundaries[[0, -1]]), values))
