"""The accounting logs of PBS and Torque: a record for each event in a job's life."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.formats.schedulers.merging import DELETED, ENDED, QUEUED, RUNNING
from solvemeter.analysis.formats.schedulers.pbs_attributes import Attributes, Record
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import LATER
from solvemeter.analysis.jobs.schema import END, SUBMIT, Row, with_columns_present
from solvemeter.text import numbered_lines

RECORD = re.compile(r"([^;]*\d:\d\d[^;]*);(\w);([^;]*);(.*)")

_PAIR = re.compile(r"""([^\s=]+)=(?:"([^"]*)"|'([^']*)'|([^\s"']\S*|))(?:\s+|$)""")
_STAMP = re.compile(r"\W*(\d+)\D(\d+)\D(\d+)\D+(\d+):(\d+)(?::(\d+))?\W*")
_STATES = {"Q": "Q", "S": "R", "E": "F", "R": "requeued", "D": "F", "A": "F"}
_STAGES = {"Q": QUEUED, "S": RUNNING, "E": ENDED, "R": ENDED, "D": DELETED, "A": DELETED}
_OTHER_RECORDS = "records of other events, such as reservations, licences and changes"
_CLOCK_CHANGE_SECONDS, _LEAST_ZONE_SECONDS = 3600, 900
_MOST_ZONE_SECONDS = 26 * 3600


def parse(path: Path, reading: Reading) -> Iterator[Record]:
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
