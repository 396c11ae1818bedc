"""Importer for the Standard Workload Format (SWF).

In addition to the job table, the dataset keeps the log's own fields and header in the tables `swf`
and `swf_header`, so that an export can reproduce them.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.delimited import parse_numbers
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty, line_blocks
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.analysis.jobs.zones import is_zone
from solvemeter.errors import InputError

# The status codes of a partial execution: more parts follow, or this is the last part.
_CONTINUED, _LAST_COMPLETED, _LAST_FAILED = 2.0, 3.0, 4.0
_UNEVEN_NOTE = "jobs whose partial executions differ in processor count, kept as separate rows"

#: The 18 fields of a job's line, in order.
FIELDS = (
    *("job", "submit", "wait", "run", "processors", "cpu_time", "memory", "requested_processors"),
    *("requested_time", "requested_memory", "status", "user", "group", "executable", "queue"),
    *("partition", "preceding_job", "think_time"),
)
_STATUSES = dict(enumerate(["failed", "completed", "requeued", "completed", "failed", "cancelled"]))


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read one SWF log into a dataset. Raises `InputError` if `paths` names more than one file."""
    path, *others = paths
    if others:
        raise InputError("each SWF log has its own clock and job numbers; import one at a time")
    header, blocks = list[str](), []
    for lines in line_blocks(path):
        is_comment = lines["text"].str.contains(r"^\s*;")
        header += lines["text"].filter(is_comment).str.strip_chars().to_list()
        blocks.append(_parse_job_lines(lines.filter(~is_comment), path, context))
    fields = concat_nonempty(blocks, paths, "job lines")
    submits = fields["submit"].filter(fields["submit"] >= 0)
    context.note_count(
        (submits.diff() < 0).sum(), "jobs submitted earlier than the job on the previous line"
    )

    pairs = re.findall(r"(?m)^; *(\w+): *(\S+)", "\n".join(header))
    settings = {key.lower(): value for key, value in pairs}
    origin = settings.get("unixstarttime", "")
    if not origin.isdecimal():
        context.notes.append("the header has no UnixStartTime, so dates count from 1970")
    zone = settings.get("timezonestring", "")
    tables = {
        "jobs": _job_table(
            _merge_partial_executions(fields, context), int(origin) if origin.isdecimal() else 0
        ),
        "swf": fields,
        "swf_header": pl.DataFrame({"line": header}, {"line": pl.String}),
    }
    return Dataset("swf", zone if is_zone(zone) else context.time_zone, tables, context.notes)


def _parse_job_lines(lines: pl.DataFrame, path: Path, context: ImportContext) -> pl.DataFrame:
    """Split SWF job lines into their 18 numeric fields, rejecting malformed lines.

    A rejected line raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    lines = lines.select("line", parts=pl.col("text").str.extract_all(r"\S+"))
    count = pl.col("parts").list.len()
    cause = pl.format("the line has {} columns, but SWF has exactly 18, separated by blanks", count)
    lines = context.reject_rows(lines, path, count != len(FIELDS), cause)
    texts = lines.select("line", pl.col("parts").list.to_struct(fields=FIELDS).struct.unnest())
    fields = parse_numbers(texts, FIELDS, path, context)
    is_out_of_range = pl.any_horizontal(pl.col(FIELDS).is_null() | (pl.col(FIELDS).abs() > 2**53))
    return context.reject_rows(fields, path, is_out_of_range, pl.lit("a field is not finite")).drop(
        "line"
    )


def _merge_partial_executions(fields: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Reduce each SWF job that is listed as partial executions to a single line.

    SWF may have a line for each stretch of time in which a job ran, and perhaps a summary line. The
    summary is used if there is one, and otherwise the parts are added up, unless they differ in
    their processor count. The added column `suspended` is the time between parts that were added
    up.
    """
    lines = fields.with_columns(suspended=pl.lit(None, pl.Float64))
    is_marked = pl.col("status").is_in([_CONTINUED, _LAST_COMPLETED, _LAST_FAILED])
    if len(lines.filter(is_marked)):
        lines = lines.with_row_index("position")
        # The last part of a cancelled job has status 5. Like all later parts, it has no submit
        # time.
        follows_part = (pl.col("status") == _CONTINUED).shift().over("job") & (pl.col("submit") < 0)
        is_part = (is_marked | follows_part.fill_null(False)) & (pl.col("job") >= 0)
        summaries, parts = lines.filter(~is_part), lines.filter(is_part)
        unsummarised = parts.join(summaries, "job", "anti", maintain_order="left")
        context.merged["partial executions of jobs that have a summary line"] += len(parts) - len(
            unsummarised
        )
        lines = (
            pl.concat([summaries, _sum_parts(unsummarised, context)])
            .sort("position")
            .drop("position")
        )
    numbers = lines.filter(~is_marked, pl.col("job") >= 0)["job"]
    repeated = numbers.filter(numbers.is_duplicated()).cast(pl.Int64).cast(pl.String)
    context.note_names(
        "job numbers that repeat without being partial executions, all kept", repeated
    )
    return lines


def _sum_parts(parts: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Add up the partial executions of each SWF job into one line.

    Normally only the first part has a submit time, and a later part's wait time counts from the end
    of the previous part. Parts that differ in their processor count stay separate.
    """

    def known(name: str) -> pl.Expr:
        return pl.col(name).replace(-1, None)

    def total(name: str) -> pl.Expr:
        return pl.when(known(name).is_not_null().all()).then(pl.col(name).sum()).otherwise(-1)

    is_even = known("processors").drop_nulls().n_unique().over("job") <= 1
    uneven, even = parts.filter(~is_even), parts.filter(is_even)
    context.note_names(_UNEVEN_NOTE, uneven["job"].cast(pl.Int64).cast(pl.String))
    last_end = (known("submit") + known("wait") + known("run")).last()
    first_start = (known("submit") + known("wait")).first()
    # Some logs give each part a submit time of its own.
    has_own_submit = known("submit").last() > known("submit").first()
    between = pl.when(has_own_submit).then(last_end - first_start - known("run").sum())
    added = {name: total(name) for name in ("run", "cpu_time")}
    added |= {name: pl.col(name).max() for name in ("processors", "memory")}
    added["status"] = pl.col("status").last()
    added["suspended"] = between.otherwise(known("wait").slice(1).sum()).clip(0)
    joined = even.group_by("job").agg(pl.exclude(*added).first(), **added)
    context.merged["partial executions, added to the first of their job"] += len(even) - len(joined)
    return pl.concat([uneven, joined.select(parts.columns)])


def _job_table(fields: pl.DataFrame, origin_unix_seconds: int) -> pl.DataFrame:
    """Convert SWF fields to the job table. SWF's times count from `origin_unix_seconds`."""

    def known(name: str) -> pl.Expr:
        return pl.when(pl.col(name) >= 0).then(name)

    def integer(name: str) -> pl.Expr:
        return known(name).cast(pl.Int64)

    rows = fields.select("job").with_row_index("preceding_row").unique("job", keep="last")
    preceding = fields.select(job=known("preceding_job"))
    preceding = preceding.join(rows, "job", "left", maintain_order="left")
    submit = known("submit") + origin_unix_seconds
    return fields.select(
        source=pl.lit("swf"),
        job_id=integer("job").cast(pl.String),
        **{name: integer(name).cast(pl.String) for name in FIELDS[11:16]},
        status=integer("status").replace_strict(_STATUSES, default="unknown"),
        **{
            SUBMIT: submit,
            START: submit + known("wait"),
            END: submit + known("wait") + known("run") + pl.col("suspended").fill_null(0),
        },
        wait_seconds=known("wait"),
        runtime_seconds=known("run"),
        suspended_seconds="suspended",
        requested_seconds=known("requested_time"),
        processors=integer("processors"),
        requested_processors=integer("requested_processors"),
        cpu_seconds=known("cpu_time") * known("processors"),
        peak_memory_bytes=known("memory") * known("processors") * 1024,
        requested_memory_bytes=known("requested_memory") * known("requested_processors") * 1024,
        preceding_row=preceding["preceding_row"],
    )
