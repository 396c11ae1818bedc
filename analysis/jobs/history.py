"""Filtering, sorting and totalling jobs for `solvemeter history`, which follows NCAR's qhist."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.jobs.accounting import AccountingDirectory
from solvemeter.analysis.jobs.columns import resolve_column
from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, TIMES, Row
from solvemeter.analysis.jobs.zones import local_time
from solvemeter.errors import InputError
from solvemeter.harness.machine import user_name
from solvemeter.harness.records.result import NOT_ENDED
from solvemeter.harness.storage.hdf5 import storable

_LABELS = ("job_id", "user", "queue", "solver", "size", "status", "nodes", "processors", END)
#: These columns qualify a job's energy, so they are listed whenever the energy is.
_CAVEATS = ("energy_measured", "energy_complete", "energy_scope", "node_shared", "energy_share")
_IS_PARTIAL = ~pl.col("energy_complete") & pl.col("energy_joules").is_not_null()
_IS_SHARE = pl.col("energy_share").is_not_null()
_TOTALLED = ("runtime_seconds", "energy_joules")
_IDS = ("job_id", "array_task", "name")
_ALWAYS_READ = (*TIMES, *_CAVEATS, *_IDS, "user", "status", "processors", *_TOTALLED)
_COMPONENT = re.compile(r"(cpu|memory|gpu\d+)_energy_joules")
#: The column of the estimated facility overhead, which `--overhead` adds.
FACILITY = "facility_overhead_estimate_joules"


@dataclass(frozen=True)
class Query:
    """The options of `solvemeter history`."""

    ids: Sequence[str] | None
    period: str | None
    users: Sequence[str] | None
    statuses: Sequence[str] | None
    sort: str | None
    reverse: bool
    limit: int | None
    columns: Sequence[str] | None
    overhead: float | None
    last: bool = False


def list_jobs(
    files: Sequence[Path], query: Query, zone: str, every_column: bool
) -> tuple[pl.DataFrame, Row]:
    """Return the table that `history` lists, and the totals over all jobs that match the query.

    The totals include the jobs beyond `query.limit`. `zone` is the time zone of `query.period`.
    `every_column` lists all columns instead of the usual few, unless `query.columns` names some.
    `files` may include accounting directories. Raises `InputError` if `query.ids` or `query.last`
    matches no job.
    """
    directories = {path: AccountingDirectory(path) for path in files if path.is_dir()}
    listed = (directories[p].job_columns() if p in directories else job_columns(p) for p in files)
    present = list(dict.fromkeys(chain(*listed)))
    known, components = [*present, *_ALWAYS_READ], list(filter(_COMPONENT.fullmatch, present))
    if query.columns:
        shown = [resolve_column(name, known) for name in query.columns]
    elif every_column:
        shown = [name for name in ("job_id", *present, "energy_joules") if name != "preceding_row"]
    else:
        shown = [name for name in (*_LABELS, "runtime_seconds") if name in present]
        shown += ["energy_joules", *components]
    sort = query.sort and resolve_column(query.sort, known)
    needed = list(dict.fromkeys([*_ALWAYS_READ, *components, *shown, sort or "job_id"]))
    frames = [directory.read_jobs(needed) for directory in directories.values()]
    covered = {path.resolve() for path in directories}
    is_covered = {
        path: path.match("jobs-*.h5") and path.resolve().parent in covered for path in files
    }
    if others := [path for path in files if path not in directories and not is_covered[path]]:
        frames.insert(0, read_jobs(others, needed))
    jobs = pl.concat(frames, how="diagonal_relaxed")

    if query.ids and (jobs := jobs.filter(_has_id(query.ids))).is_empty():
        raise InputError(f"there is no job {', '.join(query.ids)} in these files")
    if query.period:
        jobs = jobs.filter(_in_period(query.period, zone))
    if query.users:
        jobs = jobs.filter(pl.col("user").is_in(list(map(storable, query.users))))
    if query.statuses:
        statuses = [storable(status.lower()) for status in query.statuses]
        jobs = jobs.filter(pl.col("status").is_in(statuses))
    if query.last:
        jobs = _last_ended(jobs, query.users)
    order, descending = sort or pl.coalesce(TIMES[::-1]), bool(sort) != query.reverse
    jobs = jobs.sort(order, descending=descending, nulls_last=True, maintain_order=True)
    if query.overhead:
        jobs = jobs.with_columns((pl.col("energy_joules") * (query.overhead - 1)).alias(FACILITY))
        shown.append(FACILITY)
    if any("energy" in name or "power" in name for name in shown):
        shown += _CAVEATS
    return jobs.slice(0, query.limit).select(list(dict.fromkeys(shown))), totals(jobs)


def for_display(jobs: pl.DataFrame, zone: str) -> pl.DataFrame:
    """Prepare a list of jobs for display, with local times and the energy caveats in words."""
    for name in set(TIMES) & set(jobs.columns):
        jobs = jobs.with_columns(local_time(pl.col(name), zone).dt.strftime("%Y-%m-%d %H:%M:%S"))
    jobs = jobs.rename(lambda name: name.removesuffix("_unix_seconds"))
    if "energy_measured" not in jobs.columns:
        return jobs
    words = (
        pl.when(~pl.col("energy_measured")).then(pl.lit("estimate")),
        pl.when(_IS_PARTIAL).then(pl.lit("partial")),
        pl.when(energy_scope="components").then(pl.lit("components only")),
        pl.when(_IS_SHARE)
        .then(pl.format("share of a node ({})", "energy_share"))
        .when("node_shared")
        .then(pl.lit("shared node")),
    )
    note = pl.concat_str(words, separator=", ", ignore_nulls=True).replace("", None)
    jobs = jobs.with_columns(energy_note=note).drop(_CAVEATS)
    return jobs if jobs["energy_note"].count() else jobs.drop("energy_note")


def totals(jobs: pl.DataFrame) -> Row:
    """Add up the jobs' time and energy, and count the jobs whose energy is missing or has a caveat.

    Time is totalled only over the jobs that have ended. Measured and estimated energy are totalled
    separately. A total is None if no job has a value for it.
    """

    def total(amounts: pl.Series) -> float | None:
        return float(amounts.sum()) if amounts.count() else None

    measured, estimated = jobs.filter("energy_measured"), jobs.filter(~pl.col("energy_measured"))
    ended = jobs.filter(~pl.col("status").is_in(NOT_ENDED))
    on_shared_nodes = measured.filter("node_shared", ~_IS_SHARE)
    parts = [name for name in jobs.columns if _COMPONENT.fullmatch(name)]
    return {
        "jobs": len(jobs),
        "runtime_seconds": total(ended["runtime_seconds"]),
        "processor_hours": total(ended["runtime_seconds"] * ended["processors"] / 3600),
        "measured_energy_joules": total(measured["energy_joules"]),
        **{name: total(measured[name]) for name in parts},
        "estimated_energy_joules": total(estimated["energy_joules"]),
        **({FACILITY: total(jobs[FACILITY])} if FACILITY in jobs.columns else {}),
        "jobs_without_energy": jobs["energy_joules"].null_count(),
        "jobs_with_partial_energy": len(jobs.filter(_IS_PARTIAL)),
        "jobs_with_energy_of_components_only": len(measured.filter(energy_scope="components")),
        "jobs_with_energy_of_shared_nodes": on_shared_nodes["energy_joules"].count(),
        "jobs_with_energy_shares": measured.filter(_IS_SHARE)["energy_joules"].count(),
    }


def _last_ended(jobs: pl.DataFrame, users: Sequence[str] | None) -> pl.DataFrame:
    """Return the job that ended last, among this user's own unless `users` has chosen already."""
    ended = jobs.filter(pl.col(END).is_not_null(), ~pl.col("status").is_in(NOT_ENDED))
    if (ended := ended if users else ended.filter(user=user_name())).is_empty():
        raise InputError(
            f"no job of {' or '.join(users or [user_name()])} has ended in these files"
        )
    return ended.top_k(1, by=END)


def _in_period(period: str, zone: str) -> pl.Expr:
    """Return a filter for the jobs that ended within a period, which is a day or a range of days.

    A range includes its last day. A job that has not ended is placed by its start, or else by its
    submission. Raises `InputError` if `period` is not like 20240420 or 20240401-20240430.
    """
    day = r"(\d{4})-?(\d\d)-?(\d\d)"
    match = re.fullmatch(rf"{day}(?:\s*(?:-|\.\.|/|:)\s*{day})?", period.strip())
    try:
        numbers = [int(part) for part in match.groups() if part] if match else []
        days = numbers[:3], numbers[-3:]
        first, last = (datetime(y, m, d, tzinfo=ZoneInfo(zone)) for y, m, d in days)
        if last < first:
            raise ValueError
        span = first.timestamp(), (last + timedelta(days=1)).timestamp()
    except (ValueError, OverflowError):
        remedy = "write 20240420 or 20240401-20240430"
        raise InputError(f"cannot read the period {period!r}; {remedy}") from None
    return pl.coalesce(END, START, SUBMIT).is_between(*span, closed="left")


def _has_id(ids: Sequence[str]) -> pl.Expr:
    """Return a filter for the jobs that have one of the given ids or names.

    A PBS job's id may be given without its server, and an array's id finds all of its tasks.
    """
    without_server = pl.col("job_id").str.replace(r"\..*", "")
    array = pl.coalesce("array_task", "job_id").str.extract(r"^(\d+)[_+\[]")
    known_as = (*map(pl.col, _IDS), without_server, array)
    ids = [re.sub(r"\[\].*", "", job_id) for job_id in ids]
    return pl.any_horizontal(each.is_in(list(map(storable, ids))) for each in known_as)
