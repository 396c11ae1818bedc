"""The report's chapter on a scheduler's log, with the Parallel Workloads Archive's plots."""

from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.colors import LogNorm

from solvemeter.analysis.formats.swf.exporting import stated_processors
from solvemeter.analysis.jobs.columns import Where, read_matching
from solvemeter.analysis.jobs.dataset import read_dataset
from solvemeter.analysis.jobs.schema import START, SUBMIT
from solvemeter.analysis.jobs.zones import local_time
from solvemeter.analysis.report.drawing import histogram, logarithmic, new_figure
from solvemeter.analysis.report.page import Block, Chapter

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_PERIODS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "year": 365 * 86400}
_MAX_PERIODS = 400


def workload_chapter(path: Path, zone: str, where: Where) -> Chapter:
    """Build the chapter on a log's workload: submission cycles, activity, job sizes and load."""
    jobs = read_matching([path], [SUBMIT, START, "user", "processors", "runtime_seconds"], where)
    jobs = jobs.with_columns(submit=pl.coalesce(SUBMIT, START)).drop(SUBMIT)
    timed, sized = jobs.drop_nulls("submit"), jobs.drop_nulls(["processors", "runtime_seconds"])
    chapter = Chapter(
        "Workload", [f"all {len(jobs):,} jobs are included, regardless of their status"]
    )
    if len(timed):
        chapter.blocks.extend([_cycles(timed, zone), _activity(timed)])
    if len(sized):
        chapter.blocks.append(_sizes(sized))
    if len(loaded := sized.drop_nulls("submit")):
        header = read_dataset(path, ["swf_header"]).get("swf_header", pl.DataFrame())
        lines = header.get_column("line", default=pl.Series(dtype=pl.String))
        chapter.blocks.append(_load(loaded, stated_processors(lines)))
    return chapter


def _cycles(jobs: pl.DataFrame, zone: str) -> Block:
    """Plot the number of job submissions by hour of the week and by hour of the day."""
    moment = local_time(pl.col("submit"), zone).dt
    hour_of_week = (moment.weekday().cast(pl.Int32) - 1) * 24 + moment.hour()
    hours = jobs.select(hour_of_week).to_series().to_numpy()
    by_hour = np.bincount(hours, minlength=7 * 24)
    figure, (week, day) = new_figure(2)
    week.stairs(by_hour, np.arange(7 * 24 + 1) / 24, fill=True)
    week.set_xticks(np.arange(7) + 0.5, _DAYS)
    week.set(ylabel="Jobs submitted in each hour")
    day.stairs(by_hour.reshape(7, 24).sum(axis=0), fill=True)
    day.set(xlabel="Hour of the day", ylabel="Jobs submitted", xticks=range(0, 25, 3))
    return Block("Weekly and daily cycles", f"Times are in the zone {zone}.", figure=figure)


def _periods(first: float, last: float) -> tuple[str, np.ndarray]:
    """Choose a bin width, such as "hour", for a span of time, and return it with the bin edges.

    The times are in seconds. The edges start at `first`, and end after `last`.
    """
    fitting = (name for name, seconds in _PERIODS.items() if last - first < _MAX_PERIODS * seconds)
    name = next(fitting, "year")
    return name, first + _PERIODS[name] * np.arange((last - first) // _PERIODS[name] + 2)


def _time_label(period: str) -> str:
    return f"{period.capitalize()}s since the first submission"


def _activity(jobs: pl.DataFrame) -> Block:
    """Plot the number of submitted jobs and of active users over time."""
    submits = jobs["submit"].to_numpy()
    period, edges = _periods(submits.min(), submits.max())
    numbers = np.searchsorted(edges, submits, "right") - 1
    active = jobs.select("user", number=numbers).drop_nulls().unique()["number"].to_numpy()
    series = {"Jobs submitted": numbers} | ({"Active users": active} if len(active) else {})
    figure, panels = new_figure(len(series))
    for axes, (label, values) in zip(panels, series.items(), strict=True):
        axes.stairs(np.bincount(values, minlength=len(edges) - 1), fill=True)
        axes.set(xlabel=_time_label(period), ylabel=f"{label} per {period}")
    return Block("Burstiness and active users", figure=figure)


def _sizes(jobs: pl.DataFrame) -> Block:
    """Plot histograms of the jobs' processor counts and run times, separately and jointly."""
    processors, seconds = (jobs[name].to_numpy() for name in ("processors", "runtime_seconds"))
    figure, (sizes, runtimes, both) = new_figure(3, columns=3)
    histogram(sizes, processors, "Processors")
    histogram(runtimes, seconds, "Run time (s)")
    points = np.maximum(seconds, 1), np.maximum(processors, 1)
    bins = [np.geomspace(0.8 * values.min(), 1.25 * values.max(), 40) for values in points]
    counts = np.histogram2d(*points, bins)[0]
    mesh = both.pcolormesh(*bins, counts.T, norm=LogNorm(1, max(10, counts.max())))
    figure.colorbar(mesh, label="Jobs", format="%g", ticks=10.0 ** np.arange(9)).minorticks_off()
    both.set(xlabel="Run time (s)", ylabel="Processors")
    logarithmic(both, "x")
    logarithmic(both, "y")
    return Block("Job sizes and run times", figure=figure)


def _load(jobs: pl.DataFrame, machine_processors: int | None) -> Block:
    """Plot utilisation and offered load over time, in per cent if the machine's size is known."""
    submits, seconds, processors = jobs["submit", "runtime_seconds", "processors"].to_numpy().T
    has_starts = jobs[START].count() > 0
    starts = jobs[START].to_numpy() if has_starts else submits
    period, edges = _periods(submits.min(), max(submits.max(), np.nanmax(starts + seconds)))
    unit, scale = "Processors in use", 1.0
    if machine_processors:
        unit, scale = f"% of {machine_processors:,} processors", 100 / machine_processors
    figure, panels = new_figure(2)
    beginnings = {"Utilisation": starts, "Offered load": submits}
    for axes, (title, begins) in zip(panels, beginnings.items(), strict=True):
        known, ends = np.isfinite(begins), begins + seconds
        begun, ended = (_work_until(t[known], processors[known], edges) for t in (begins, ends))
        axes.stairs(np.diff(begun - ended) / np.diff(edges) * scale, fill=True)
        axes.set(title=title, xlabel=_time_label(period), ylabel=unit)
    text = "The offered load is the utilisation if every job had started when it was submitted."
    if not has_starts:
        text += " The log has no start times, so the two plots are the same."
    return Block("Utilisation and offered load", text, figure=figure)


def _work_until(times: np.ndarray, processors: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the processor-seconds up to each edge, if jobs start at `times` and never stop."""
    next_edges = np.searchsorted(edges, times)
    at_work, offsets = (
        np.bincount(next_edges, weights, len(edges))[: len(edges)].cumsum()
        for weights in (processors, processors * (times - edges[0]))
    )
    return at_work * (edges - edges[0]) - offsets
