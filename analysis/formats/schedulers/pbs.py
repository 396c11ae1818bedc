"""Importer for the job listings and accounting logs of PBS and Torque.

Four formats are detected from a file's first lines: `qstat -f` as text, `qstat -f` as JSON, the
server's accounting log, and the energies that NCAR's `qhist` prints. Each parser yields a job's raw
attributes, which pbs_attributes.py interprets.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.schedulers.merging import DELETED, ENDED, QUEUED, RUNNING
from solvemeter.analysis.formats.schedulers.pbs_attributes import (
    Attributes,
    Record,
    pbs_job_row,
    refine_statuses,
)
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty
from solvemeter.analysis.formats.text.times import LATER_SUFFIX
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, SUBMIT, Row, with_columns_present
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines, text_blocks

# Matches a string or an unquoted value in qstat's JSON, however badly it is escaped.
_JSON_TOKEN = re.compile(
    r"""
      "(?P<closed>(?:[^"\\\n]|\\.)*+)" (?= \s*[:}\]] | ,\s*["{\[] )
    | "(?P<to_the_line_end>.*)" (?= ,?[ \t]*$ )
    | "(?P<over_lines>(?:[^"\\]|\\.)*+)"
    | (?<=:) [ \t]*+ (?!null\b) (?P<bare>[^"{}\[\],:\n]*+) (?= \s*[,}] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_WHITESPACE = re.compile(r"\s*")

_ACCOUNTING_LINE = re.compile(r"([^;]*\d:\d\d[^;]*);(\w);([^;]*);(.*)")

_PAIR = re.compile(r"""([^\s=]+)=(?:"([^"]*)"|'([^']*)'|([^\s"']\S*|))(?:\s+|$)""")
_TIMESTAMP = re.compile(r"\W*(\d+)\D(\d+)\D(\d+)\D+(\d+):(\d+)(?::(\d+))?\W*")
# The types of accounting records are Q (queued), S (started), E (ended), R (rerun), D (deleted) and
# A (aborted).
_STATE_OF_RECORD_TYPE = {"Q": "Q", "S": "R", "E": "F", "R": "requeued", "D": "F", "A": "F"}
_STAGE_OF_RECORD_TYPE = {
    "Q": QUEUED,
    "S": RUNNING,
    "E": ENDED,
    "R": ENDED,
    "D": DELETED,
    "A": DELETED,
}
_OTHER_RECORDS = "records of other events, such as reservations, licences and changes"
_CLOCK_CHANGE_SECONDS, _ZONE_STEP_SECONDS = 3600, 900
_MAX_ZONE_DIFFERENCE_SECONDS = 26 * 3600

_Lines = Iterable[tuple[int, str]]

# A job begins at qstat's "Job Id:" line, at a bare id from qhist, or at a shell prompt whose qstat
# command names the job.
_HEADING = re.compile(
    r"\s*job id:\s*(\S+)|(\d[\w\[\]]*\.[\w.-]+)\s*$|\S*[>$#] qstat .*?\b(\d{2,}\S*)", re.IGNORECASE
)
_ATTRIBUTE = re.compile(r" *([A-Za-z][\w.()\- ]*?) += ?(.*)")
_QHIST_ENERGY = re.compile(r"(?:e-)?(node|cpu|ram|gpu\d+) *(?:eng)? *\(j\)")


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read PBS or Torque listings and accounting logs into a dataset of jobs.

    The parent records of job arrays are left out, and counted in `context.dropped`.
    """
    frames = []
    for path in paths:
        frames += records.to_frames(_parse_file(path, context), path, context)
    found = concat_nonempty(frames, paths, "PBS jobs; give qstat -f output or an accounting log")
    is_parent = pl.col("job_id").str.contains("[]", literal=True)
    context.dropped["parent records of job arrays"] += len(found.filter(is_parent))
    found = _fill_times_from_log(found.filter(~is_parent), context)
    jobs = refine_statuses(records.build_job_table(found, context)).drop("logged", strict=False)
    jobs = jobs.sort(SUBMIT, "job_id", maintain_order=True)
    return records.scheduler_dataset("pbs", jobs, context)


def _parse_file(path: Path, context: ImportContext) -> Iterator[Row]:
    """Detect the format of a PBS file, and yield a job-table row for each of its records.

    Times stay as text. A malformed record raises `InputError`, or is skipped if
    `context.skip_malformed` is set.
    """
    opening = [line.strip() for _, line in islice(numbered_lines(path), 50) if line.strip()]
    is_accounting = any(map(_ACCOUNTING_LINE.match, opening))
    if is_accounting:
        found = _parse_accounting(path, context)
    elif opening and opening[0].startswith("{"):
        found = _parse_json(path)
    elif any(re.match(r"job id\s+[^:\s]", line.lower()) for line in opening):
        found = _parse_qhist_table(path, context)
    else:
        found = parse_qstat(numbered_lines(path))
    is_empty = True
    for number, job_id, attributes in found:
        is_empty = False
        if attributes.get("resources_used.energy_used", "").strip("0. "):
            context.note_names(
                "jobs with Torque's energy_used, left out as it has no unit", [job_id]
            )
        try:
            stamp = _stage_and_log_time(attributes, context) if is_accounting else {}
            yield {"line": number} | pbs_job_row(job_id, attributes) | stamp
        except ValueError as error:
            context.reject_line(path, number, f"in job {job_id}, {error}")
    if is_empty and opening and not is_accounting:
        raise InputError(f"{path} has no PBS jobs; give qstat -f output or an accounting log")


def parse_qstat(lines: _Lines) -> Iterator[Record]:
    """Yield the line number, id and attributes of each job in the text output of `qstat -f`.

    A line that starts with a tab continues the previous attribute's value. Any other line that is
    not an attribute comes from a line break inside a value, and is ignored.
    """
    record: Record | None = None
    name = ""
    for number, line in lines:
        if heading := _HEADING.match(line):
            yield from [record] if record and record[2] else []
            record, name = (number, next(filter(None, heading.groups())), {}), ""
        elif record and name and line.startswith("\t") and not _ATTRIBUTE.match(line[1:]):
            record[2][name] += line[1:]
        elif record and (attribute := _ATTRIBUTE.match(line.lstrip("\t"))):
            name = _attribute_name(attribute[1])
            record[2][name] = attribute[2]
    yield from [record] if record and record[2] else []


def _parse_qhist_table(path: Path, context: ImportContext) -> Iterator[Record]:
    """Yield a record for each row of a `qhist` table that lists job ids and energies.

    Raises `InputError` if the table has any other column.
    """
    names: list[str] = []
    for number, line in numbered_lines(path):
        if line.strip().lower().startswith("job id"):
            names = [_attribute_name(word) for word in line.split()[2:]]
            if not all(name.endswith("energy") for name in names):
                raise InputError(f"{path} lists only a summary of each job; give qstat -f output")
        elif names and line.strip(" -\t"):
            job_id, *values = line.split()
            if len(values) == len(names):
                yield number, job_id, dict(zip(names, values, strict=True))
            else:
                context.reject_line(path, number, f"expected a job id and {len(names)} values")


def _attribute_name(label: str) -> str:
    """Return the lower-case PBS attribute name for a label printed by `qstat` or `qhist`."""
    if match := _QHIST_ENERGY.fullmatch(label.lower()):
        part = {"node": "", "ram": "memory-"}.get(match[1], f"{match[1]}-")
        return f"resources_used.x-ncar-{part}energy"
    return label.lower().replace(" ", "_")


def _parse_json(path: Path) -> Iterator[Record]:
    """Yield a record for each job in the output of `qstat -f -F json`, with flat attributes.

    That output is not quite JSON, so it is repaired first. qstat leaves unquoted whatever C would
    read as a number, such as 007, .5, nan or an empty value. In some strings it escapes neither
    backslashes nor quotes. The file may contain the output of several calls. Text that is still not
    qstat's JSON after the repair raises `InputError`.
    """
    text = _JSON_TOKEN.sub(_as_json_string, "".join(text_blocks(path))).rstrip()
    decoder, position = json.JSONDecoder(strict=False), len(text) - len(text.lstrip())
    try:
        while position < len(text):
            document, end = decoder.raw_decode(text, position)
            position = next(_WHITESPACE.finditer(text, end)).end()
            for job_id, nested in document.get("Jobs", {}).items():
                flat: Attributes = {}
                for name, value in nested.items():
                    inner = value.items() if isinstance(value, dict) else [("", value)]
                    flat |= {f"{name}.{key}".lower().rstrip("."): str(item) for key, item in inner}
                yield 1, job_id, flat
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (AttributeError, RecursionError):
        raise InputError(f"{path} is not the JSON of qstat -f -F json") from None


def _as_json_string(token: re.Match[str]) -> str:
    """Return a matched token of qstat's JSON as a valid JSON string, quoted and escaped."""
    content = token[token.lastindex or 0]
    return '"{}"'.format(_ESCAPE_OR_STRAY.sub(lambda match: match[1] or f"\\{match[0]}", content))


def _parse_accounting(path: Path, context: ImportContext) -> Iterator[Record]:
    """Yield a record for each job event in a PBS or Torque accounting log.

    The record's type and timestamp are added to its attributes, as `record` and `stamp`. A
    malformed line raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    for number, line in numbered_lines(path):
        if not (match := _ACCOUNTING_LINE.match(line)):
            if line.strip():
                context.reject_line(path, number, "expected 'date time;type;job id;attributes'")
            continue
        stamp, kind, job_id, text = match.groups()
        if kind not in _STATE_OF_RECORD_TYPE:
            context.dropped[_OTHER_RECORDS] += 1
            continue
        pairs = _PAIR.findall(text.strip())
        attributes = {name.lower(): "".join(values) for name, *values in pairs}
        if kind in "ER" and ("end" not in attributes or _PAIR.sub("", text.strip())):
            context.reject_line(path, number, "the record is truncated, or has an unclosed quote")
        else:
            event = {"job_state": _STATE_OF_RECORD_TYPE[kind], "record": kind, "stamp": stamp}
            yield number, job_id, attributes | event


def _stage_and_log_time(attributes: Attributes, context: ImportContext) -> Row:
    """Return the columns `stage`, `was_deleted` and `logged` for a PBS accounting record.

    `stage` is QUEUED, RUNNING, DELETED or ENDED. `logged` is the record's timestamp in Unix
    seconds, and is left out if it cannot be parsed. If a clock change makes it ambiguous, the later
    reading is in a column with `LATER_SUFFIX`. PBS writes the month first, which is assumed unless
    the context's `date_order` is "dmy".
    """
    row: Row = {"stage": _STAGE_OF_RECORD_TYPE[attributes["record"]]}
    row["was_deleted"] = 1.0 if attributes["record"] == "D" else None
    if match := _TIMESTAMP.fullmatch(attributes["stamp"]):
        first, second, third, hour, minute, seconds = (int(part or 0) for part in match.groups())
        month, day = (second, first) if context.date_order == "dmy" else (first, second)
        date = (first, second, third) if first > 31 else (third, month, day)
        with suppress(ValueError, OverflowError):
            local = datetime(*date, hour, minute, seconds, tzinfo=ZoneInfo(context.time_zone))
            earlier, later = local.timestamp(), local.replace(fold=1).timestamp()
            if local.year > 1970:
                row |= {
                    "logged": earlier,
                    "logged" + LATER_SUFFIX: later if later > earlier else None,
                }
    return row


def _fill_times_from_log(records: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Fill in the submit and end times that PBS accounting records lack, from their timestamps.

    The timestamps are in the column `logged`; without it, the records are returned unchanged. A
    record with no submit time takes that of its job's other records, or else the time at which the
    job was logged as queued. A deletion record gets its own timestamp as its end time.

    If timestamps are needed, they are first corrected for any difference between the server's time
    zone and the context's, with a note. The records are returned sorted by job id and timestamp.
    """
    if "logged" not in records.columns:
        return records
    records = with_columns_present(records, SUBMIT + LATER_SUFFIX, END + LATER_SUFFIX)
    records = records.sort("job_id", "logged", "stage", maintain_order=True)
    stage, logged, logged_later = pl.col("stage"), pl.col("logged"), pl.col("logged" + LATER_SUFFIX)
    # An id that is queued long after its job ended has been reused. The column `instance` numbers
    # the distinct jobs.
    is_over = (stage >= DELETED) & (pl.col("status") != "requeued")
    is_reused = (stage == QUEUED) & is_over.shift() & (logged.diff() > _CLOCK_CHANGE_SECONDS)
    is_first = (pl.col("job_id") != pl.col("job_id").shift()) | is_reused | logged.shift().is_null()
    records = records.with_columns(instance=is_first.fill_null(False).cum_sum())
    records = records.with_columns(pl.col(SUBMIT).forward_fill().backward_fill().over("instance"))

    lacks_submit = pl.col(SUBMIT).is_null() & (stage.first().over("instance") == QUEUED)
    is_deletion = (stage == DELETED).fill_null(False)
    if len(records.filter(lacks_submit | is_deletion)):
        records = _correct_log_times(records, context)
    stamps = {
        SUBMIT: logged.first().over("instance"),
        SUBMIT + LATER_SUFFIX: logged_later.first().over("instance"),
    }
    return records.with_columns(
        *(
            pl.when(lacks_submit).then(at).otherwise(name).alias(name)
            for name, at in stamps.items()
        ),
        pl.when(is_deletion).then(logged).otherwise(END).alias(END),
        pl.when(is_deletion)
        .then(logged_later)
        .otherwise(END + LATER_SUFFIX)
        .alias(END + LATER_SUFFIX),
    ).drop("instance", "logged" + LATER_SUFFIX)


def _correct_log_times(records: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Correct the `logged` times if the PBS server's time zone is not the one used to parse them.

    A record's timestamp is in local time, whereas the times in its attributes are Unix times, so
    their difference is the error. A correction is noted in `context`. Each correction comes from
    the records that are nearest in time, since either zone may change its clocks within the log.
    """
    is_submission = (pl.col("stage") == QUEUED) & pl.col("instance").is_first_distinct()
    event = pl.when(is_submission).then(SUBMIT).when(pl.col("stage") == ENDED).then(END)
    lags = records.select("logged", lag=pl.col("logged") - event).drop_nulls().sort("logged")
    median_lag = lags.select(pl.median("lag")).item() or 0
    if not _ZONE_STEP_SECONDS / 2 <= abs(median_lag) <= _MAX_ZONE_DIFFERENCE_SECONDS:
        return records
    context.notes.append(
        f"the log's clock is {median_lag / 3600:+.1f} h from {context.time_zone}; the times of "
        "deleted jobs are corrected for that"
    )
    nearby = pl.col("lag").rolling_median(5, min_samples=1, center=True)
    nearby = nearby.clip(median_lag - _CLOCK_CHANGE_SECONDS, median_lag + _CLOCK_CHANGE_SECONDS)
    errors = lags.select("logged", error=(nearby / _ZONE_STEP_SECONDS).round() * _ZONE_STEP_SECONDS)
    stamps = records.select("logged").with_row_index().sort("logged")
    error = stamps.join_asof(errors, on="logged", strategy="nearest").sort("index")["error"]
    unambiguous = pl.lit(None, pl.Float64).alias("logged" + LATER_SUFFIX)
    return records.with_columns(pl.col("logged") - error, unambiguous)
