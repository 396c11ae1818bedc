"""The file of a run whose nodes were sampled from outside its processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from solvemeter.harness.energy.account import RunAccount, accounting
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import account_node
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.result import Result


@dataclass
class SampledNode:
    """`job_cpu_seconds` is the job's CPU time there. Where it is unknown, the node's is used."""

    name: str
    cpus: int
    samples: NodeSamples = field(default_factory=NodeSamples)
    job_cpu_seconds: float | None = None
    is_lost: bool = False


def write_node_run(
    path: Path,
    nodes: Sequence[SampledNode],
    timeline: Timeline,
    config: MeasurementOptions,
    result: Result,
) -> None:
    with accounting(path, timeline, config) as account:
        for node in nodes:
            add_node(account, node)
        account.finish(result)


def add_node(account: RunAccount, node: SampledNode, ranks_cpu_seconds: Floats | float = 0) -> None:
    """What its CPU time has beyond that of its ranks in each interval is spread evenly."""
    timeline = account.timeline
    account.add_samples(node.name, node.samples)
    energy = account_node(node.samples, timeline.boundaries, timeline.idle_span, node.cpus)
    knows_job, by_interval = node.job_cpu_seconds is not None, None
    cpu_seconds = node.job_cpu_seconds if knows_job else energy.busy_cpu_seconds
    if cpu_seconds is not None:
        others_seconds = max(cpu_seconds - float(np.sum(ranks_cpu_seconds)), 0)
        shares = np.diff(timeline.boundaries) / (timeline.seconds or 1)
        by_interval = ranks_cpu_seconds + others_seconds * shares
    account.add_energy(node.name, energy, by_interval, is_cpu_complete=knows_job)
    if node.is_lost and not energy.is_measured:
        account.energy.mark_incomplete(node.name, "its sampler was lost before the end")
