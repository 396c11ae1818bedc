"""The file of a run that has samples of nodes, and no ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from solvemeter.harness.energy.account import accounting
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
            account.add_samples(node.name, node.samples)
            spans = timeline.boundaries, timeline.idle_span
            energy = account_node(node.samples, *spans, node.cpus)
            knows_job = node.job_cpu_seconds is not None
            cpu_seconds = node.job_cpu_seconds if knows_job else energy.busy_cpu_seconds
            by_interval = None if cpu_seconds is None else np.array([cpu_seconds])
            account.add_energy(node.name, energy, by_interval, is_cpu_complete=knows_job)
            if node.is_lost and not energy.is_measured:
                account.energy.mark_incomplete(node.name, "its sampler was lost before the end")
        account.finish(result)
