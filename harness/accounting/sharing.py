"""The split of one node's energy among the jobs that run on it.

A job that is alone on the node gets all of its energy, and the time without a job is the idle rest.
Jobs that run together split the energy by CPU time, or else by cores. A GPU that the scheduler has
given to one job is that job's alone. All times are seconds on the node's monotonic clock.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import asdict

from solvemeter.harness.accounting.shares import Job, Share
from solvemeter.harness.energy.curve import Flags, Floats
from solvemeter.harness.energy.node import (
    MAX_FILLED_FRACTION,
    NodeEnergy,
    account_node,
    is_memory_or_gpu,
)
from solvemeter.harness.meters.sample_log import NodeSamples

# Jobs that together use less than this much of one core are asleep. Their CPU times are then noise.
_MIN_BUSY_CORES = 0.01
# A job may lack this much sampling and still count as complete. The hooks' clock ticks every 10 ms.
_TOLERATED_GAP_SECONDS = 0.05
_RULES = "cpu-time", "cores", "equal"


@dataclass
class Tally:
    """The running total of one job's energy on this node, or of the node's idle rest.

    The job `began` and `ended` at the times that its hooks noted, and is sampled from `start`.
    `cpu_readings` holds recent pairs of a time and the CPU time that its cgroup had used by then.
    The filled seconds and joules are those of gaps in the readings, bridged at the nearby power.
    `parts_of_totals` has each set of components that the node's total has been made of.
    """

    job: Job
    began: float
    start: float
    began_unix_seconds: float
    hook_call: str | None = None
    ended: float = math.inf
    cpu_readings: list[tuple[float, float]] = field(default_factory=list)
    seconds: float = 0
    unmeasured_seconds: float = 0
    filled_seconds: float = 0
    joules: float = 0
    filled_joules: float = 0
    node_joules: float = 0
    node_filled_joules: float = 0
    component_joules: dict[str, float] = field(default_factory=dict)
    component_seconds: dict[str, float] = field(default_factory=dict)
    meters: set[str] = field(default_factory=set)
    parts_of_totals: set[frozenset[str]] = field(default_factory=set)
    rules: set[str] = field(default_factory=set)

    def share(self, node: str, state: str) -> Share:
        """Return the tally as a record, with only the components that were measured throughout.

        As in any run, bridged gaps count only while they are a small part of the time.
        """
        start = self.began_unix_seconds + (self.start - self.began)
        is_bridged = self.filled_seconds <= MAX_FILLED_FRACTION * self.seconds
        lacking_seconds = self.unmeasured_seconds + (0 if is_bridged else self.filled_seconds)
        # The idle rest also holds the bridged energy that jobs have not kept.
        filled_joules = self.filled_joules if self.job.job_id else self.node_filled_joules
        joules = max(self.joules - (0 if is_bridged else filled_joules), 0)
        node_joules = self.node_joules - (0 if is_bridged else self.node_filled_joules)
        has_energy = bool(self.meters) and (node_joules > 1e-6 or not lacking_seconds)
        least_seconds = self.seconds - self.unmeasured_seconds - _TOLERATED_GAP_SECONDS
        scope = "node" if self.parts_of_totals == {frozenset(["node"])} else "components"
        return Share(
            **asdict(self.job),
            node=node,
            began_unix_seconds=self.began_unix_seconds,
            start_unix_seconds=start,
            end_unix_seconds=start + self.seconds,
            state=state,
            hook_call=self.hook_call,
            has_gaps=self.start - self.began + lacking_seconds > _TOLERATED_GAP_SECONDS
            or len(self.parts_of_totals) > 1,
            energy_joules=joules if has_energy else None,
            node_energy_joules=node_joules if has_energy else None,
            component_joules={
                name: total
                for name, total in self.component_joules.items()
                if has_energy and is_bridged and name != "node"
                if self.component_seconds[name] >= least_seconds
            },
            energy_source="+".join(sorted(self.meters)) or None,
            energy_scope=scope if self.parts_of_totals else None,
            energy_share="+".join(rule for rule in _RULES if rule in self.rules) or None,
            cpu_seconds=self.cpu_readings[-1][1] if self.cpu_readings else None,
        )


def settle(
    samples: NodeSamples, jobs: Sequence[Tally], idle: Tally, span: tuple[float, float]
) -> NodeEnergy:
    """Add the node's energy within `span` to the tallies, and return that energy."""
    moments = {t for job in jobs for t in (job.start, job.ended, *dict(job.cpu_readings))}
    boundaries = np.array([span[0], *sorted(t for t in moments if span[0] < t < span[1]), span[1]])
    lengths = np.diff(boundaries)
    node = account_node(samples, boundaries, max_filled_fraction=math.inf)
    is_present = np.array(
        [(job.start <= boundaries[:-1]) & (boundaries[1:] <= job.ended) for job in jobs], bool
    ).reshape(len(jobs), len(lengths))
    fractions, rules = _fractions(jobs, is_present, boundaries)
    is_shared = is_present.sum(axis=0) > 1

    joules = {name: component.joules for name, component in node.components.items()}
    total = sum((joules[name] for name in node.parts_of_total), np.zeros(len(lengths)))
    job_totals, job_joules = fractions * total, {name: fractions * joules[name] for name in joules}
    for gpu in joules:
        holds = is_present & np.array([gpu in job.job.gpus for job in jobs], bool)[:, None]
        holders = holds.sum(axis=0)
        held = np.where(holders > 0, holds / holders.clip(1), fractions) * joules[gpu]
        job_totals += held - job_joules[gpu]
        job_joules[gpu] = held

    for row, job in enumerate(jobs):
        parts = {name: job_joules[name][row] for name in joules}
        _add(job, node, lengths, is_present[row], job_totals[row], total, parts)
        job.rules |= set(rules[is_present[row] & is_shared].tolist())
    is_idle = ~is_present.any(axis=0)
    parts = {name: joules[name] * is_idle for name in joules}
    _add(idle, node, lengths, np.ones_like(is_idle), total * is_idle, total, parts)
    return node


def _fractions(
    jobs: Sequence[Tally], is_present: Flags, boundaries: Floats
) -> tuple[Floats, np.ndarray]:
    """Return each job's fraction of the energy in each interval, and the rule of each interval.

    `is_present` has a row for each job and a column for each interval. The first rule is taken for
    which every job that is present has a weight.
    """
    cpu_seconds, cores = np.full((2, *is_present.shape), np.nan)
    for row, job in enumerate(jobs):
        cores[row] = job.job.cores or np.nan
        if job.cpu_readings:
            cpu_seconds[row] = np.diff(np.interp(boundaries, *np.transpose(job.cpu_readings)))
    cpu_seconds, cores = (np.where(is_present, each, 0) for each in (cpu_seconds, cores))
    applies = [
        cpu_seconds.sum(axis=0) > _MIN_BUSY_CORES * np.diff(boundaries),
        cores.sum(axis=0) > 0,
    ]
    weights = np.select(applies, [cpu_seconds, cores], is_present)
    sums = weights.sum(axis=0)
    return weights / np.where(sums > 0, sums, 1), np.select(applies, _RULES[:2], _RULES[2])


def _add(
    tally: Tally,
    node: NodeEnergy,
    lengths: Floats,
    is_present: Flags,
    joules: Floats,
    node_joules: Floats,
    component_joules: dict[str, Floats],
) -> None:
    """Add the energy of the intervals in which a job was present to its tally."""
    if not is_present.any():
        return
    seconds, parts = float(lengths @ is_present), node.parts_of_total
    tally.seconds += seconds
    if not node.is_measured:
        tally.unmeasured_seconds += seconds
        return
    measured = [node.components[name] for name in parts]
    missing = max(float((c.missing_seconds + c.stalled_seconds) @ is_present) for c in measured)
    lacks_a_part = parts != ["node"] and any(map(is_memory_or_gpu, node.lost_components))
    tally.unmeasured_seconds += seconds if lacks_a_part else missing
    filled_seconds = np.max([each.filled_seconds for each in measured], axis=0) * is_present
    tally.filled_seconds += float(filled_seconds.sum())
    tally.filled_joules += float(joules @ (filled_seconds / lengths))
    tally.node_filled_joules += float(node_joules @ (filled_seconds / lengths))
    tally.joules += float(joules.sum())
    tally.node_joules += float(node_joules @ is_present)
    tally.meters |= {node.components[name].meter for name in parts}
    tally.parts_of_totals.add(frozenset(parts))
    for name, values in component_joules.items():
        stalled = float(node.components[name].stalled_seconds @ is_present)
        tally.component_joules[name] = tally.component_joules.get(name, 0) + float(values.sum())
        tally.component_seconds[name] = tally.component_seconds.get(name, 0) + seconds - stalled
