"""Importer for the C6EnPLS dataset of solver runs and their energy (doi:10.3390/fi17050203).

The two summary tables are required: jobs_data has the configurations, and jobs_info the published
energy and power. The result files and the raw sensor samples are read if they are present. See
docs/how-to/reproduce-c6enpls.md.
"""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.c6enpls_sensors import read_samples, summarise_samples
from solvemeter.analysis.formats.schedulers import lsf
from solvemeter.analysis.formats.text.delimited import read_columns
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty
from solvemeter.analysis.formats.text.times import parse_times, resolve_ambiguous_times
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, Row, job_frame, with_flag
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

# The study repeated these runs. Its full dataset keeps them under results/**/recovered/.
_SUPERSEDED_JOB_IDS = "887340 890920 891473 909614 920081 922185 924509 925453 928990 929723"
#: The integer columns of jobs_data, each with its name in the job table.
_INTEGER_COLUMNS = {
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
#: Only the statistics in the report use these columns, so a file may lack them.
_OPTIONAL_COLUMNS = {
    "nxsock": "ranks_per_socket",
    "spk_checkpoint_iteration": "checkpoint_iteration",
}
_INTEGER_COLUMNS |= _OPTIONAL_COLUMNS
#: The columns of jobs_data that have a fixed set of values, with solvemeter's word for each value.
_CHOICE_COLUMNS = {
    "algorithm": {"imeco": "ime", "spk": "scalapack"},
    "precision": {"single": "single", "double": "double"},
    "balanced": {"y": "span", "n": "fill"},
    "rank_assignment": {"s": "span", "f": "fill"},
}
_LSF_REPORT_COLUMNS = (
    "cpu_seconds mean_memory_bytes peak_memory_bytes turnaround_seconds queue user"
)
_HAS_RUN = pl.col("status").is_in(["completed", "unrecovered"])
# The published energy includes samples from outside the job. The raw data show that these add as
# much as 3.3 s of the job's mean power, however long the job is. An excess of 3.5 s would be 5% of
# a job of this length.
_MAX_INFLATED_SECONDS = 70
#: The known problems of the dataset. Each flag has its condition and the text of its note.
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
        "jobs whose published peak power is below their mean, since the peak adds up only the "
        "nodes that were sampled in the same second",
    ),
    "energy-inflated": (
        pl.col("energy_joules").is_not_null()
        & (pl.col("runtime_seconds") <= _MAX_INFLATED_SECONDS),
        f"jobs of up to {_MAX_INFLATED_SECONDS} s, whose energy and mean power may be over 5% "
        "too high, since they include samples from outside the job",
    ),
    "placement-mislabelled": (
        pl.col("placement") != pl.col("rank_assignment"),
        "jobs that rank_assignment mislabels; their placement is taken from balanced",
    ),
    "no-metadata": (pl.col("solver").is_null(), "jobs with energy but no configuration"),
}


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read the C6EnPLS dataset, and flag the jobs that have known problems.

    `paths[0]` is the dataset's directory, a file in it, or its parent. Other paths are ignored. The
    context's time zone is set to that of the study, Europe/Rome.
    """
    folder, context.time_zone = _find_folder(paths), "Europe/Rome"
    configurations = _read_configurations(_table_path(folder, "jobs_data"), context)
    published = _read_published_energy(_table_path(folder, "jobs_info"), context)
    jobs = configurations.join(published, "job_id", "full", coalesce=True)
    joined = len(configurations) + len(published) - len(jobs)
    context.merged["rows of jobs_info, joined to their row of jobs_data"] += joined
    status = pl.col("status").fill_null("unknown")
    jobs = jobs.sort("job_id").with_columns(status, source=pl.lit("c6enpls"))
    for flag, (condition, meaning) in _FLAGS.items():
        context.note_count(jobs.select(condition.sum()).item(), f"{meaning} ({flag})")
        jobs = with_flag(jobs, flag, condition)

    tables = {"jobs": jobs.drop("rank_assignment")}
    if reports := [
        row
        for path in sorted(folder.glob("results/**/*.txt"))
        for row in _read_result_files(path, context)
    ]:
        context.note_count(len(reports), "jobs with result files")
        tables["jobs"] = tables["jobs"].join(
            job_frame(reports).unique("job_id"), "job_id", "left", maintain_order="left"
        )
    if sensor_files := sorted(folder.glob("sensors_data/*.csv*")):
        tables["samples"] = samples = read_samples(sensor_files, context)
        energies = summarise_samples(samples, jobs)
        context.note_count(len(energies), "jobs with raw samples, used to correct energy and power")
        tables["jobs"] = tables["jobs"].join(energies, "job_id", "left", maintain_order="left")
    return Dataset("c6enpls", context.time_zone, tables, context.notes)


def _find_folder(paths: Sequence[Path]) -> Path:
    """Return the directory that contains jobs_data.csv, or raise `InputError` if there is none.

    The search covers `paths[0]`, or its directory if it is a file, and one level below that.
    """
    folder = paths[0].parent if paths[0].is_file() else paths[0]
    for found in (*folder.glob("jobs_data.csv*"), *sorted(folder.glob("*/jobs_data.csv*"))):
        return found.parent
    raise InputError(f"{folder} has no jobs_data.csv; give the directory of the C6EnPLS dataset")


def _table_path(folder: Path, stem: str) -> Path:
    """Return the path of the CSV file named `stem`, which may have a compression suffix."""
    return min(folder.glob(f"{stem}.csv*"), default=folder / f"{stem}.csv")


def _read_table(
    path: Path, texts: Sequence[str], numbers: Sequence[str], context: ImportContext
) -> pl.DataFrame:
    """Read columns of a C6EnPLS summary table, rejecting rows with a repeated or invalid job id.

    `texts` and `numbers` name the columns to read as text and as floats, and `job_id` is added. A
    rejected row raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    blocks = read_columns(path, ["jobid", *texts], numbers, context, _OPTIONAL_COLUMNS)
    table = concat_nonempty([*blocks], [path], "jobs")
    table = table.with_columns(job_id=pl.col("jobid").str.replace(r"\.0*$", ""))
    is_number = pl.col("job_id").str.contains(r"^\d+$").fill_null(False)
    is_bad = ~pl.col("job_id").is_first_distinct() | ~is_number
    return context.reject_rows(
        table, path, is_bad, pl.lit("the job id is repeated or is not a number")
    )


def _read_configurations(path: Path, context: ImportContext) -> pl.DataFrame:
    """Read each job's settings, times and status from jobs_data, as columns of the job table."""
    numbers = [*_INTEGER_COLUMNS, "condition_n", "runtime", "call_runtime", "req_whole_time"]
    texts = ["jobname", "nodes", "start_ts", "end_ts", *_CHOICE_COLUMNS]
    table = _read_table(path, texts, numbers, context)
    table = parse_times(table, times := ("start_ts", "end_ts"), path, context)
    table, _ = resolve_ambiguous_times(table, times, pl.col("runtime"), pl.col("job_id"), context)
    for name, meanings in _CHOICE_COLUMNS.items():
        value = pl.col(name).str.to_lowercase()
        cause = pl.format(f"{name} is '{{}}'", name)
        table = context.reject_rows(table, path, ~value.is_in(list(meanings)), cause)
        table = table.with_columns(value.replace_strict(meanings, default=None))
    statuses = {0: "completed", -99: "unrecovered"}
    status = pl.col("error_code").replace_strict(statuses, default="failed")
    return table.select(
        "job_id",
        "precision",
        "rank_assignment",
        name="jobname",
        status=pl.when(pl.col("job_id").is_in(_SUPERSEDED_JOB_IDS.split()))
        .then(pl.lit("superseded"))
        .otherwise(status),
        solver="algorithm",
        placement="balanced",
        condition="condition_n",
        **{
            column: pl.col(name).cast(pl.Int64, strict=False)
            for name, column in _INTEGER_COLUMNS.items()
        },
        hosts=pl.col("nodes").str.replace_all(r"\d+\*", "").str.replace_all(":", ","),
        **{START: "start_ts", END: "end_ts"},
        runtime_seconds="runtime",
        requested_seconds=pl.col("req_whole_time") * 60,
        solve_seconds="call_runtime",
    ).with_columns(spare_ranks=pl.col("ranks") - pl.col("compute_ranks"), processors="ranks")


def _read_published_energy(path: Path, context: ImportContext) -> pl.DataFrame:
    """Read each job's published energy, mean power and peak power from jobs_info."""
    numbers = ["energy_from_delta_e", "mean_sys_power_from_delta_e", "max_sys_power"]
    return _read_table(path, [], numbers, context).select(
        "job_id",
        energy_joules=pl.col("energy_from_delta_e") * JOULES_PER_KWH,
        energy_source=pl.lit("node meter"),
        energy_measured=True,
        energy_scope=pl.lit("node"),
        mean_power_watts="mean_sys_power_from_delta_e",
        peak_power_watts="max_sys_power",
    )


def _read_result_files(report: Path, context: ImportContext) -> list[Row]:
    """Return a row per job of an LSF report, with its resource usage and the solver's error.

    The relative error comes from the CSV file of the same name, which is in a directory `csv` where
    the report is in `txt`. Every job gets that file's first error, or None if the file is missing
    or the error is not positive.
    """
    before, txt, after = report.as_posix().rpartition("/txt/")
    table, error = Path(before + (txt and "/csv/") + after).with_suffix(".csv"), None
    for _, line in numbered_lines(table) if table.exists() else ():
        if line.startswith("data,") and error is None:
            error = pl.Series([line.rpartition(",")[2].strip()]).cast(float, strict=False).item()
    accuracy = {"relative_error": error if error and error > 0 else None}
    jobs = lsf.parse(report, context)
    return [
        {key: job[key] for key in ("job_id", *_LSF_REPORT_COLUMNS.split())} | accuracy
        for job in jobs
    ]
