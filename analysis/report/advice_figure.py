"""The figure of `solvemeter advise`, which compares protections over a range of failure rates."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from solvemeter.analysis.models.advice.crossings import ProtectionMap
from solvemeter.analysis.models.advice.recommendation import Advice, interval_ends
from solvemeter.analysis.report.drawing import colour, logarithmic, new_figure, outside_legend

_LABELS_AND_COLOURS = {
    "none": ("No protection", colour(7)),
    "checkpoints": ("Checkpoints in memory", colour(0)),
    "checksums": ("IMe with checksums", colour(1)),
    "reconstruction": ("Exact state reconstruction", colour(1)),
    "disk": ("Checkpoints on disk", colour(2)),
}
_PALE_ALPHA = 0.3


def draw_advice(advice: Advice, chart: ProtectionMap) -> Figure:
    """Plot each protection's expected time against MTBF, and the fastest by MTBF and size."""
    figure, (times, fastest) = new_figure(2, row_inches=3.8)
    _draw_times(times, advice, chart)
    _draw_fastest(fastest, advice, chart)
    titles, colours = zip(*(_LABELS_AND_COLOURS[name] for name in chart.protections), strict=True)
    keys = [*(Patch(color=each) for each in colours), Line2D([], [], color="black", linestyle=":")]
    outside_legend(figure, keys, [*titles, "Range of measured sizes"])
    for axes in (times, fastest):
        axes.set_xlabel(f"Mean time between {advice.question.failure} failures (s)")
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    return figure


def _draw_times(axes: Axes, advice: Advice, chart: ProtectionMap) -> None:
    """Plot each protection's expected time against the MTBF, at the size that the user gave."""
    asked, mtbfs = advice.question, chart.mtbfs_seconds
    curves = chart.asked_draws[:, 0]
    shortest = float(curves.min()) if np.isfinite(curves.min()) else asked.mtbf_seconds
    answers = [option.seconds.value for option in advice.options.values() if option.seconds]
    top = max(5 * shortest, 2 * min(max(answers, default=0), 1000 * shortest))
    for name, drawn in zip(chart.protections, chart.asked_draws, strict=True):
        shade = _LABELS_AND_COLOURS[name][1]
        axes.plot(mtbfs, drawn[0], color=shade)
        band = np.minimum(interval_ends(drawn), 10 * top)
        axes.fill_between(mtbfs, *band, color=shade, alpha=0.15, linewidth=0)
        if seconds := advice.options[name].seconds:
            axes.plot(asked.mtbf_seconds, seconds.value, "o", color=shade)
    lowest = min(shortest, float(interval_ends(chart.asked_draws[:, :, -1].T).min()))
    left, right = (
        min(shortest / 50, asked.mtbf_seconds / 2),
        max(100 * shortest, 2 * asked.mtbf_seconds),
    )
    axes.set_xlim(max(left, mtbfs[0]), min(right, mtbfs[-1]))
    axes.set(ylim=(0.8 * lowest, top), ylabel="Expected time (s, estimate with 95% band)")
    axes.set_title(f"n = {asked.size:,} on {asked.ranks:,} rank{'s' * (asked.ranks > 1)}")


def _draw_fastest(axes: Axes, advice: Advice, chart: ProtectionMap) -> None:
    """Colour each combination of MTBF and size by its fastest protection, paler where uncertain."""
    colours = to_rgba_array([_LABELS_AND_COLOURS[name][1] for name in chart.protections])
    cells = colours[chart.seconds.argmin(axis=0)]
    cells[~chart.is_clear, 3] = _PALE_ALPHA
    cells[np.isinf(chart.seconds.min(axis=0)), 3] = 0
    edges = _edges(chart.mtbfs_seconds), _edges(np.array(chart.sizes))
    axes.pcolormesh(*edges, cells, rasterized=True)
    for size in chart.measured_sizes:
        axes.axhline(size, color="black", linestyle=":", linewidth=1)
    axes.plot(advice.question.mtbf_seconds, advice.question.size, "o", color="black")
    among = "protection" if len(chart.protections) == len(advice.options) else "of these"
    axes.set(title=f"Fastest {among} (pale where uncertain)", ylabel="Matrix size")


def _edges(centres: np.ndarray) -> np.ndarray:
    """Return the borders between cells with the given centres on a logarithmic axis.

    The outer borders lie just beyond the first and last centres, so that a single cell shows.
    """
    inner = np.sqrt(centres[1:]) * np.sqrt(centres[:-1])
    return np.concatenate([centres[:1] / 1.02, inner, centres[-1:] * 1.02])
