"""Reading the Standard Workload Format. Its header and fields are also kept as they were."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.swf.parts import whole_jobs
from solvemeter.analysis.formats.text.delimited import with_numbers
from solvemeter.analysis.formats.text.reading import Reading, line_blocks, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.analysis.jobs.zones import is_zone
from solvemeter.errors import InputError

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
