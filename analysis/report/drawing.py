"""The look that every figure shares."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from solvemeter.harness.storage.atomic import replacing

# Okabe and Ito's colours, which stay apart for the colour-blind.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b5a800", "#999999")
WIDTH_INCHES = 10
matplotlib.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "axes.formatter.useoffset": False,
        "font.size": 9,
        "legend.frameon": False,
        "savefig.dpi": 140,
        "text.parse_math": False,  # Users' names stay text.
    }
)


def new_figure(
    count: int = 1, columns: int = 2, row_inches: float = 2.8
) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((WIDTH_INCHES, rows * row_inches), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def logarithmic(axes: Axes, which: str) -> None:
    """A logarithmic axis with plain numbers. Call it after drawing."""
    (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    axis: Axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high > 200 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: plain_number(value)))
    axis.set_minor_formatter(NullFormatter())


def plain_number(value: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def histogram(axes: Axes, values: np.ndarray, label: str) -> None:
    """Values that span a wide range get bins of equal ratio, which cannot show zero."""
    positive = values[values > 0]
    count = int(np.clip(np.sqrt(len(values)), 8, 50))
    if len(positive) and positive.max() > 30 * positive.min():
        bins = np.geomspace(positive.min(), positive.max(), count + 1)
        axes.stairs(*np.histogram(positive, bins), fill=True)
        logarithmic(axes, "x")
        if len(positive) < len(values):
            label += f"; {len(values) - len(positive):,} at 0 not shown"
    else:
        axes.stairs(*np.histogram(values, count), fill=True)
    axes.set(xlabel=label, ylabel="Jobs")


def legend_above(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 9))


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower())
