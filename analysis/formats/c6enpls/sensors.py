"""The raw samples of C6EnPLS: its published energy again, and figures without its known biases."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.formats.text.delimited import read_headed
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, Row, job_frame

_READINGS = {
    "timestamp_measure": "time_unix_seconds",
    "delta_e": "energy_step_joules",
    "sys_power": "power_watts",
    "cpu_power": "cpu_power_watts",
    "mem_power": "memory_power_watts",
    "cpu_util": "cpu_percent",
    "amb_temp": "inlet_celsius",
    "cpu1_temp": "cpu1_celsius",
    "cpu2_temp": "cpu2_celsius",
    "fan1a": "fan_rpm",
}
_TIME = "time_unix_seconds"
# Samples come every 1 to 3 s, so a wider gap at a job's end means that some are missing.
_WIDEST_GAP_SECONDS = 3


def read_samples(paths: Sequence[Path], reading: Reading) -> pl.DataFrame:
    blocks = [
        block.select(pl.col("jobid", "nodename").cast(pl.Categorical), *_READINGS)
        for path in paths
        for block in read_headed(path, ["jobid", "nodename"], list(_READINGS), reading)
    ]
    names = {"jobid": "job_id", "nodename": "node", **_READINGS}
    samples = require_jobs(blocks, paths, "samples").rename(names)
    samples = samples.drop_nulls(["job_id", "node", _TIME]).unique(
        ["job_id", "node", _TIME], keep="first", maintain_order=True
    )
    # A node's first step can be its meter's whole reading.
    step = pl.col("energy_step_joules")
    is_first = pl.col(_TIME) == pl.col(_TIME).min().over("job_id", "node")
    return samples.sort("job_id", "node", _TIME).with_columns(
        energy_step_joules=pl.when(is_first).then(0.0).otherwise(step * JOULES_PER_KWH)
    )


def figures_from_samples(samples: pl.DataFrame, jobs: pl.DataFrame) -> pl.DataFrame:
    spans = {job_id: rest for job_id, *rest in jobs.select("job_id", START, END, "nodes").rows()}
    rows = []
    for (job_id,), job in samples.group_by("job_id", maintain_order=True):
        row = {"job_id": job_id, "sampled_energy_joules": job["energy_step_joules"].sum()}
        rows.append(row | (_corrected(job, *spans[job_id]) if job_id in spans else {}))
    return job_frame(rows)


def _corrected(
    samples: pl.DataFrame, start: float | None, end: float | None, nodes: int | None
) -> Row:
    """Each node is interpolated to one clock, which runs from the job's start to its end."""
    if (
        start is None
        or end is None
        or not 0 < end - start < 10**6
        or samples["node"].n_unique() != nodes
    ):
        return {}
    clock = np.arange(start, end + 1)
    joules, watts = 0.0, np.zeros(len(clock))
    for node in samples.drop_nulls(["energy_step_joules", "power_watts"]).partition_by("node"):
        times = node[_TIME].to_numpy()
        if max(times[0] - start, end - times[-1]) > _WIDEST_GAP_SECONDS:
            return {}
        joules += np.diff(np.interp([start, end], times, node["energy_step_joules"].cum_sum()))[0]
        watts += np.interp(clock, times, node["power_watts"])
    return {
        "corrected_energy_joules": joules,
        "corrected_mean_power_watts": joules / (end - start),
        "corrected_peak_power_watts": watts.max(),
    }
