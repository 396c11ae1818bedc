"""Reading the raw sensor samples of the C6EnPLS dataset, and summarising them for each job.

The published energy is recomputed, and corrected values without its known biases are added.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.formats.text.delimited import read_columns
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, Row, job_frame

_TIME = "time_unix_seconds"
_FANS = {f"fan{number}{side}": f"fan{number}{side}_rpm" for number in "12345" for side in "ab"}
#: The columns of the sensor files, each with its name in solvemeter's table `samples`.
_SAMPLE_COLUMNS = {
    "timestamp_measure": _TIME,
    "delta_e": "energy_step_joules",
    "sys_power": "power_watts",
    "cpu_power": "cpu_power_watts",
    "mem_power": "memory_power_watts",
    "cpu_util": "cpu_percent",
    "sys_util": "system_percent",
    "mem_util": "memory_activity_percent",
    "io_util": "io_percent",
    "amb_temp": "inlet_celsius",
    "cpu1_temp": "cpu1_celsius",
    "cpu2_temp": "cpu2_celsius",
    "exh_temp": "exhaust_celsius",
    "sysairflow": "airflow_cfm",
    **_FANS,
}
#: A file may lack every column but those of the time, the energy and the node's power.
_OPTIONAL = list(_SAMPLE_COLUMNS)[3:]
#: The columns of the job table that are means, each with the columns of `samples` that it covers.
_CLIMATE = {
    "mean_cpu_celsius": ("cpu1_celsius", "cpu2_celsius"),
    "mean_fan_rpm": tuple(_FANS.values()),
    **{
        f"mean_{name}": (name,)
        for name in _SAMPLE_COLUMNS.values()
        if name.endswith(("_percent", "_cfm", "inlet_celsius", "exhaust_celsius"))
    },
}
# Samples come every 1 to 3 s, so a wider gap at a job's start or end means that some are missing.
_MAX_GAP_SECONDS = 3


def read_samples(paths: Sequence[Path], context: ImportContext) -> pl.DataFrame:
    """Read the raw sensor files into one table of distinct samples, by job, node and time.

    Energy steps are converted to joules, and the first step of each node in each job is set to 0.
    """
    blocks = [
        block.select(pl.col("jobid", "nodename").cast(pl.Categorical), *_SAMPLE_COLUMNS)
        for path in paths
        for block in read_columns(
            path, ["jobid", "nodename"], list(_SAMPLE_COLUMNS), context, _OPTIONAL
        )
    ]
    names = {"jobid": "job_id", "nodename": "node", **_SAMPLE_COLUMNS}
    samples = concat_nonempty(blocks, paths, "samples").rename(names)
    samples = samples.drop_nulls(["job_id", "node", _TIME]).unique(
        ["job_id", "node", _TIME], keep="first", maintain_order=True
    )
    # The energy step of a node's first sample can be the meter's cumulative total, so ignore it.
    step = pl.col("energy_step_joules")
    is_first = pl.col(_TIME) == pl.col(_TIME).min().over("job_id", "node")
    return samples.sort("job_id", "node", _TIME).with_columns(
        energy_step_joules=pl.when(is_first).then(0.0).otherwise(step * JOULES_PER_KWH)
    )


def summarise_samples(samples: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    """Return a row per job with its energy summed from the raw samples, as the study did.

    Where the samples cover the whole job, the row also has the corrected energy and power, and the
    temperatures, fan speeds, airflow and utilisation.
    """
    spans = {job_id: rest for job_id, *rest in jobs.select("job_id", START, END, "nodes").rows()}
    rows = []
    for (job_id,), job in samples.group_by("job_id", maintain_order=True):
        row = {"job_id": job_id, "sampled_energy_joules": job["energy_step_joules"].sum()}
        if job_id in spans:
            row |= _corrected_energy(job, *spans[job_id]) | _climate(job, *spans[job_id])
        rows.append(row)
    return job_frame(rows)


def _covering_nodes(
    samples: pl.DataFrame, start: float | None, end: float | None, nodes: int | None
) -> list[pl.DataFrame]:
    """Return each node's samples if they cover every node from start to end, or else nothing.

    Nothing is returned either if the job's times are unknown or implausible.
    """
    if start is None or end is None or not 0 < end - start < 10**6:
        return []
    by_node = samples.partition_by("node")
    gaps = (max(node[_TIME][0] - start, end - node[_TIME][-1]) for node in by_node)
    return by_node if len(by_node) == nodes and max(gaps, default=0) <= _MAX_GAP_SECONDS else []


def _corrected_energy(samples: pl.DataFrame, start: float, end: float, nodes: int | None) -> Row:
    """Return a job's energy, mean power and peak power between exactly its start and its end.

    The samples of all nodes are interpolated to one time grid.
    """
    samples = samples.drop_nulls(["energy_step_joules", "power_watts"])
    if not (by_node := _covering_nodes(samples, start, end, nodes)):
        return {}
    grid = np.arange(start, end + 1)
    joules, watts = 0.0, np.zeros(len(grid))
    for node in by_node:
        times = node[_TIME].to_numpy()
        joules += np.diff(np.interp([start, end], times, node["energy_step_joules"].cum_sum()))[0]
        watts += np.interp(grid, times, node["power_watts"])
    return {
        "corrected_energy_joules": joules,
        "corrected_mean_power_watts": joules / (end - start),
        "corrected_peak_power_watts": watts.max(),
    }


def _climate(samples: pl.DataFrame, start: float, end: float, nodes: int | None) -> Row:
    """Return a job's means of the `_CLIMATE` over its time, nodes and sensors, and its CPUs' peak.

    A mean is left out unless all of its sensors cover the job on every node.
    """
    row: Row = {}
    for name, columns in _CLIMATE.items():
        known = samples.select("node", _TIME, *columns).drop_nulls()
        if by_node := _covering_nodes(known, start, end, nodes):
            grid = np.arange(start, end + 1)
            curves = np.array([np.interp(grid, n[_TIME], n[c]) for n in by_node for c in columns])
            row[name] = np.trapezoid(curves.mean(axis=0)) / max(1, len(grid) - 1)
            row |= {"peak_cpu_celsius": curves.max()} if name == "mean_cpu_celsius" else {}
    return row
