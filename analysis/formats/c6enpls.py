"""The C6EnPLS dataset (doi:10.3390/fi17050203): its summary tables, and its result files if any.

The raw samples of C6EnPLS: its published energy again, and figures without its known biases.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.formats.schedulers import lsf
from solvemeter.analysis.formats.text.delimited import read_headed
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.formats.text.times import with_fitting_times, with_times
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, Row, job_frame, with_flag
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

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


# The study repeated these runs. Its full dataset keeps them under results/**/recovered/.
_SUPERSEDED = "887340 890920 891473 909614 920081 922185 924509 925453 928990 929723"
_COUNTS = {
    "matrix_size": "size",
    "computing_proc": "compute_ranks",
    "total_proc": "ranks",
    "number_of_nodes": "nodes",
    "fault_tolerance": "tolerance",
    "fault_happened": "faults",
    "blocking_factor": "block",
    "repetition": "repetition",
    "error_code": "exit_code",
}
#: Only the statistics table has a use for these, so a file may lack them.
_OPTIONAL = {"nxsock": "ranks_per_socket", "spk_checkpoint_iteration": "checkpoint_iteration"}
_COUNTS |= _OPTIONAL
_CHOICES = {
    "algorithm": {"imeco": "ime", "spk": "scalapack"},
    "precision": {"single": "single", "double": "double"},
    "balanced": {"y": "span", "n": "fill"},
    "rank_assignment": {"s": "span", "f": "fill"},
}
_OF_THE_REPORT = "cpu_seconds mean_memory_bytes peak_memory_bytes turnaround_seconds queue user"
_HAS_RUN = pl.col("status").is_in(["completed", "unrecovered"])
# The raw samples show that those past a job's ends add up to 3.3 s of its mean power, however long
# the job is. An excess of 3.5 s would be 5% of a job of this length.
_LONGEST_INFLATED_SECONDS = 70
_FLAGS = {
    "unrecovered": (
        pl.col("status") == "unrecovered",
        "ScaLAPACK jobs that never recovered from their faults, though LSF reported success",
    ),
    "superseded": (pl.col("status") == "superseded", "runs that the study repeated"),
    "unverified": (
        _HAS_RUN & (pl.col("solver") == "ime") & (pl.col("precision") == "single"),
        "single-precision IMe jobs whose answer was not checked",
    ),
    "peak-below-mean": (
        _HAS_RUN & (pl.col("peak_power_watts") < pl.col("mean_power_watts")),
        "published peaks below the mean, since they add only the nodes sampled in one second",
    ),
    "energy-inflated": (
        pl.col("energy_joules").is_not_null()
        & (pl.col("runtime_seconds") <= _LONGEST_INFLATED_SECONDS),
        f"jobs of up to {_LONGEST_INFLATED_SECONDS} s, whose energy and mean power may be over 5% "
        "too high, from samples past their ends",
    ),
    "placement-mislabelled": (
        pl.col("placement") != pl.col("rank_assignment"),
        "jobs that rank_assignment mislabels; their placement is taken from balanced",
    ),
    "no-metadata": (pl.col("solver").is_null(), "jobs with energy but no configuration"),
}


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    folder, reading.time_zone = _find_folder(paths), "Europe/Rome"
    configurations = _configurations(_table(folder, "jobs_data"), reading)
    published = _published_figures(_table(folder, "jobs_info"), reading)
    jobs = configurations.join(published, "job_id", "full", coalesce=True)
    joined = len(configurations) + len(published) - len(jobs)
    reading.merged["rows of jobs_info, joined to their row of jobs_data"] += joined
    status = pl.col("status").fill_null("unknown")
    jobs = jobs.sort("job_id").with_columns(status, source=pl.lit("c6enpls"))
    for flag, (condition, meaning) in _FLAGS.items():
        reading.count(jobs.select(condition.sum()).item(), f"{meaning} ({flag})")
        jobs = with_flag(jobs, flag, condition)

    tables = {"jobs": jobs.drop("rank_assignment")}
    if reports := [
        row for path in sorted(folder.glob("results/**/*.txt")) for row in _results(path, reading)
    ]:
        reading.count(len(reports), "jobs with result files")
        tables["jobs"] = tables["jobs"].join(
            job_frame(reports).unique("job_id"), "job_id", "left", maintain_order="left"
        )
    if sensor_files := sorted(folder.glob("sensors_data/*.csv*")):
        tables["samples"] = samples = read_samples(sensor_files, reading)
        figures = figures_from_samples(samples, jobs)
        reading.count(len(figures), "jobs with raw samples, and so with corrected figures")
        tables["jobs"] = tables["jobs"].join(figures, "job_id", "left", maintain_order="left")
    return Dataset("c6enpls", reading.time_zone, tables, reading.notes)


def _find_folder(paths: Sequence[Path]) -> Path:
    folder = paths[0].parent if paths[0].is_file() else paths[0]
    for found in (*folder.glob("jobs_data.csv*"), *sorted(folder.glob("*/jobs_data.csv*"))):
        return found.parent
    raise InputError(f"{folder} has no jobs_data.csv; give the folder of the C6EnPLS dataset")


def _table(folder: Path, stem: str) -> Path:
    return min(folder.glob(f"{stem}.csv*"), default=folder / f"{stem}.csv")


def _read_table(
    path: Path, texts: Sequence[str], numbers: Sequence[str], reading: Reading
) -> pl.DataFrame:
    blocks = read_headed(path, ["jobid", *texts], numbers, reading, _OPTIONAL)
    table = require_jobs([*blocks], [path], "jobs")
    table = table.with_columns(job_id=pl.col("jobid").str.replace(r"\.0*$", ""))
    is_number = pl.col("job_id").str.contains(r"^\d+$").fill_null(False)
    is_bad = ~pl.col("job_id").is_first_distinct() | ~is_number
    return reading.without(table, path, is_bad, pl.lit("the job id is repeated, or not a number"))


def _configurations(path: Path, reading: Reading) -> pl.DataFrame:
    numbers = [*_COUNTS, "condition_n", "runtime", "call_runtime", "req_whole_time"]
    texts = ["jobname", "nodes", "start_ts", "end_ts", *_CHOICES]
    table = _read_table(path, texts, numbers, reading)
    table = with_times(table, times := ("start_ts", "end_ts"), path, reading)
    table, _ = with_fitting_times(table, times, pl.col("runtime"), pl.col("job_id"), reading)
    for name, meanings in _CHOICES.items():
        value = pl.col(name).str.to_lowercase()
        cause = pl.format(f"{name} is '{{}}'", name)
        table = reading.without(table, path, ~value.is_in(list(meanings)), cause)
        table = table.with_columns(value.replace_strict(meanings, default=None))
    endings = {0: "completed", -99: "unrecovered"}
    status = pl.col("error_code").replace_strict(endings, default="failed")
    return table.select(
        "job_id",
        "precision",
        "rank_assignment",
        name="jobname",
        status=pl.when(pl.col("job_id").is_in(_SUPERSEDED.split()))
        .then(pl.lit("superseded"))
        .otherwise(status),
        solver="algorithm",
        placement="balanced",
        condition="condition_n",
        **{ours: pl.col(theirs).cast(pl.Int64, strict=False) for theirs, ours in _COUNTS.items()},
        hosts=pl.col("nodes").str.replace_all(r"\d+\*", "").str.replace_all(":", ","),
        **{START: "start_ts", END: "end_ts"},
        runtime_seconds="runtime",
        requested_seconds=pl.col("req_whole_time") * 60,
        solve_seconds="call_runtime",
    ).with_columns(spare_ranks=pl.col("ranks") - pl.col("compute_ranks"), processors="ranks")


def _published_figures(path: Path, reading: Reading) -> pl.DataFrame:
    numbers = ["energy_from_delta_e", "mean_sys_power_from_delta_e", "max_sys_power"]
    return _read_table(path, [], numbers, reading).select(
        "job_id",
        energy_joules=pl.col("energy_from_delta_e") * JOULES_PER_KWH,
        energy_source=pl.lit("node meter"),
        energy_measured=True,
        energy_scope=pl.lit("node"),
        mean_power_watts="mean_sys_power_from_delta_e",
        peak_power_watts="max_sys_power",
    )


def _results(report: Path, reading: Reading) -> list[Row]:
    """LSF's figures, and the solver's error from the table beside the report."""
    folders = ("csv" if name == "txt" else name for name in report.parts)
    table, error = Path(*folders).with_suffix(".csv"), None
    for _, line in numbered_lines(table) if table.exists() else ():
        if line.startswith("data,") and error is None:
            error = pl.Series([line.rpartition(",")[2].strip()]).cast(float, strict=False).item()
    figures = {"relative_error": error if error and error > 0 else None}
    jobs = lsf.parse(report, reading)
    return [
        {key: job[key] for key in ("job_id", *_OF_THE_REPORT.split())} | figures for job in jobs
    ]
