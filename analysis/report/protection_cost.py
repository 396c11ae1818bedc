"""The report's section on the time that protection and faults add to a solve, by cause."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import (
    ADDED_SECONDS,
    PARTS_OF_A_SOLVE,
    Configurations,
    describe,
)
from solvemeter.analysis.comparison.metrics import TITLES, Metric
from solvemeter.analysis.comparison.paired import slowdowns_over_unprotected
from solvemeter.analysis.report.drawing import colour, error_bar_lengths, new_figure, outside_legend
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import Estimate, mean_with_interval

_TITLES = [TITLES[part] for part in PARTS_OF_A_SOLVE]
_MAX_BARS = 24


def protection_cost(configurations: Configurations) -> Iterator[Block]:
    """Yield the section "Cost of protection", if any solve spent time on protection or faults."""
    steps = pl.col("solve_seconds") - ADDED_SECONDS
    jobs = configurations.jobs.with_columns(added=ADDED_SECONDS, steps=steps)
    jobs = jobs.filter(pl.col("added") > 0, pl.col("steps") > 0, pl.col("flips").is_null())
    groups = jobs.sort(-pl.col("size"), "configuration").partition_by("configuration")
    if not groups:
        return
    text = (
        "The table gives the mean time in each part, with its 95% confidence interval. Means are "
        "used in order to average over faults at different moments. The bars show these times as "
        "percentages of the time that the same solve spent on its ordinary steps. Protection may "
        "also slow those steps, so the total cost compares the median solve time with that of the "
        "same solver with no protection and no faults, if such jobs were run."
    )
    if groups[_MAX_BARS:]:
        text += f" Of {len(groups):,} configurations, the {_MAX_BARS} largest are shown."
    groups = groups[:_MAX_BARS]
    named = ["solver", *configurations.swept]
    labels = [describe(own.row(0, named=True), named) for own in groups]
    fraction = pl.mean(*PARTS_OF_A_SOLVE) / pl.mean("steps")
    fractions = np.array([own.select(fraction).row(0) for own in groups])
    totals = [mean_with_interval((100 * o["added"] / o["steps"].mean()).to_list()) for o in groups]

    slowdowns = slowdowns_over_unprotected(
        configurations, [own["configuration"][0] for own in groups]
    )

    figure, (axes,) = new_figure(row_inches=1.2 + 0.24 * len(groups))
    places, starts = np.arange(len(groups)), np.cumsum(fractions, axis=1) - fractions
    for index, title in enumerate(_TITLES):
        widths, left = 100 * fractions[:, index], 100 * starts[:, index]
        axes.barh(places, widths, left=left, color=colour(index), label=title)
    ends = [total.value for total in totals]
    axes.errorbar(
        ends, places, xerr=error_bar_lengths(totals), fmt="none", color="black", linewidth=0.8
    )
    if known := {place: 100 * (each.value - 1) for place, each in enumerate(slowdowns) if each}:
        axes.plot(
            [*known.values()], [*known], "kD", ms=4, label="Total cost relative to unprotected"
        )
    axes.set_yticks(places, labels)
    axes.set(
        xlabel="Added time (%)",
        xlim=min([0, *(cost - 5 for cost in known.values() if cost < 0)]),
        ylim=(len(groups) - 0.5, -0.5),
    )
    outside_legend(figure, *axes.get_legend_handles_labels())

    unit = Metric.of(jobs["added"].alias("seconds"), False)
    rows = [
        [
            label,
            len(own),
            *(unit.scaled(mean_with_interval(own[c].to_list())) for c in PARTS_OF_A_SOLVE),
        ]
        for label, own in zip(labels, groups, strict=True)
    ]
    headings = ["", "jobs", *(f"{title} ({unit.unit})" for title in _TITLES)]
    if known:
        headings.append("Solve time relative to unprotected")
        rows = [[*row, slowdown] for row, slowdown in zip(rows, slowdowns, strict=True)]
    costs = [known.get(place, end) for place, end in enumerate(ends)]
    findings = [
        _finding(
            labels[i],
            slowdowns[i],
            unit.format(mean_with_interval(groups[i]["added"].to_list())),
            _TITLES[fractions[i].argmax()],
        )
        for i in _costliest_of_each_solver(groups, costs)
    ]
    yield Block("Cost of protection", text, headings, rows, figure, finding="\n".join(findings))


def _finding(label: str, slowdown: Estimate | None, time_in_parts: str, largest_part: str) -> str:
    """Return a finding on the time that one configuration spends on protection and faults.

    `slowdown` is its solve time relative to an unprotected solve without faults. Only that shows
    how much time protection adds, so without it the finding gives just the time in the protection's
    own phases.
    """
    parts = (
        f"{time_in_parts} on protection and faults on average, "
        f"with the largest part going to {largest_part.lower()}"
    )
    if slowdown is None:
        return f"For {label}, a solve spends {parts}."
    doubt = ", which is within the noise" if slowdown.verdict == "unresolved" else ""
    if slowdown.low is None:
        doubt = ", from single jobs"
    return (
        f"For {label}, the median solve takes {slowdown} times as long as with no protection and "
        f"no faults, a change of {slowdown.value - 1:+.0%}{doubt}. It spends {parts}."
    )


def _costliest_of_each_solver(groups: list[pl.DataFrame], costs: list[float]) -> list[int]:
    """Return the index of each solver's most expensive configuration at its largest size.

    `groups` has the jobs of each configuration, and `costs` has the time that protection and faults
    add to each, in percent. Configurations with faults are preferred, so that noise cannot set one
    solver's cost with a fault beside another's cost without one.
    """
    keys = [(own["size"][0], bool(own["faults"][0])) for own in groups]
    order = sorted(range(len(groups)), key=lambda i: (*keys[i], costs[i]))
    return sorted({groups[i]["solver"][0]: i for i in order}.values())
