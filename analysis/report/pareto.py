"""Energy against time for each problem, and the configurations that no other beats in both."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from matplotlib.axes import Axes

from solvemeter.analysis.comparison.configurations import USUAL_LABEL, Configurations, describe
from solvemeter.analysis.comparison.paired import IS_FAULT_FREE
from solvemeter.analysis.report.drawing import colour, error_reach, logarithmic, new_figure
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import Estimate
from solvemeter.harness.records.configuration import PARAMETER

_OF_THE_PROBLEM = ("size", "kernel", "command", "matrix", "rhs", "nrhs", "condition")
_MOST_PROBLEMS, _MOST_ERROR_BARS, _MOST_NUMBERED = 3, 40, 4


@dataclass(frozen=True)
class Point:
    label: str
    solver: str | None
    time: Estimate
    energy: Estimate


def pareto_fronts(configurations: Configurations) -> Iterator[Block]:
    time, energy = configurations.time, configurations.energy
    problems = dict(list(_problems(configurations))[:_MOST_PROBLEMS])
    if not problems:
        return
    figure, panels = new_figure(len(problems), columns=3, row_inches=3.3)
    rows, solvers = [], configurations.table["solver"].unique(maintain_order=True).to_list()
    for axes, (problem, points) in zip(panels, problems.items(), strict=True):
        _draw(axes, points, solvers)
        axes.set(title=problem, xlabel=time.label, ylabel=energy.label)
        front = enumerate(front_of(points), 1)
        rows += [[problem, number, p.label, p.time, p.energy] for number, p in front]

    problem, points = next(iter(problems.items()))
    quickest, *others = front_of(points)
    finding = f"For {problem}, {quickest.label} has the least median {time.name.lower()}"
    least_energy = "estimated " * energy.is_estimate + energy.title.lower()
    if others:
        finding += f", but {others[-1].label} the least {least_energy}."
    else:
        finding += f" and {least_energy}."
    if configurations.medians(time.column).keys() - configurations.medians(energy.column).keys():
        finding += " Configurations whose energy is unknown are left out."
    text = (
        "Each point is a configuration without faults, and each panel one of the largest problems. "
        "The line is the Pareto front of the medians; points whose intervals reach it may belong "
        "on it."
    )
    headings = ["Problem", "Point", "On the front", time.label, energy.label]
    yield Block("Energy against time", text, headings, rows, figure, finding=finding)


def front_of(points: list[Point]) -> list[Point]:
    """From the quickest to the one that takes the least energy."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.time.value, point.energy.value)):
        if not front or point.energy.value < front[-1].energy.value:
            front.append(point)
    return front


def _problems(configurations: Configurations) -> Iterator[tuple[str, list[Point]]]:
    """The largest first. Single precision gives a lesser answer, so it is a problem of its own."""
    time, energy, swept = configurations.time, configurations.energy, configurations.swept
    times, energies = (configurations.medians(metric.column) for metric in (time, energy))
    is_known = pl.col("configuration").is_in(list(times.keys() & energies.keys()))
    table = configurations.table.filter(IS_FAULT_FREE, is_known)
    keys = [name for name in swept if name in _OF_THE_PROBLEM or name.startswith(PARAMETER)]
    table = table.with_columns(is_single=pl.col("precision") == "single")
    table = table.sort("size", "is_single", descending=[True, False], maintain_order=True)
    for own in table.partition_by(*keys, "is_single"):
        shared = [name for name in swept if own[name].n_unique() == 1]
        named = [name for name in swept if name not in shared]
        points = [
            Point(
                describe(row, named) or USUAL_LABEL,
                row["solver"],
                time.scaled(times[n]),
                energy.scaled(energies[n]),
            )
            for n, row in zip(own["configuration"], own.iter_rows(named=True), strict=True)
        ]
        if points[1:]:
            yield describe(own.row(0, named=True), ["size", *shared]) or "this problem", points


def _draw(axes: Axes, points: list[Point], solvers: list[str | None]) -> None:
    for index, solver in enumerate(solvers):
        if own := [point for point in points if point.solver == solver]:
            times, energies = [p.time for p in own], [p.energy for p in own]
            x, y = ([each.value for each in values] for values in (times, energies))
            axes.plot(x, y, "o", ms=4, color=colour(index), label=solver)
            if len(points) <= _MOST_ERROR_BARS:
                reaches = error_reach(energies), error_reach(times)
                axes.errorbar(x, y, *reaches, fmt="none", color=colour(index), linewidth=0.6)
    front = [(point.time.value, point.energy.value) for point in front_of(points)]
    axes.step(
        *zip(*front, strict=True), "ko-", where="post", ms=8, mfc="none", label="Pareto front"
    )
    for number, place in enumerate(front, 1):
        if len(front) <= _MOST_NUMBERED or number in (1, len(front)):
            axes.annotate(str(number), place, (-12, -10), textcoords="offset points")
    axes.margins(0.12)
    logarithmic(axes, "x")
    logarithmic(axes, "y")
    axes.legend(fontsize=8)
