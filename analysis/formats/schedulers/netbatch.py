"""Importer for Intel Netbatch accounting logs, following the Parallel Workloads Archive's rules."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text import delimited
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty, line_blocks
from solvemeter.analysis.formats.text.times import parse_times, resolve_ambiguous_times
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.errors import InputError

_FIELDS = (
    *("job", "group", "user", "command", "submit", "start", "end", "exit_status", "suspended"),
    *("wall", "user_cpu", "system_cpu", "rss", "virtual", "machine", "iteration"),
    *("iteration_submit", "memory", "cores"),
)
_TIMES = ("submit", "iteration_submit", "start", "end")
_NUMBERS = (*_FIELDS[7:14], "iteration", "memory", "cores")
_PAGE_BYTES = 4096

_RUN, _WAIT = pl.col("end") - pl.col("start"), pl.col("start") - pl.col("submit")
_CPU = pl.col("user_cpu") + pl.col("system_cpu")
_CPU_EXCESS = _CPU / pl.col("cores").ceil() - _RUN.clip(0)
#: The irregularities that an import counts, each with the text of its note.
_ANOMALIES = {
    "jobs with fractional cores, rounded up": pl.col("cores") != pl.col("cores").ceil(),
    "jobs with an exit status other than 0, marked as failed": pl.col("exit_status") != 0,
    "jobs with a CPU time of 0, treated as unknown": _CPU == 0,
    "jobs with a negative run time, set to 0": _RUN < 0,
    "jobs with a run time below -60 s": _RUN < -60,
    "jobs with a negative wait time, set to 0": _WAIT < 0,
    "jobs with a wait time below -60 s": _WAIT < -60,
    "jobs with a mean CPU time above their run time, kept": _CPU_EXCESS > 0,
    "jobs with a mean CPU time more than 60 s above their run time": _CPU_EXCESS > 60,
}


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read Netbatch CSV logs into a dataset with one row per iteration of a job.

    An iteration is one attempt to run the job. Irregularities, such as negative run times, are
    counted in the notes.
    """
    frames, anomalies = [], Counter[str]()
    for path in paths:
        for block in _read_blocks(path, context):
            anomalies.update(block.select(**_ANOMALIES).sum().row(0, named=True))
            frames.append(_job_table(block))
    jobs = concat_nonempty(frames, paths, "Netbatch jobs")
    preceding_rows, gaps = _chain_iterations(jobs)
    counts = {**anomalies, "gaps in iteration numbers, kept": gaps}
    context.notes += [f"{what}: {count:,}" for what, count in counts.items()]
    jobs = jobs.with_columns(preceding_row=preceding_rows)
    return Dataset("netbatch", context.time_zone, {"jobs": jobs}, context.notes)


def _read_blocks(path: Path, context: ImportContext) -> Iterator[pl.DataFrame]:
    """Yield the rows of a Netbatch log in large frames, with numbers and times parsed.

    Each row's `submit` is the time at which its own iteration was submitted, where that is known. A
    malformed line raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    separator = ""
    for lines in line_blocks(path):
        if not separator and not lines.is_empty():
            separator, title_lines = _find_start(
                lines["text"].head(delimited.MAX_TITLE_LINES), path
            )
            lines = lines.slice(title_lines)
        block = delimited.split_lines(lines, _FIELDS, separator or ",", path, context)
        block = context.reject_rows(
            block, path, pl.col("job").is_null(), pl.lit("the job has no id")
        )
        block = delimited.parse_numbers(block, _NUMBERS, path, context, separator)
        block = parse_times(block, _TIMES, path, context)
        has_no_time = pl.all_horizontal(pl.col(_TIMES).is_null())
        block = context.reject_rows(
            block, path, has_no_time, pl.lit("the line has no times, so it is not a job")
        )
        block, _ = resolve_ambiguous_times(block, _TIMES, pl.col("wall"), pl.col("job"), context)
        # Each iteration is a job of its own, submitted at its own time.
        cores = pl.when(pl.col("cores") > 0).then("cores")
        yield block.with_columns(cores, submit=pl.coalesce("iteration_submit", "submit"))


def _find_start(lines: pl.Series, path: Path) -> tuple[str, int]:
    """Return a Netbatch log's separator, and the number of title and header lines at its start.

    If no line looks like a job, the separator is a comma. Raises `InputError` if a header shows
    that the columns are in an unexpected order.
    """
    for index, line in enumerate(lines):
        separator = delimited.guess_separator(line)
        fields = [field.lower() for field in delimited.split_fields(line, separator)]
        if sum(field.lstrip("-")[:1].isdigit() for field in fields) > 3:
            return separator, index
        for word in ("group", "start", "exit", "machine", "cores"):
            position = next(i for i, name in enumerate(_FIELDS) if word in name)
            if (
                len(fields) >= len(_FIELDS)
                and word in line.lower()
                and word not in fields[position]
            ):
                cause = f"has its columns in another order; {word} must be number {position + 1}"
                raise InputError(f"{path} {cause}")
    return ",", 0 if len(lines) == delimited.MAX_TITLE_LINES else len(lines)


def _job_table(block: pl.DataFrame) -> pl.DataFrame:
    """Convert parsed Netbatch rows to the columns of the job table.

    The columns have compact types, because one month of one Netbatch pool has 13 million rows.
    """

    def positive(amount: pl.Expr) -> pl.Expr:
        return pl.when(amount > 0).then(amount)

    def integer(amount: pl.Expr) -> pl.Expr:
        return amount.cast(pl.Int32, strict=False)

    exit_status = pl.col("exit_status")
    statuses = {True: "completed", False: "failed"}
    status = (exit_status == 0).replace_strict(statuses, default="unknown")
    return block.select(
        source=pl.lit("netbatch", pl.Enum(["netbatch"])),
        job_id=pl.col("job") + "",  # A copy, so that the block's text can be freed.
        user=pl.col("user").cast(pl.Categorical),
        group=pl.col("group").cast(pl.Categorical),
        executable=pl.col("command").cast(pl.Categorical),
        hosts=pl.col("machine").cast(pl.Categorical),
        status=status.cast(pl.Enum(["completed", "failed", "unknown"])),
        exit_code=integer(exit_status),
        **{SUBMIT: "submit", START: "start", END: "end"},
        wait_seconds=_WAIT.clip(0),
        runtime_seconds=_RUN.clip(0),
        suspended_seconds="suspended",
        cpu_seconds=positive(_CPU),
        processors=integer(pl.col("cores").ceil()),
        peak_rss_bytes=positive(pl.col("rss")) * _PAGE_BYTES,
        peak_virtual_bytes=positive(pl.col("virtual")) * _PAGE_BYTES,
        peak_memory_bytes=positive(pl.col("memory")) * 2**30,
        iteration=integer(pl.col("iteration")),
    )


def _chain_iterations(jobs: pl.DataFrame) -> tuple[pl.Series, int]:
    """Return the row index of each row's previous iteration, and the total number of gaps.

    The index is null for a job's first iteration. A gap is a jump in a job's iteration numbers.
    """
    iterations = jobs.select("job_id", "iteration").with_row_index("row").drop_nulls("iteration")
    repeated = iterations.filter(pl.col("job_id").hash().is_duplicated())
    repeated = repeated.sort("job_id", "iteration", "row")
    follows = pl.col("job_id") == pl.col("job_id").shift()
    before, step = pl.col("row").shift(), pl.col("iteration").diff()
    links = repeated.select("row", before=before, step=step, follows=follows)
    links = links.filter("follows")
    preceding_rows = pl.repeat(None, len(jobs), dtype=pl.UInt32, eager=True)
    return preceding_rows.scatter(links["row"], links["before"]), int((links["step"] > 1).sum())
