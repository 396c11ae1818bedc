"""The style and the drawing helpers that all figures share.

Importing this module sets matplotlib's defaults.
"""

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from msgspec.structs import astuple

from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.uncertainty import Estimate

# Okabe and Ito's colours, which colour-blind readers can distinguish.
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
        "legend.edgecolor": "#cccccc",
        "savefig.dpi": 140,
        "text.parse_math": False,  # A $ in a user's name must not start a formula.
    }
)


def new_figure(
    count: int = 1, columns: int = 2, row_inches: float = 2.8
) -> tuple[Figure, list[Axes]]:
    """Create a figure of the standard width with `count` panels, and return it with their axes."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((WIDTH_INCHES, rows * row_inches), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def colour(index: int) -> str:
    """Return a colour of the palette, which repeats after its last."""
    return COLOURS[index % len(COLOURS)]


def outside_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend outside the panels in as many columns as fit, and heighten the figure for it.

    The legend stands above the panels, or below them if the figure has a title.
    """
    entry_inches = 0.6 + 0.07 * max(map(len, labels), default=0)
    columns = int(np.clip(figure.get_figwidth() // entry_inches, 1, max(1, len(labels))))
    figure.set_figheight(figure.get_figheight() + 0.18 * ((len(labels) - 1) // columns))
    place: Any = "outside lower center" if figure.get_suptitle() else "outside upper center"
    figure.legend(handles, labels, loc=place, ncols=columns, frameon=False)


def logarithmic(axes: Axes, which: str) -> None:
    """Make the axis `which` ("x" or "y") logarithmic, with tick labels such as 200 and 5k.

    Call this after drawing, because the ticks depend on the range of the data.
    """
    (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    axis: Axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = sorted(axis.get_view_interval())
    steps = (1,) if high > 200 * low else (1, 2, 5) if high > 8 * low else (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps) if high > 2 * low else MaxNLocator(5))
    axis.set_major_formatter(FuncFormatter(lambda value, _: _short_number(value)))
    axis.set_minor_formatter(NullFormatter())


def setting_ticks(values: Sequence[float]) -> list[str]:
    """Return tick labels such as "1.5k" for a setting, or all in full if two would coincide."""
    brief = [_short_number(value) for value in values]
    return brief if len(set(brief)) == len(brief) else [setting_text(value) for value in values]


def _short_number(value: float) -> str:
    """Format a number with three significant digits and a suffix k, M or G, such as "1.5k"."""
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def short_labels(values: Sequence[Any]) -> list[str]:
    """Return a label for each value, with long ones shortened in the middle.

    Values that would get the same label lose the start that they share instead. If they are still
    alike, they are numbered.

    >>> short_labels([f"./simulate --mesh large --steps {n} --output results.h5" for n in (1, 2)])
    ['…1 --output results.h5', '…2 --output results.h5']
    """

    def shortened(text: str) -> str:
        return text if len(text) <= 24 else f"{text[:13]}…{text[-10:]}"

    texts = [setting_text(value) for value in values]
    labels = {text: shortened(text) for text in texts}
    for label in [label for label, count in Counter(labels.values()).items() if count > 1]:
        alike = [text for text in labels if labels[text] == label]
        start = len(commonprefix(alike))  # noqa: RUF071 - These are texts, not paths.
        rests = [shortened(f"…{text[start:]}") for text in alike]
        if len(set(rests)) < len(rests) or set(rests) & set(labels.values()):
            rests = [f"{label} ({number})" for number in range(1, len(alike) + 1)]
        labels.update(zip(alike, rests, strict=True))
    return [labels[text] for text in texts]


def error_bar_lengths(estimates: Sequence[Estimate]) -> np.ndarray:
    """Return each interval's extent below and above its value, for matplotlib's `errorbar`.

    The shape is (2, len(estimates)). A missing end has length 0, and an infinite upper end is drawn
    at ten times the highest finite value or end.
    """
    values, lows, highs = np.array([astuple(each) for each in estimates], float).T
    # An interval with no upper end is drawn to well above all the others.
    highs[np.isinf(highs)] = 10 * np.nanmax(
        np.where(np.isinf(highs), values, np.fmax(highs, values))
    )
    return np.nan_to_num(abs(np.array([values - lows, highs - values])))


def histogram(axes: Axes, values: np.ndarray, label: str) -> None:
    """Draw and label a histogram of one value for each job."""
    bins, is_logarithmic = histogram_bins(values)
    axes.stairs(*np.histogram(values, bins), fill=True)
    label_histogram(axes, values, label, is_logarithmic)


def histogram_bins(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a histogram's bin edges, and whether they are spaced logarithmically.

    They are if the positive values span more than a factor of 30, and then cover only those.
    """
    positive = values[values > 0]
    count = int(np.clip(np.sqrt(len(values)), 8, 50))
    if len(positive) and positive.max() > 30 * positive.min():
        return np.geomspace(positive.min(), positive.max(), count + 1), True
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    # Values that differ only by rounding would leave no room for bins.
    margin = 0 if high - low > 1e-6 * abs(high) else abs(high) / 10 or 1
    return np.linspace(low - margin, high + margin, count + 1), False


def label_histogram(axes: Axes, values: np.ndarray, label: str, is_logarithmic: bool) -> None:
    """Label a histogram of jobs, and make its x axis logarithmic if `is_logarithmic`.

    The label of a logarithmic axis also says how many of the `values` are 0, and so not shown.
    """
    if is_logarithmic:
        logarithmic(axes, "x")
        if hidden := np.sum(values <= 0):
            label += f"; {hidden:,} at 0 not shown"
    axes.set(xlabel=label, ylabel="Jobs")
