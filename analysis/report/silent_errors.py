"""The report's chapter on flipped bits: what became of them, and what their removal cost."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from scipy.special import betaincinv

from solvemeter.analysis.comparison.configurations import (
    describe,
    distinguishing_settings,
    settings_among,
    with_normalised_settings,
)
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.jobs.selection import Selection, select_jobs
from solvemeter.analysis.report.drawing import colour, new_figure, outside_legend
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate, mean_with_interval
from solvemeter.harness.records.result import FAILED, FLIP_OUTCOMES, HARMLESS

_MAX_CONFIGURATIONS = 24
_TEXT = (
    "A flip is harmless if no check noticed it and x passed. Otherwise the solver repaired the "
    "result, or rolled back to a checkpoint or to the input. Time and energy are means for one "
    "flip, from the failed check until the solve had caught up. All intervals are 95% confidence "
    "intervals. The paired costs compare whole solves with and without flips."
)


def silent_error_chapters(title: str, jobs: pl.DataFrame, flips: pl.DataFrame) -> list[Chapter]:
    """Build a chapter for each group of jobs that had flips and can be pooled.

    Unlike other statistics, these include the jobs that failed, since a flip may be the cause.
    """
    jobs = jobs.join(flips, "job", "semi")
    if jobs.is_empty():
        return []
    groups = select_jobs(jobs, jobs["status"].unique().to_list(), ())
    return [
        Chapter(f"Silent errors in {title}, {group.label}".removesuffix(", "), group.notes, [block])
        for group in groups
        if (block := _outcomes_block(group, flips))
    ]


def _outcomes_block(group: Selection, flips: pl.DataFrame) -> Block | None:
    """Build the section on a group of jobs, or return None if none of them is left."""
    jobs = with_normalised_settings(group.jobs)
    has_energy = pl.col("solve_energy_joules").is_not_null()
    flips = flips.join(jobs, "job").with_columns(
        pl.col("outcome").fill_null(FAILED), pl.when(has_energy).then("cost_joules")
    )
    if flips.is_empty():
        return None
    # Single runs give each flip its own moment, which does not make them other configurations.
    settings = [n for n in settings_among(jobs) if n != "flips" or "campaign" in jobs["source"]]
    named = ["solver", *distinguishing_settings(jobs.unique(settings), settings)]
    parts = flips.sort(settings, maintain_order=True).partition_by(settings)
    text = _TEXT
    if parts[_MAX_CONFIGURATIONS:]:
        text += f" Of {len(parts):,} configurations, the first {_MAX_CONFIGURATIONS} are shown."
    parts = parts[:_MAX_CONFIGURATIONS]
    labels = [describe(own.row(0, named=True), named) for own in parts]
    removed = flips.filter(pl.col("outcome") != HARMLESS)
    time = Metric.of(removed["cost_seconds"], False)
    energy = Metric.of(removed["cost_joules"], group.energy_is_estimate)
    headings = ["", "Outcome", "Flips", "Share (%)", f"Time ({time.unit})"]
    headings.append(f"Energy ({energy.unit}{', estimate' * energy.is_estimate})")
    rows = [
        [label, *row]
        for label, own in zip(labels, parts, strict=True)
        for row in _rows(own, (time, energy))
    ]
    finding = "\n".join(_finding(own) for own in flips.sort("solver").partition_by("solver"))
    return Block("Outcomes of flips", text, headings, rows, _bars(labels, parts), finding=finding)


def _rows(flips: pl.DataFrame, costs: Sequence[Metric]) -> Iterator[list[Any]]:
    """Yield each outcome of one configuration's flips, with its count, its share and its costs."""
    for outcome in FLIP_OUTCOMES:
        own = flips.filter(outcome=outcome)
        if len(own) or outcome != FAILED:
            known = (own[metric.column].drop_nulls().to_list() for metric in costs)
            means = (
                metric.scaled(mean_with_interval(values)) if values else None
                for metric, values in zip(costs, known, strict=True)
            )
            yield [outcome, len(own), _share(len(own), len(flips)).times(100), *means]


def _share(count: int, total: int) -> Estimate:
    """Return a proportion with Clopper and Pearson's interval.

    >>> str(_share(0, 10).times(100))
    '0 (0 to 30.8)'
    """
    low = betaincinv(count, total - count + 1, MISS_CHANCE / 2) if count else 0
    high = betaincinv(count + 1, total - count, 1 - MISS_CHANCE / 2) if count < total else 1
    return Estimate(count / total, float(low), float(high))


def _finding(flips: pl.DataFrame) -> str:
    """Return a sentence that counts the outcomes of one solver's flips."""
    counts = dict(flips["outcome"].value_counts().rows())
    parts = ", ".join(f"{counts.get(outcome, 0):,} {outcome}" for outcome in FLIP_OUTCOMES)
    return f"The flips in {flips['solver'][0]} ended as follows: {parts}."


def _bars(labels: list[str], parts: list[pl.DataFrame]) -> Figure:
    figure, (axes,) = new_figure(row_inches=1.2 + 0.24 * len(parts))
    left = np.zeros(len(parts))
    for outcome, shade in zip(FLIP_OUTCOMES, (7, 0, 1, 3), strict=True):
        widths = np.array([100 * len(own.filter(outcome=outcome)) / len(own) for own in parts])
        axes.barh(range(len(parts)), widths, left=left, color=colour(shade), label=outcome)
        left += widths
    axes.set_yticks(range(len(parts)), labels)
    axes.set(xlabel="Share of the flips (%)", xlim=(0, 100), ylim=(len(parts) - 0.5, -0.5))
    outside_legend(figure, *axes.get_legend_handles_labels())
    return figure
