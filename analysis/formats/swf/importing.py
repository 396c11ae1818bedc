"""Reading the Standard Workload Format. Its header and fields are also kept as they were.

Jobs that SWF lists in parts: a line for each stretch of running, and perhaps a summary.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.text.delimited import with_numbers
from solvemeter.analysis.formats.text.reading import Reading, line_blocks, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.analysis.jobs.zones import is_zone
from solvemeter.errors import InputError

_CONTINUED, _LAST_COMPLETED, _LAST_FAILED = 2.0, 3.0, 4.0
_UNEVEN = "jobs whose parts differ in their processors, so each part is a row"


def whole_jobs(fields: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """One line for each job. `suspended` is the time between the parts that were joined."""
    lines = fields.with_columns(suspended=pl.lit(None, pl.Float64))
    is_marked = pl.col("status").is_in([_CONTINUED, _LAST_COMPLETED, _LAST_FAILED])
    if len(lines.filter(is_marked)):
        lines = lines.with_row_index("place")
        # A job that is cancelled ends in a part with status 5. Like the others, it has no submit.
        follows_part = (pl.col("status") == _CONTINUED).shift().over("job") & (pl.col("submit") < 0)
        is_part = (is_marked | follows_part.fill_null(False)) & (pl.col("job") >= 0)
        wholes, parts = lines.filter(~is_part), lines.filter(is_part)
        unsummed = parts.join(wholes, "job", "anti", maintain_order="left")
        reading.merged["parts of jobs that have a summary line"] += len(parts) - len(unsummed)
        lines = pl.concat([wholes, _joined(unsummed, reading)]).sort("place").drop("place")
    numbers = lines.filter(~is_marked, pl.col("job") >= 0)["job"]
    repeated = numbers.filter(numbers.is_duplicated()).cast(pl.Int64).cast(pl.String)
    reading.doubt("job numbers on several lines that are not parts, all kept", repeated)
    return lines


def _joined(parts: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """Only the first part has a submit time. A later one waits from the end of the one before."""

    def known(name: str) -> pl.Expr:
        return pl.col(name).replace(-1, None)

    def total(name: str) -> pl.Expr:
        return pl.when(known(name).is_not_null().all()).then(pl.col(name).sum()).otherwise(-1)

    is_even = known("processors").drop_nulls().n_unique().over("job") <= 1
    uneven, even = parts.filter(~is_even), parts.filter(is_even)
    reading.doubt(_UNEVEN, uneven["job"].cast(pl.Int64).cast(pl.String))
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
    reading.merged["parts, added to their job's first"] += len(even) - len(joined)
    return pl.concat([uneven, joined.select(parts.columns)])


FIELDS = (
    *("job", "submit", "wait", "run", "processors", "cpu_time", "memory", "requested_processors"),
    *("requested_time", "requested_memory", "status", "user", "group", "executable", "queue"),
    *("partition", "preceding_job", "think_time"),
)
_STATUSES = dict(enumerate(["failed", "completed", "requeued", "completed", "failed", "cancelled"]))


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    path, *others = paths
    if others:
        raise InputError("each SWF log has its own clock and job numbers; import one at a time")
    header, blocks = list[str](), []
    for lines in line_blocks(path):
        is_comment = lines["text"].str.contains(r"^\s*;")
        header += lines["text"].filter(is_comment).str.strip_chars().to_list()
        blocks.append(_split(lines.filter(~is_comment), path, reading))
    fields = require_jobs(blocks, paths, "job lines")
    submits = fields["submit"].filter(fields["submit"] >= 0)
    reading.count((submits.diff() < 0).sum(), "jobs submitted before the line above")

    pairs = re.findall(r"(?m)^; *(\w+): *(\S+)", "\n".join(header))
    facts = {key.lower(): value for key, value in pairs}
    origin = facts.get("unixstarttime", "")
    if not origin.isdecimal():
        reading.notes.append("the header has no UnixStartTime, so dates count from 1970")
    zone = facts.get("timezonestring", "")
    tables = {
        "jobs": _jobs_of(whole_jobs(fields, reading), int(origin) if origin.isdecimal() else 0),
        "swf": fields,
        "swf_header": pl.DataFrame({"line": header}, {"line": pl.String}),
    }
    return Dataset("swf", zone if is_zone(zone) else reading.time_zone, tables, reading.notes)


def _split(lines: pl.DataFrame, path: Path, reading: Reading) -> pl.DataFrame:
    lines = lines.select("line", parts=pl.col("text").str.extract_all(r"\S+"))
    count = pl.col("parts").list.len()
    cause = pl.format("it has {} columns, but SWF has exactly 18, separated by blanks", count)
    lines = reading.without(lines, path, count != len(FIELDS), cause)
    texts = lines.select("line", pl.col("parts").list.to_struct(fields=FIELDS).struct.unnest())
    fields = with_numbers(texts, FIELDS, path, reading)
    is_unreal = pl.any_horizontal(pl.col(FIELDS).is_null() | (pl.col(FIELDS).abs() > 2**53))
    return reading.without(fields, path, is_unreal, pl.lit("a field is not finite")).drop("line")


def _jobs_of(fields: pl.DataFrame, origin_unix_seconds: int) -> pl.DataFrame:
    def known(name: str) -> pl.Expr:
        return pl.when(pl.col(name) >= 0).then(name)

    def whole(name: str) -> pl.Expr:
        return known(name).cast(pl.Int64)

    rows = fields.select("job").with_row_index("preceding_row").unique("job", keep="last")
    preceding = fields.select(job=known("preceding_job"))
    preceding = preceding.join(rows, "job", "left", maintain_order="left")
    submit = known("submit") + origin_unix_seconds
    return fields.select(
        source=pl.lit("swf"),
        job_id=whole("job").cast(pl.String),
        **{name: whole(name).cast(pl.String) for name in FIELDS[11:16]},
        status=whole("status").replace_strict(_STATUSES, default="unknown"),
        **{
            SUBMIT: submit,
            START: submit + known("wait"),
            END: submit + known("wait") + known("run") + pl.col("suspended").fill_null(0),
        },
        wait_seconds=known("wait"),
        runtime_seconds=known("run"),
        suspended_seconds="suspended",
        requested_seconds=known("requested_time"),
        processors=whole("processors"),
        requested_processors=whole("requested_processors"),
        cpu_seconds=known("cpu_time") * known("processors"),
        peak_memory_bytes=known("memory") * known("processors") * 1024,
        requested_memory_bytes=known("requested_memory") * known("requested_processors") * 1024,
        preceding_row=preceding["preceding_row"],
    )
