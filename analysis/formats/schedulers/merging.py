"""Merging of a scheduler's records into one row per run of a job.

A job can have several records: logs may overlap, and may show the job when queued, running and
ended. Conversely, one job id can need several rows, because ids are reused and jobs are requeued.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, islice

import polars as pl

from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.formats.text.times import LATER_SUFFIX
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, Row
from solvemeter.harness.records.result import NOT_ENDED

#: The stages of a job that a record can describe, in increasing order of precedence. A deletion
#: record shows that the job is over, but has fewer details than the end record that may follow it.
QUEUED, RUNNING, DELETED, ENDED = range(4)
#: A run that ended with one of these statuses was followed by another run of the same job.
_CONTINUED = ("requeued", "resized")

_IDENTITY = ("cluster", "job_id")
_BATCH_ROWS = 50_000
_USAGE = ("_joules", "runtime_seconds", "cpu_seconds", "suspended_seconds", "peak_memory_bytes")
#: The suffixes of the columns whose values are final only once the job has ended.
_FINAL_ONLY = (*_USAGE, END, "exit_code")
_SEVERAL_ROWS_NOTE = "job ids with several rows, because the id was reused or the job was run again"
_DISAGREEMENT_NOTE = (
    "jobs whose records disagree on the status or energy; the more complete one is used"
)


def merge_records(records: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Merge scheduler records into one row per run of a job, in order of first appearance.

    Each record needs a `stage`, from `QUEUED` to `ENDED`. A record may have `logged`, the Unix time
    at which it was written.
    """
    distinct = records.unique(maintain_order=True).with_row_index("position")
    context.merged["duplicate records"] += len(records) - len(distinct)
    has_others = pl.struct(_IDENTITY).is_duplicated()
    frames, related = [distinct.filter(~has_others)], distinct.filter(has_others).sort(_IDENTITY)
    by_id = groupby(related.iter_rows(named=True), lambda row: [row[key] for key in _IDENTITY])
    rows = (row for _, group in by_id for row in _rows_of_one_id(list(group), context))
    while batch := list(islice(rows, _BATCH_ROWS)):
        frames.append(pl.DataFrame(batch, distinct.schema))
    jobs = pl.concat(frames).sort("position").drop("position")
    context.merged["records of the same job at another stage"] += len(distinct) - len(jobs)
    return jobs


def _rows_of_one_id(records: list[Row], context: ImportContext) -> list[Row]:
    """Merge all records that share a job id into one row per submission and run."""
    rows = [
        _merge_run(run, context)
        for job in _group_by_submission(records)
        for run in _group_by_run(job)
    ]
    context.note_names(_SEVERAL_ROWS_NOTE, [rows[0]["job_id"]] if len(rows) > 1 else [])
    return rows


def _group_by_submission(records: list[Row]) -> Iterator[list[Row]]:
    """Group the records of one job id by submit time, since schedulers reuse ids.

    A record without a submit time joins the records with the same start time, or else the only
    submission, if there is just one.
    """
    submits = {record[SUBMIT] for record in records} - {None}
    by_start = {r[START]: r[SUBMIT] for r in records if r[START] and r[SUBMIT]}
    sole_submit = next(iter(submits)) if len(submits) == 1 else None
    jobs = defaultdict(list)
    for record in records:
        jobs[record[SUBMIT] or by_start.get(record[START], sole_submit)].append(record)
    yield from jobs.values()


def _group_by_run(records: list[Row]) -> list[list[Row]]:
    """Group the records of one submitted job by the run that they describe.

    Each run that ended gets its end records and the records of its earlier stages. Any remaining
    records form a last group, for the run that has not ended.
    """
    runs: list[list[Row]] = []
    end_records = (record for record in records if record["stage"] == ENDED)
    for record in sorted(end_records, key=lambda end: (end[START] or math.inf, _precedence(end))):
        if runs and _is_same_run(runs[-1][0], record):
            runs[-1].append(record)
        else:
            runs.append([record])
    unended: list[Row] = []
    for record in (record for record in records if record["stage"] != ENDED):
        next((run for run in runs if _belongs_to_run(record, run[0])), unended).append(record)
    return [*runs, unended] if unended else runs


def _is_same_run(first: Row, second: Row) -> bool:
    """Return whether two end records of a job describe the same run. `first` must start no later.

    They do if they start together or overlap, or, lacking a start time, if their user, status, end
    and run time do not conflict. A requeued or resized record matches only another such record.
    """
    if (first["status"] in _CONTINUED) != (second["status"] in _CONTINUED):
        return False
    if first[START] and second[START]:
        return bool(first[START] == second[START] or second[START] < (first[END] or 0))
    pairs = ({first[name], second[name]} for name in ("user", "status", END, "runtime_seconds"))
    return all(len(pair - {None, "unknown"}) < 2 for pair in pairs)


def _belongs_to_run(record: Row, end_record: Row) -> bool:
    """Return whether a queued, running or deleted record can describe the run of `end_record`.

    The users must not differ, and `record` must start no later. If a start time is missing, any run
    matches that was not requeued or resized.
    """
    if len({record["user"], end_record["user"]} - {None}) > 1:
        return False
    if record[START] and end_record[START]:
        return bool(record[START] <= end_record[START])
    return end_record["status"] not in _CONTINUED


def _precedence(record: Row) -> tuple[object, ...]:
    """Return a sort key that is greatest for the latest and most complete record of a run.

    The key depends only on the record, so the order of the input files does not matter.
    """
    progress = (record.get(name) or 0 for name in ("logged", START))
    completeness = not record["flags"], sum(value is not None for value in record.values())
    return (
        record["stage"],
        *progress,
        record["runtime_seconds"] or 0,
        *completeness,
        record["status"],
    )


def _merge_run(records: list[Row], context: ImportContext) -> Row:
    """Merge the records of a job's run: take the latest, and fill its gaps from the others.

    A record of an earlier time slice of the run extends its start and run time. End records that
    disagree on the status or energy are noted in `context`.
    """
    latest, *others = sorted(records, key=_precedence, reverse=True)
    job = dict(latest)
    for record in others:
        if record["stage"] == ENDED and _disagree(job, record):
            context.note_names(_DISAGREEMENT_NOTE, [job["job_id"]])
        if record["status"] == "running" and 0 <= (job[START] or 0) - (record[END] or -9) <= 1:
            _add_earlier_slice(job, record)
        _fill_gaps(job, record)
    return job | {"position": min(record["position"] for record in records)}


def _disagree(job: Row, record: Row) -> bool:
    """Return whether two records have different known statuses, or energies more than 1% apart."""
    joules = job["energy_joules"], record["energy_joules"]
    is_other_energy = all(joules) and not math.isclose(*joules, rel_tol=0.01)
    return is_other_energy or len({job["status"], record["status"]} - {"unknown"}) > 1


def _add_earlier_slice(job: Row, earlier: Row) -> None:
    """Extend a job's start and run time, in place, to include the preceding slice of its run.

    `sacct --truncate` clips a job to the queried period, so consecutive queries each show a slice.
    """
    if job["runtime_seconds"] is not None:
        job["runtime_seconds"] += job[START] - earlier[START]
    job.update({name: earlier[name] for name in (START, START + LATER_SUFFIX) if name in job})


def _fill_gaps(job: Row, record: Row) -> None:
    """Copy values that `job` lacks from another record of the same run, in place.

    Usage and end times are copied only from a record of a job that has ended. Such a record also
    replaces an unknown status, and a worse energy. An energy's components and labels stay with it.
    """
    has_ended = record["status"] not in NOT_ENDED
    if job["status"] == "unknown" and has_ended:
        job["status"] = record["status"]
    of_energy = [name for name in job if "energy" in name or name == "flags"]
    if has_ended and _energy_quality(record) > _energy_quality(job):
        job.update({name: record[name] for name in of_energy})
    gaps = [name for name, value in job.items() if value is None and record[name] is not None]
    if job["energy_joules"] and job["energy_joules"] != record["energy_joules"]:
        gaps = [name for name in gaps if name not in of_energy]
    for name in gaps:
        # The later meaning of an ambiguous time is copied only together with that time. Usage that
        # was recorded before the job ended is partial, so it is not copied.
        base_name = name.removesuffix(LATER_SUFFIX)
        if (
            base_name in gaps
            and name != "flags"
            and (has_ended or not base_name.endswith(_FINAL_ONLY))
        ):
            job[name] = record[name]


def _energy_quality(record: Row) -> tuple[bool, bool, bool]:
    """Return a sort key that is greatest for the energy to prefer among the records of one run.

    An energy that is flagged, such as a rounded one, is worse than one that is not. The complete
    energy from solvemeter's accounting is better than the scheduler's own.
    """
    has_energy = bool(record["energy_joules"])
    return has_energy, has_energy and not record["flags"], bool(record.get("energy_complete"))
