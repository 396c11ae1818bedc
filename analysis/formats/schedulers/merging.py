"""One row for each run of a job, from the records that several dumps or stages give of it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, islice

import polars as pl

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import LATER
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, Row
from solvemeter.harness.records.result import NOT_ENDED

#: A deletion says that the job is over, but less than the end record that may follow it.
QUEUED, RUNNING, DELETED, ENDED = range(4)
#: A run that ended so was not the job's last.
CONTINUED = ("requeued", "resized")

_IDENTITY = ("cluster", "job_id")
_BATCH_ROWS = 50_000
_USAGE = ("_joules", "runtime_seconds", "cpu_seconds", "suspended_seconds", "peak_memory_bytes")
_OF_THE_ENDING = (*_USAGE, END, "exit_code")
_SEVERAL_ROWS = "ids with several rows, as they were used again or their job was run again"
_DISAGREEING = "jobs whose records disagree on the status or energy; the fuller one is taken"


def merged_records(records: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """In the order of each job's first record. A record has its `stage`, and may have `logged`."""
    distinct = records.unique(maintain_order=True).with_row_index("place")
    reading.merged["records that repeat others"] += len(records) - len(distinct)
    has_others = pl.struct(_IDENTITY).is_duplicated()
    frames, related = [distinct.filter(~has_others)], distinct.filter(has_others).sort(_IDENTITY)
    by_id = groupby(related.iter_rows(named=True), lambda row: [row[key] for key in _IDENTITY])
    rows = (row for _, group in by_id for row in _rows_of_one_id(list(group), reading))
    while batch := list(islice(rows, _BATCH_ROWS)):
        frames.append(pl.DataFrame(batch, distinct.schema))
    jobs = pl.concat(frames).sort("place").drop("place")
    reading.merged["records of the same job at another stage"] += len(distinct) - len(jobs)
    return jobs


def _rows_of_one_id(records: list[Row], reading: Reading) -> list[Row]:
    rows = [_merged(run, reading) for job in _by_submission(records) for run in _by_run(job)]
    reading.doubt(_SEVERAL_ROWS, [rows[0]["job_id"]] if len(rows) > 1 else [])
    return rows


def _by_submission(records: list[Row]) -> Iterator[list[Row]]:
    """Ids are used again, so a job is known by its id and its submit time."""
    submits = {record[SUBMIT] for record in records} - {None}
    by_start = {r[START]: r[SUBMIT] for r in records if r[START] and r[SUBMIT]}
    only = next(iter(submits)) if len(submits) == 1 else None
    jobs = defaultdict(list)
    for record in records:
        jobs[record[SUBMIT] or by_start.get(record[START], only)].append(record)
    yield from jobs.values()


def _by_run(records: list[Row]) -> list[list[Row]]:
    """Each run that ended, with its earlier stages; then the one that has not, if there is one."""
    runs: list[list[Row]] = []
    endings = (record for record in records if record["stage"] == ENDED)
    for record in sorted(endings, key=lambda ending: (ending[START] or math.inf, _weight(ending))):
        if runs and _is_same_run(runs[-1][0], record):
            runs[-1].append(record)
        else:
            runs.append([record])
    unended: list[Row] = []
    for record in (record for record in records if record["stage"] != ENDED):
        next((run for run in runs if _leads_to(record, run[0])), unended).append(record)
    return [*runs, unended] if unended else runs


def _is_same_run(first: Row, second: Row) -> bool:
    if (first["status"] in CONTINUED) != (second["status"] in CONTINUED):
        return False
    if first[START] and second[START]:
        return bool(first[START] == second[START] or second[START] < (first[END] or 0))
    pairs = ({first[name], second[name]} for name in ("user", "status", END, "runtime_seconds"))
    return all(len(pair - {None, "unknown"}) < 2 for pair in pairs)


def _leads_to(record: Row, ending: Row) -> bool:
    """Whether a record from before the end can be of the run that ended so."""
    if len({record["user"], ending["user"]} - {None}) > 1:
        return False
    if record[START] and ending[START]:
        return bool(record[START] <= ending[START])
    return ending["status"] not in CONTINUED


def _weight(record: Row) -> tuple[object, ...]:
    """Of a job's records the greatest speaks for it, in whatever order the files came."""
    progress = (record.get(name) or 0 for name in ("logged", START))
    fullness = not record["flags"], sum(value is not None for value in record.values())
    return record["stage"], *progress, record["runtime_seconds"] or 0, *fullness, record["status"]


def _merged(records: list[Row], reading: Reading) -> Row:
    """The latest record, with its gaps filled from the others."""
    latest, *others = sorted(records, key=_weight, reverse=True)
    job = dict(latest)
    for record in others:
        if record["stage"] == ENDED and _disagree(job, record):
            reading.doubt(_DISAGREEING, [job["job_id"]])
        if record["status"] == "running" and 0 <= (job[START] or 0) - (record[END] or -9) <= 1:
            _add_earlier_slice(job, record)
        _fill_gaps(job, record)
    return job | {"place": min(record["place"] for record in records)}


def _disagree(job: Row, record: Row) -> bool:
    joules = job["energy_joules"], record["energy_joules"]
    is_other_energy = all(joules) and not math.isclose(*joules, rel_tol=0.01)
    return is_other_energy or len({job["status"], record["status"]} - {"unknown"}) > 1


def _add_earlier_slice(job: Row, earlier: Row) -> None:
    """`sacct --truncate` cuts a job at the ends of each dump's period."""
    if job["runtime_seconds"] is not None:
        job["runtime_seconds"] += job[START] - earlier[START]
    job.update({name: earlier[name] for name in (START, START + LATER) if name in job})


def _fill_gaps(job: Row, record: Row) -> None:
    is_as_late = record["status"] not in NOT_ENDED
    if job["status"] == "unknown" and is_as_late:
        job["status"] = record["status"]
    if is_as_late and record["energy_joules"] and (job["flags"] or not job["energy_joules"]):
        job.update(energy_joules=record["energy_joules"], flags=record["flags"])
    gaps = [name for name, value in job.items() if value is None and record[name] is not None]
    for name in gaps:
        # A time's other reading goes with it. What was used before the end is not the job's.
        own = name.removesuffix(LATER)
        if own in gaps and name != "flags" and (is_as_late or not own.endswith(_OF_THE_ENDING)):
            job[name] = record[name]
