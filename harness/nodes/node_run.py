"""The file of a run that has samples of nodes, and no ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.harness.energy.node import account_node
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.run_file import create_run_file


@dataclass
class SampledNode:
    """`origin_ns` is the node's own clock at the timeline's zero.

    `job_cpu_seconds` is the job's CPU time there. Where it is unknown, the node's is used.
    """

    name: str
    cpus: int
    samples: NodeSamples = field(default_factory=NodeSamples)
    origin_ns: int = 0
    job_cpu_seconds: float | None = None


def write_node_run(
    path: Path,
    kind: str,
    nodes: Sequence[SampledNode],
    timeline: Timeline,
    options: MeasurementOptions,
    *,
    configuration: Mapping[str, Any],
    result: Mapping[str, Any],
    notes: Sequence[str] = (),
) -> None:
    with create_run_file(path, kind, timeline, options) as writer:
        for node in nodes:
            writer.add_samples(node.name, node.samples, node.origin_ns)
            energy = account_node(
                node.samples, node.origin_ns, timeline.boundaries, timeline.idle_span, node.cpus
            )
            knows_job = node.job_cpu_seconds is not None
            cpu_seconds = node.job_cpu_seconds if knows_job else energy.busy_cpu_seconds
            by_interval = None if cpu_seconds is None else np.array([cpu_seconds])
            writer.add_energy(node.name, energy, by_interval, is_cpu_complete=knows_job)
        writer.finish(dict(configuration) | asdict(options), {}, result, notes)
