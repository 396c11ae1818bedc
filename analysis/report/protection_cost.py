"""What protection and faults add to a solve, part by part."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from solvemeter.analysis.comparison.configurations import (
    ADDED_SECONDS,
    PARTS_OF_A_SOLVE,
    Configurations,
    describe,
)
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.report.drawing import colour, error_reach, legend_above, new_figure
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import mean_with_interval

_TITLES = ("Encoding", "Checkpoints", "Recovery", "Redone work")
_MOST_BARS = 24


def protection_cost(configurations: Configurations) -> Iterator[Block]:
    steps = pl.col("solve_seconds") - ADDED_SECONDS
    jobs = configurations.jobs.with_columns(added=ADDED_SECONDS, steps=steps)
    jobs = jobs.filter(pl.col("added") > 0, pl.col("steps") > 0)
    groups = jobs.sort(-pl.col("size"), "configuration").partition_by("configuration")
    if not groups:
        return
    text = (
        "Means, since faults at different moments are to be averaged, with 95% intervals. The bars "
        "are shares of the time in the solve's own steps. If spares slow those steps, only the "
        "paired costs show it."
    )
    if groups[_MOST_BARS:]:
        text += f" These are the {_MOST_BARS} largest of {len(groups):,} configurations."
    groups = groups[:_MOST_BARS]
    named = ["solver", *configurations.swept]
    labels = [describe(own.row(0, named=True), named) for own in groups]
    share = pl.mean(*PARTS_OF_A_SOLVE) / pl.mean("steps")
    shares = np.array([own.select(share).row(0) for own in groups])
    totals = [mean_with_interval((100 * o["added"] / o["steps"].mean()).to_list()) for o in groups]

    figure, (axes,) = new_figure(row_inches=1.2 + 0.24 * len(groups))
    places, starts = np.arange(len(groups)), np.cumsum(shares, axis=1) - shares
    for index, title in enumerate(_TITLES):
        widths, left = 100 * shares[:, index], 100 * starts[:, index]
        axes.barh(places, widths, left=left, color=colour(index), label=title)
    ends = [total.value for total in totals]
    axes.errorbar(ends, places, xerr=error_reach(totals), fmt="none", color="black", linewidth=0.8)
    axes.set_yticks(places, labels)
    axes.set(xlabel="Time added (%)", xlim=0, ylim=(len(groups) - 0.5, -0.5))
    legend_above(figure, *axes.get_legend_handles_labels())

    unit = Metric.of(jobs["added"].alias("seconds"), False)
    rows = [
        [
            label,
            len(own),
            *(unit.scaled(mean_with_interval(own[c].to_list())) for c in PARTS_OF_A_SOLVE),
        ]
        for label, own in zip(labels, groups, strict=True)
    ]
    headings = ["", "n", *(f"{title} ({unit.unit})" for title in _TITLES)]
    findings = [
        f"For {labels[i]}, protection and faults add {totals[i]} per cent, most of all in "
        f"{_TITLES[shares[i].argmax()].lower()}."
        for i in _dearest_of_each_solver(groups, ends)
    ]
    yield Block("Cost of protection", text, headings, rows, figure, finding=" ".join(findings))


def _dearest_of_each_solver(groups: list[pl.DataFrame], costs: list[float]) -> list[int]:
    """At its largest size."""
    order = sorted(range(len(groups)), key=lambda i: (groups[i]["size"][0], costs[i]))
    return sorted({groups[i]["solver"][0]: i for i in order}.values())
