"""The report's section on energy against time, with the Pareto front of each problem."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from matplotlib.axes import Axes

from solvemeter.analysis.comparison.configurations import USUAL_LABEL, Configurations, describe
from solvemeter.analysis.comparison.paired import IS_FAULT_FREE
from solvemeter.analysis.report.drawing import colour, error_bar_lengths, logarithmic, new_figure
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.uncertainty import Estimate
from solvemeter.harness.records.configuration import PARAMETER_PREFIX

_PROBLEM_SETTINGS = ("size", "kernel", "command", "matrix", "rhs", "nrhs", "condition")
_MAX_PROBLEMS, _MAX_ERROR_BARS, _MAX_NUMBERED = 3, 40, 4


@dataclass(frozen=True)
class _Point:
    """A configuration in a plot of energy against time, with its medians in display units."""

    label: str
    solver: str | None
    time: Estimate
    energy: Estimate


def pareto_fronts(configurations: Configurations) -> Iterator[Block]:
    """Yield the section "Energy against time", with the Pareto fronts of up to three problems.

    Nothing is yielded unless a problem has several fault-free configurations of known energy.
    """
    time, energy = configurations.time, configurations.energy
    problems = dict(list(_problems(configurations))[:_MAX_PROBLEMS])
    if not problems:
        return
    figure, panels = new_figure(len(problems), columns=3, row_inches=3.3)
    rows, solvers = [], configurations.table["solver"].unique(maintain_order=True).to_list()
    for axes, (problem, points) in zip(panels, problems.items(), strict=True):
        _draw(axes, points, solvers)
        axes.set(title=problem, xlabel=time.label, ylabel=energy.label)
        front = enumerate(_pareto_front(points), 1)
        rows += [[problem, number, p.label, p.time, p.energy] for number, p in front]

    problem, points = next(iter(problems.items()))
    fastest, *others = _pareto_front(points)
    finding = f"For {problem}, the lowest median {time.name.lower()} is that of {fastest.label}."
    energy_name = "estimated " * energy.is_estimate + energy.title.lower()
    if others:
        finding += f" The lowest {energy_name} is that of {others[-1].label}."
    else:
        finding += f" That configuration also has the lowest {energy_name}."
    if configurations.medians(time.column).keys() - configurations.medians(energy.column).keys():
        finding += " Configurations whose energy is unknown are left out."
    text = (
        "Each panel shows one of the largest problems, and each point is a configuration without "
        "faults. The line is the Pareto front: it joins the points whose medians no other point "
        "beats in both time and energy. A point whose confidence interval touches the line may "
        "also belong to the front."
    )
    headings = ["Problem", "Point", "Configuration on the front", time.label, energy.label]
    yield Block("Energy against time", text, headings, rows, figure, finding=finding)


def _pareto_front(points: list[_Point]) -> list[_Point]:
    """Return the points that no other beats in both time and energy, the fastest first."""
    front: list[_Point] = []
    for point in sorted(points, key=lambda point: (point.time.value, point.energy.value)):
        if not front or point.energy.value < front[-1].energy.value:
            front.append(point)
    return front


def _problems(configurations: Configurations) -> Iterator[tuple[str, list[_Point]]]:
    """Yield a label for each problem, and a point of time and energy for each way it was run.

    A problem is the work to be done: the size, matrix, kernel or command, and the user's
    parameters. Single precision is less accurate, so it counts as a separate problem. Each point is
    a fault-free configuration whose time and energy are both known, and a problem with fewer than
    two is skipped. Problems come in order of decreasing matrix size.
    """
    time, energy, swept = configurations.time, configurations.energy, configurations.swept
    times, energies = (configurations.medians(metric.column) for metric in (time, energy))
    is_known = pl.col("configuration").is_in(list(times.keys() & energies.keys()))
    table = configurations.table.filter(IS_FAULT_FREE, is_known)
    keys = [
        name for name in swept if name in _PROBLEM_SETTINGS or name.startswith(PARAMETER_PREFIX)
    ]
    table = table.with_columns(is_single=pl.col("precision") == "single")
    table = table.sort("size", "is_single", descending=[True, False], maintain_order=True)
    for own in table.partition_by(*keys, "is_single"):
        shared = [name for name in swept if own[name].n_unique() == 1]
        named = [name for name in swept if name not in shared]
        points = [
            _Point(
                describe(row, named) or USUAL_LABEL,
                row["solver"],
                time.scaled(times[n]),
                energy.scaled(energies[n]),
            )
            for n, row in zip(own["configuration"], own.iter_rows(named=True), strict=True)
        ]
        if points[1:]:
            yield describe(own.row(0, named=True), ["size", *shared]) or "this problem", points


def _draw(axes: Axes, points: list[_Point], solvers: list[str | None]) -> None:
    """Plot one problem's configurations, coloured by solver, and their Pareto front."""
    for index, solver in enumerate(solvers):
        if own := [point for point in points if point.solver == solver]:
            times, energies = [p.time for p in own], [p.energy for p in own]
            x, y = ([each.value for each in values] for values in (times, energies))
            axes.plot(x, y, "o", ms=4, color=colour(index), label=solver)
            if len(points) <= _MAX_ERROR_BARS:
                bars = error_bar_lengths(energies), error_bar_lengths(times)
                axes.errorbar(x, y, *bars, fmt="none", color=colour(index), linewidth=0.6)
    front = [(point.time.value, point.energy.value) for point in _pareto_front(points)]
    axes.step(
        *zip(*front, strict=True), "ko-", where="post", ms=8, mfc="none", label="Pareto front"
    )
    for number, place in enumerate(front, 1):
        if len(front) <= _MAX_NUMBERED or number in (1, len(front)):
            axes.annotate(str(number), place, (-12, -10), textcoords="offset points")
    axes.margins(0.12)
    logarithmic(axes, "x")
    logarithmic(axes, "y")
    axes.legend()
