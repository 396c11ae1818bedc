"""Intel Netbatch accounting logs, by the rules of the Parallel Workloads Archive."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text import delimited
from solvemeter.analysis.formats.text.reading import Reading, line_blocks, require_jobs
from solvemeter.analysis.formats.text.times import with_fitting_times, with_times
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.errors import InputError

FIELDS = (
    *("job", "group", "user", "command", "submit", "start", "end", "exit_status", "suspended"),
    *("wall", "user_cpu", "system_cpu", "rss", "virtual", "machine", "iteration"),
    *("iteration_submit", "memory", "cores"),
)
_TIMES = ("submit", "iteration_submit", "start", "end")
_NUMBERS = (*FIELDS[7:14], "iteration", "memory", "cores")
_PAGE_BYTES = 4096

_RUN, _WAIT = pl.col("end") - pl.col("start"), pl.col("start") - pl.col("submit")
_CPU = pl.col("user_cpu") + pl.col("system_cpu")
_CPU_EXCESS = _CPU / pl.col("cores").ceil() - _RUN.clip(0)
_ANOMALIES = {
    "fractional cores, rounded up": pl.col("cores") != pl.col("cores").ceil(),
    "exit status other than 0, so failed": pl.col("exit_status") != 0,
    "CPU time of 0, so unknown": _CPU == 0,
    "negative run time, set to 0": _RUN < 0,
    "negative run time beyond a minute": _RUN < -60,
    "negative wait time, set to 0": _WAIT < 0,
    "negative wait time beyond a minute": _WAIT < -60,
    "mean CPU time above run time, kept": _CPU_EXCESS > 0,
    "mean CPU time above run time by more than a minute": _CPU_EXCESS > 60,
}


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames, anomalies = [], Counter[str]()
    for path in paths:
        for block in _blocks(path, reading):
            anomalies.update(block.select(**_ANOMALIES).sum().row(0, named=True))
            frames.append(_jobs_of(block))
    jobs = require_jobs(frames, paths, "Netbatch jobs")
    preceding_rows, gaps = _chain_iterations(jobs)
    counts = {**anomalies, "gaps in iteration numbers, kept": gaps}
    reading.notes += [f"{what}: {count:,}" for what, count in counts.items()]
    jobs = jobs.with_columns(preceding_row=preceding_rows)
    return Dataset("netbatch", reading.time_zone, {"jobs": jobs}, reading.notes)


def _blocks(path: Path, reading: Reading) -> Iterator[pl.DataFrame]:
    separator = ""
    for lines in line_blocks(path):
        if not separator and not lines.is_empty():
            separator, titles = _find_start(lines["text"].head(delimited.MOST_TITLE_LINES), path)
            lines = lines.slice(titles)
        block = delimited.split_lines(lines, FIELDS, separator or ",", path, reading)
        block = reading.without(block, path, pl.col("job").is_null(), pl.lit("the job has no id"))
        block = delimited.with_numbers(block, _NUMBERS, path, reading, separator)
        block = with_times(block, _TIMES, path, reading)
        has_no_time = pl.all_horizontal(pl.col(_TIMES).is_null())
        block = reading.without(block, path, has_no_time, pl.lit("it has no times, so is no job"))
        block, _ = with_fitting_times(block, _TIMES, pl.col("wall"), pl.col("job"), reading)
        # Each iteration is a job of its own, submitted at its own time.
        cores = pl.when(pl.col("cores") > 0).then("cores")
        yield block.with_columns(cores, submit=pl.coalesce("iteration_submit", "submit"))


def _find_start(lines: pl.Series, path: Path) -> tuple[str, int]:
    """The separator, and how many lines of titles and header come before the first job."""
    for index, line in enumerate(lines):
        separator = delimited.likeliest_separator(line)
        fields = [field.lower() for field in delimited.fields_of(line, separator)]
        if sum(field.lstrip("-")[:1].isdigit() for field in fields) > 3:
            return separator, index
        for word in ("group", "start", "exit", "machine", "cores"):
            place = next(i for i, name in enumerate(FIELDS) if word in name)
            if len(fields) >= len(FIELDS) and word in line.lower() and word not in fields[place]:
                cause = f"has its columns in another order; {word} must be number {place + 1}"
                raise InputError(f"{path} {cause}")
    return ",", 0 if len(lines) == delimited.MOST_TITLE_LINES else len(lines)


def _jobs_of(block: pl.DataFrame) -> pl.DataFrame:
    """In narrow types: a month of one pool is 13 million rows."""

    def positive(amount: pl.Expr) -> pl.Expr:
        return pl.when(amount > 0).then(amount)

    def whole(amount: pl.Expr) -> pl.Expr:
        return amount.cast(pl.Int32, strict=False)

    exit_status = pl.col("exit_status")
    endings = {True: "completed", False: "failed"}
    status = (exit_status == 0).replace_strict(endings, default="unknown")
    return block.select(
        source=pl.lit("netbatch", pl.Enum(["netbatch"])),
        job_id=pl.col("job") + "",  # A copy, so that the block's text can be freed.
        user=pl.col("user").cast(pl.Categorical),
        group=pl.col("group").cast(pl.Categorical),
        executable=pl.col("command").cast(pl.Categorical),
        hosts=pl.col("machine").cast(pl.Categorical),
        status=status.cast(pl.Enum(["completed", "failed", "unknown"])),
        exit_code=whole(exit_status),
        **{SUBMIT: "submit", START: "start", END: "end"},
        wait_seconds=_WAIT.clip(0),
        runtime_seconds=_RUN.clip(0),
        suspended_seconds="suspended",
        cpu_seconds=positive(_CPU),
        processors=whole(pl.col("cores").ceil()),
        peak_rss_bytes=positive(pl.col("rss")) * _PAGE_BYTES,
        peak_virtual_bytes=positive(pl.col("virtual")) * _PAGE_BYTES,
        peak_memory_bytes=positive(pl.col("memory")) * 2**30,
        iteration=whole(pl.col("iteration")),
    )


def _chain_iterations(jobs: pl.DataFrame) -> tuple[pl.Series, int]:
    """For each row, that of the iteration before; and the number of gaps."""
    iterations = jobs.select("job_id", "iteration").with_row_index("row").drop_nulls("iteration")
    repeated = iterations.filter(pl.col("job_id").hash().is_duplicated())
    repeated = repeated.sort("job_id", "iteration", "row")
    follows = pl.col("job_id") == pl.col("job_id").shift()
    before, step = pl.col("row").shift(), pl.col("iteration").diff()
    links = repeated.select("row", before=before, step=step, follows=follows)
    links = links.filter("follows")
    preceding_rows = pl.repeat(None, len(jobs), dtype=pl.UInt32, eager=True)
    return preceding_rows.scatter(links["row"], links["before"]), int((links["step"] > 1).sum())
