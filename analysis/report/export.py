"""Saving a figure as a file, and laying it out again for a phone or a journal's column."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from solvemeter.analysis.report.drawing import outside_legend
from solvemeter.analysis.report.fonts import with_drawable_text
from solvemeter.harness.storage.output import Output, through_memory

_PHONE_INCHES = 4.6
_COLUMN_INCHES = 3.5
#: In a figure narrower than this, the panels are stacked.
_SIDE_BY_SIDE_INCHES = 6.5
#: Text in print is 7 pt, where it is 9 pt on a screen.
_PRINT_SCALE = 7 / 9
# Publishers reject the Type 3 fonts that matplotlib embeds by default. Type 42 is TrueType.
_FILE_SETTINGS: dict[Any, int] = {"pdf.fonttype": 42}
_PRINT_DPI = 300


def save_figure(figure: Figure, output: Output, width_inches: float | None = None) -> None:
    """Write a figure as PNG, SVG or PDF, according to the output's suffix.

    The figure is laid out for print at `width_inches`. By default a PDF or an SVG has the width of
    a journal's column, and a PNG keeps its layout for the screen.
    """
    suffix = Path(output.name).suffix[1:].lower()
    if width_inches is None and suffix != "png":
        width_inches = _COLUMN_INCHES
    if width_inches:
        figure = _for_print(figure, width_inches)
    with (
        output.writing() as temporary,
        through_memory(temporary) as file,
        matplotlib.rc_context(_FILE_SETTINGS),
    ):
        dpi = _PRINT_DPI if width_inches else None
        with_drawable_text(figure).savefig(file, format=suffix, dpi=dpi)


def for_a_phone(figure: Figure) -> Figure:
    """Return a narrow copy of a figure, with its panels one above another."""
    return _with_width(figure, _PHONE_INCHES)


def _for_print(original: Figure, width_inches: float) -> Figure:
    """Return a copy of a figure with the given width, and with text of a size for print."""
    figure = _with_width(original, width_inches / _PRINT_SCALE)
    figure.set_size_inches(width_inches, figure.get_figheight() * _PRINT_SCALE)
    for text in figure.findobj(Text):
        text.set_fontsize(float(text.get_fontsize()) * _PRINT_SCALE)
    return figure


def _with_width(original: Figure, width_inches: float) -> Figure:
    """Return a copy of a figure whose panels and legend are arranged to fit the given width."""
    figure = deepcopy(original)
    panels = [(axes, place) for axes in figure.axes if (place := axes.get_subplotspec())]
    rows, columns = panels[0][1].get_geometry()[:2] if panels else (1, 1)
    figure.set_figwidth(width_inches)
    if columns > 1 and width_inches < _SIDE_BY_SIDE_INCHES:
        figure.set_figheight(figure.get_figheight() / rows * len(panels) * 0.85)
        grid = figure.add_gridspec(len(panels), 1)
        for row, (axes, _) in enumerate(panels):
            axes.set_subplotspec(grid[row])
    if figure.legends:
        legend = figure.legends.pop()
        labels = [text.get_text() for text in legend.get_texts()]
        outside_legend(figure, [each for each in legend.legend_handles if each], labels)
    return figure
