"""PBS: `qstat -f` as text or JSON, accounting logs, and the energy that NCAR's `qhist` prints.

The accounting logs of PBS and Torque: a record for each event in a job's life.

What `qstat -f -F json` prints, which is not quite JSON.

It leaves unquoted whatever C reads as a number, such as 007, .5, nan or nothing at all. In some
strings it escapes neither backslashes nor quotes.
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
    job_of,
    with_endings,
)
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.formats.text.times import LATER
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, SUBMIT, Row, with_columns_present
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines, text_blocks

_TOKEN = re.compile(
    r"""
      "(?P<closed>(?:[^"\\\n]|\\.)*+)" (?= \s*[:}\]] | ,\s*["{\[] )
    | "(?P<to_the_line_end>.*)" (?= ,?[ \t]*$ )
    | "(?P<over_lines>(?:[^"\\]|\\.)*+)"
    | (?<=:) [ \t]*+ (?!null\b) (?P<bare>[^"{}\[\],:\n]*+) (?= \s*[,}] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_ESCAPE_OR_STRAY = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|["\\]')
_BLANKS = re.compile(r"\s*")


def _parse_json(path: Path) -> Iterator[Record]:
    """A file may hold the output of several calls."""
    text = _TOKEN.sub(_as_string, "".join(text_blocks(path))).rstrip()
    decoder, place = json.JSONDecoder(strict=False), len(text) - len(text.lstrip())
    try:
        while place < len(text):
            document, end = decoder.raw_decode(text, place)
            place = next(_BLANKS.finditer(text, end)).end()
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


def _as_string(token: re.Match[str]) -> str:
    content = token[token.lastindex or 0]
    return '"{}"'.format(_ESCAPE_OR_STRAY.sub(lambda match: match[1] or f"\\{match[0]}", content))


RECORD = re.compile(r"([^;]*\d:\d\d[^;]*);(\w);([^;]*);(.*)")

_PAIR = re.compile(r"""([^\s=]+)=(?:"([^"]*)"|'([^']*)'|([^\s"']\S*|))(?:\s+|$)""")
_STAMP = re.compile(r"\W*(\d+)\D(\d+)\D(\d+)\D+(\d+):(\d+)(?::(\d+))?\W*")
_STATES = {"Q": "Q", "S": "R", "E": "F", "R": "requeued", "D": "F", "A": "F"}
_STAGES = {"Q": QUEUED, "S": RUNNING, "E": ENDED, "R": ENDED, "D": DELETED, "A": DELETED}
_OTHER_RECORDS = "records of other events, such as reservations, licences and changes"
_CLOCK_CHANGE_SECONDS, _LEAST_ZONE_SECONDS = 3600, 900
_MOST_ZONE_SECONDS = 26 * 3600


def _parse_accounting(path: Path, reading: Reading) -> Iterator[Record]:
    for number, line in numbered_lines(path):
        if not (match := RECORD.match(line)):
            if line.strip():
                reading.reject(path, number, "expected 'date time;type;job id;attributes'")
            continue
        stamp, kind, job_id, text = match.groups()
        if kind not in _STATES:
            reading.dropped[_OTHER_RECORDS] += 1
            continue
        pairs = _PAIR.findall(text.strip())
        attributes = {name.lower(): "".join(values) for name, *values in pairs}
        if kind in "ER" and ("end" not in attributes or _PAIR.sub("", text.strip())):
            reading.reject(path, number, "the record is cut short, or has an unclosed quote")
        else:
            event = {"job_state": _STATES[kind], "record": kind, "stamp": stamp}
            yield number, job_id, attributes | event


def stamp_of(attributes: Attributes, reading: Reading) -> Row:
    """The record's stage, and when it was `logged`. PBS writes the month first."""
    row: Row = {"stage": _STAGES[attributes["record"]]}
    row["was_deleted"] = 1.0 if attributes["record"] == "D" else None
    if match := _STAMP.fullmatch(attributes["stamp"]):
        first, second, third, hour, minute, seconds = (int(part or 0) for part in match.groups())
        month, day = (second, first) if reading.date_order == "dmy" else (first, second)
        date = (first, second, third) if first > 31 else (third, month, day)
        with suppress(ValueError, OverflowError):
            local = datetime(*date, hour, minute, seconds, tzinfo=ZoneInfo(reading.time_zone))
            earlier, later = local.timestamp(), local.replace(fold=1).timestamp()
            if local.year > 1970:
                row |= {"logged": earlier, "logged" + LATER: later if later > earlier else None}
    return row


def with_stamped_times(records: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """A deletion has no times but its stamp, and nor has Torque's record of a submission."""
    if "logged" not in records.columns:
        return records
    records = with_columns_present(records, SUBMIT + LATER, END + LATER)
    records = records.sort("job_id", "logged", "stage", maintain_order=True)
    stage, logged, logged_later = pl.col("stage"), pl.col("logged"), pl.col("logged" + LATER)
    # An id that is queued long after its job was over has been given to another.
    is_over = (stage >= DELETED) & (pl.col("status") != "requeued")
    is_reused = (stage == QUEUED) & is_over.shift() & (logged.diff() > _CLOCK_CHANGE_SECONDS)
    is_first = (pl.col("job_id") != pl.col("job_id").shift()) | is_reused | logged.shift().is_null()
    records = records.with_columns(life=is_first.fill_null(False).cum_sum())
    records = records.with_columns(pl.col(SUBMIT).forward_fill().backward_fill().over("life"))

    lacks_submit = pl.col(SUBMIT).is_null() & (stage.first().over("life") == QUEUED)
    is_deletion = (stage == DELETED).fill_null(False)
    if len(records.filter(lacks_submit | is_deletion)):
        records = _with_the_servers_clock(records, reading)
    stamps = {
        SUBMIT: logged.first().over("life"),
        SUBMIT + LATER: logged_later.first().over("life"),
    }
    return records.with_columns(
        *(
            pl.when(lacks_submit).then(at).otherwise(name).alias(name)
            for name, at in stamps.items()
        ),
        pl.when(is_deletion).then(logged).otherwise(END).alias(END),
        pl.when(is_deletion).then(logged_later).otherwise(END + LATER).alias(END + LATER),
    ).drop("life", "logged" + LATER)


def _with_the_servers_clock(records: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """Correct the stamps if the server's time zone is not the one in which they were read.

    A stamp is in local time, and the times within its record are Unix times, so their difference
    is the error. It is taken from the nearest records, since either zone may change its clocks.
    """
    is_submission = (pl.col("stage") == QUEUED) & pl.col("life").is_first_distinct()
    event = pl.when(is_submission).then(SUBMIT).when(pl.col("stage") == ENDED).then(END)
    lags = records.select("logged", lag=pl.col("logged") - event).drop_nulls().sort("logged")
    usual_seconds = lags.select(pl.median("lag")).item() or 0
    if not _LEAST_ZONE_SECONDS / 2 <= abs(usual_seconds) <= _MOST_ZONE_SECONDS:
        return records
    reading.notes.append(
        f"the log's clock is {usual_seconds / 3600:+.1f} h from {reading.time_zone}; the times of "
        "deleted jobs are corrected for that"
    )
    nearby = pl.col("lag").rolling_median(5, min_samples=1, center=True)
    nearby = nearby.clip(
        usual_seconds - _CLOCK_CHANGE_SECONDS, usual_seconds + _CLOCK_CHANGE_SECONDS
    )
    errors = lags.select(
        "logged", error=(nearby / _LEAST_ZONE_SECONDS).round() * _LEAST_ZONE_SECONDS
    )
    stamps = records.select("logged").with_row_index().sort("logged")
    error = stamps.join_asof(errors, on="logged", strategy="nearest").sort("index")["error"]
    no_other_reading = pl.lit(None, pl.Float64).alias("logged" + LATER)
    return records.with_columns(pl.col("logged") - error, no_other_reading)


Lines = Iterable[tuple[int, str]]

# A job begins at its heading, at qhist's bare id, or at the prompt above an excerpt.
_HEADING = re.compile(
    r"\s*job id:\s*(\S+)|(\d[\w\[\]]*\.[\w.-]+)\s*$|\S*[>$#] qstat .*?\b(\d{2,}\S*)", re.IGNORECASE
)
_ATTRIBUTE = re.compile(r" *([A-Za-z][\w.()\- ]*?) += ?(.*)")
_QHIST_ENERGY = re.compile(r"(?:e-)?(node|cpu|ram|gpu\d+) *(?:eng)? *\(j\)")


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames = []
    for path in paths:
        frames += records.frames_of(_rows(path, reading), path, reading)
    found = require_jobs(frames, paths, "PBS jobs; give qstat -f output or an accounting log")
    is_parent = pl.col("job_id").str.contains("[]", literal=True)
    reading.dropped["records of arrays as a whole"] += len(found.filter(is_parent))
    found = with_stamped_times(found.filter(~is_parent), reading)
    jobs = with_endings(records.jobs_of(found, reading)).drop("logged", strict=False)
    jobs = jobs.sort(SUBMIT, "job_id", maintain_order=True)
    return records.scheduler_dataset("pbs", jobs, reading)


def parse_qstat(lines: Lines) -> Iterator[Record]:
    """A tab continues a folded line. Any other line that is no attribute is a value's own."""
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


def _rows(path: Path, reading: Reading) -> Iterator[Row]:
    opening = [line.strip() for _, line in islice(numbered_lines(path), 50) if line.strip()]
    is_accounting = any(map(RECORD.match, opening))
    if is_accounting:
        found = _parse_accounting(path, reading)
    elif opening and opening[0].startswith("{"):
        found = _parse_json(path)
    elif any(re.match(r"job id\s+[^:\s]", line.lower()) for line in opening):
        found = _parse_qhist_table(path, reading)
    else:
        found = parse_qstat(numbered_lines(path))
    is_empty = True
    for number, job_id, attributes in found:
        is_empty = False
        if attributes.get("resources_used.energy_used", "").strip("0. "):
            reading.doubt("jobs with Torque's energy_used, left out as it has no unit", [job_id])
        try:
            stamp = stamp_of(attributes, reading) if is_accounting else {}
            yield {"line": number} | job_of(job_id, attributes) | stamp
        except ValueError as error:
            reading.reject(path, number, f"in job {job_id}, {error}")
    if is_empty and opening and not is_accounting:
        raise InputError(f"{path} has no PBS jobs; give qstat -f output or an accounting log")


def _parse_qhist_table(path: Path, reading: Reading) -> Iterator[Record]:
    names: list[str] = []
    for number, line in numbered_lines(path):
        if line.strip().lower().startswith("job id"):
            names = [_attribute_name(word) for word in line.split()[2:]]
            if not all(name.endswith("energy") for name in names):
                raise InputError(f"{path} is a short listing; give qstat -f output")
        elif names and line.strip(" -\t"):
            job_id, *values = line.split()
            if len(values) == len(names):
                yield number, job_id, dict(zip(names, values, strict=True))
            else:
                reading.reject(path, number, f"expected a job id and {len(names)} more")


def _attribute_name(label: str) -> str:
    if match := _QHIST_ENERGY.fullmatch(label.lower()):
        part = {"node": "", "ram": "memory-"}.get(match[1], f"{match[1]}-")
        return f"resources_used.x-ncar-{part}energy"
    return label.lower().replace(" ", "_")
