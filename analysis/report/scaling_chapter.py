"""The report's chapter on how one program scales with the number of cores."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from solvemeter.analysis.report.drawing import colour, new_figure, outside_legend
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.traces import scaling_table
from solvemeter.analysis.traces.scaling import Series
from solvemeter.analysis.traces.scaling_table import SHARED_MARK, Row

_INDENT = "\N{EM SPACE}"
_PLOTTED = (
    *("global_efficiency", "parallel_efficiency", "load_balance", "communication_efficiency"),
    *("computation_scalability", "openmp_parallel_efficiency"),
)


def scaling_chapter(series: Series, notes: Sequence[str] = ()) -> Chapter:
    """Build the chapter with the table and plot of a program's POP efficiencies by its cores."""
    rows, headings = scaling_table.rows(series), scaling_table.headings(series)
    cells = [
        [f"{_INDENT * row.depth}{row.title} (%)", *(100 * value for value in row.values)]
        if row.is_fraction
        else [_INDENT * row.depth + row.title, *(row.values or [""] * len(series.columns))]
        for row in rows
    ]
    caption, finding = scaling_table.caption(series), scaling_table.finding(series)
    figure = _figure(series, rows)
    block = Block("POP scaling table", caption, headings, cells, figure, finding=finding)
    return Chapter(f"Scaling of {series.title}", [*scaling_table.notes(series), *notes], [block])


def _figure(series: Series, rows: list[Row]) -> Figure:
    """Plot the main metrics, with a panel of its own for each kind of scaling that may apply."""
    plotted = [row for row in rows if row.name in _PLOTTED and np.isfinite(row.values[1:]).any()]
    kinds = list(dict.fromkeys(row.kind for row in plotted)) or [None]
    figure, panels = new_figure(len(kinds), columns=4)
    lines = {}
    for axes, kind in zip(panels, kinds, strict=True):
        for row in (row for row in plotted if row.kind == kind):
            shade, percentages = colour(_PLOTTED.index(row.name)), 100 * np.array(row.values)
            (lines[row.title],) = axes.plot(percentages, marker="o", color=shade)
        if kinds[1:]:
            axes.set_title(f"If the scaling is {kind}" if kind else "Each run by itself")
        _label_axes(axes, series)
    panels[0].set_ylabel("Efficiency or scalability (%)")
    if lines:
        outside_legend(figure, list(lines.values()), list(lines))
    return figure


def _label_axes(axes: Axes, series: Series) -> None:
    """Give each of the table's columns a tick, since two of them may have the same cores."""
    with_threads = scaling_table.has_threads(series)
    ticks = [
        f"{each.identity.ranks}"
        + f"x{each.identity.threads or '?'}" * with_threads
        + SHARED_MARK * each.shares_cores
        for each in series.columns
    ]
    axes.set_xticks(range(len(ticks)), ticks)
    label = "Ranks x threads" if with_threads else "Ranks"
    if any(each.shares_cores for each in series.columns):
        label += f"\n({SHARED_MARK} on shared cores)"
    axes.set(xlabel=label, ylim=(0, 1.05 * max(100, axes.get_ylim()[1])))
    axes.set_xlim(-0.3, len(ticks) - 0.7)
