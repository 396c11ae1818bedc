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
from solvemeter.analysis.comparison.paired import over_plain_solves
from solvemeter.analysis.report.drawing import colour, error_reach, legend_above, new_figure
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import Estimate, mean_with_interval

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
        "The parts are means, since faults at different moments are to be averaged, with 95% "
        "intervals. The bars give them as shares of the time in the same solve's own steps. "
        "Protection may also slow those steps, so the whole cost is the median solve time over "
        "that of the same solver with no protection and no faults, where that was run."
    )
    if groups[_MOST_BARS:]:
        text += f" These are the {_MOST_BARS} largest of {len(groups):,} configurations."
    groups = groups[:_MOST_BARS]
    named = ["solver", *configurations.swept]
    labels = [describe(own.row(0, named=True), named) for own in groups]
    share = pl.mean(*PARTS_OF_A_SOLVE) / pl.mean("steps")
    shares = np.array([own.select(share).row(0) for own in groups])
    totals = [mean_with_interval((100 * o["added"] / o["steps"].mean()).to_list()) for o in groups]

    slowdowns = over_plain_solves(configurations, [own["configuration"][0] for own in groups])

    figure, (axes,) = new_figure(row_inches=1.2 + 0.24 * len(groups))
    places, starts = np.arange(len(groups)), np.cumsum(shares, axis=1) - shares
    for index, title in enumerate(_TITLES):
        widths, left = 100 * shares[:, index], 100 * starts[:, index]
        axes.barh(places, widths, left=left, color=colour(index), label=title)
    ends = [total.value for total in totals]
    axes.errorbar(ends, places, xerr=error_reach(totals), fmt="none", color="black", linewidth=0.8)
    if known := {place: 100 * (each.value - 1) for place, each in enumerate(slowdowns) if each}:
        axes.plot([*known.values()], [*known], "kD", ms=4, label="Whole cost, over a plain solve")
    axes.set_yticks(places, labels)
    axes.set(
        xlabel="Time (%)",
        xlim=min([0, *(cost - 5 for cost in known.values() if cost < 0)]),
        ylim=(len(groups) - 0.5, -0.5),
    )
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
    if known:
        headings.append("Median solve time over a plain solve's")
        rows = [[*row, slowdown] for row, slowdown in zip(rows, slowdowns, strict=True)]
    costs = [known.get(place, end) for place, end in enumerate(ends)]
    findings = [
        _finding(
            labels[i],
            slowdowns[i],
            unit.spell(mean_with_interval(groups[i]["added"].to_list())),
            _TITLES[shares[i].argmax()],
        )
        for i in _costliest_of_each_solver(groups, costs)
    ]
    yield Block("Cost of protection", text, headings, rows, figure, finding="\n".join(findings))


def _finding(label: str, slowdown: Estimate | None, time_in_parts: str, largest_part: str) -> str:
    """Say what protection costs. Only a plain solve beside it shows how much time it adds."""
    parts = (
        f"a mean of {time_in_parts} on protection and faults, most of all in {largest_part.lower()}"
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
    """Choose each solver's costliest configuration, among those of its largest size."""
    order = sorted(range(len(groups)), key=lambda i: (groups[i]["size"][0], costs[i]))
    return sorted({groups[i]["solver"][0]: i for i in order}.values())
