"""The advice as a figure: the expected times at its size, and the cheapest by MTBF and size."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from solvemeter.analysis.report.drawing import (
    colour,
    error_reach,
    legend_above,
    logarithmic,
    new_figure,
)
from solvemeter.benchmarks.advice.advice import RISKY_CHANCE, Advice, Map

_LOOKS = {
    "none": ("No protection", colour(7)),
    "checkpoints": ("LU with checkpoints", colour(0)),
    "checksums": ("IMe with checksums", colour(1)),
}
_HATCH = "//"


def draw_advice(advice: Advice, chart: Map) -> Figure:
    figure, (times, cheapest) = new_figure(2, row_inches=3.8)
    _draw_times(times, advice, chart)
    _draw_cheapest(cheapest, advice, chart)
    titles, colours = zip(*(_LOOKS[name] for name in chart.protections), strict=True)
    keys = [*(Patch(color=each) for each in colours), Patch(hatch=_HATCH * 2, fill=False)]
    legend_above(figure, keys, [*titles, f"Over {RISKY_CHANCE:.0%} lose all"])
    for axes in (times, cheapest):
        axes.set_xlabel("Mean time between failures (s)")
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    return figure


def _draw_times(axes: Axes, advice: Advice, chart: Map) -> None:
    asked = advice.question
    curves = chart.seconds[:, chart.sizes.index(asked.size)]
    for name, seconds in zip(chart.protections, curves, strict=True):
        axes.plot(chart.mtbfs_seconds, seconds, color=_LOOKS[name][1])
        if (at := advice.options[name].seconds) is not None:
            reach = error_reach([at])
            axes.errorbar(asked.mtbf_seconds, at.value, reach, fmt="o", color=_LOOKS[name][1])
    least = float(curves.min())
    mtbfs = min(least / 50, asked.mtbf_seconds / 2), max(100 * least, 2 * asked.mtbf_seconds)
    axes.set_xlim(max(mtbfs[0], chart.mtbfs_seconds[0]), mtbfs[1])
    axes.set(ylim=(0.75 * least, 5 * least), ylabel="Expected time (s, estimate)")
    axes.set_title(f"n = {asked.size:,} on {asked.ranks:,} rank{'s' * (asked.ranks > 1)}")


def _draw_cheapest(axes: Axes, advice: Advice, chart: Map) -> None:
    winners = np.ma.masked_where(np.isinf(chart.seconds.min(axis=0)), chart.seconds.argmin(axis=0))
    colours = ListedColormap([_LOOKS[name][1] for name in chart.protections])
    edges = _edges(chart.mtbfs_seconds), _edges(np.array(chart.sizes))
    axes.pcolormesh(*edges, winners, cmap=colours, vmin=-0.5, vmax=colours.N - 0.5, rasterized=True)
    chances = np.take_along_axis(chart.chances_of_loss, winners.data[None], axis=0)[0]
    risky = np.where(winners.mask, 0, chances), [RISKY_CHANCE, 2]
    axes.contourf(chart.mtbfs_seconds, chart.sizes, *risky, colors="none", hatches=[_HATCH])
    # Veil what lies beyond the measured sizes.
    if chart.sizes[-1] > (most := advice.measured_sizes[1]):
        axes.axhspan(most, chart.sizes[-1], color="white", alpha=0.35, linewidth=0)
    axes.plot(advice.question.mtbf_seconds, advice.question.size, "o", color="black")
    axes.set(title="The quickest (paler: beyond the measured sizes)", ylabel="Size")


def _edges(centres: np.ndarray) -> np.ndarray:
    return np.concatenate([centres[:1], np.sqrt(centres[1:]) * np.sqrt(centres[:-1]), centres[-1:]])
