"""Finding fonts for users' names that matplotlib's own font cannot draw."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from solvemeter.analysis.formatting import escaped, printable

# matplotlib's fallback font claims every character, but draws only placeholders.
_PLACEHOLDER_FONT = "Last Resort"


def missing_characters(figure: Figure) -> set[str]:
    """Return the characters of a figure's text that the default font lacks."""
    usual = _characters_in(font_manager.findfont(font_manager.FontProperties()))
    used = {character for text in _texts(figure) for character in text.get_text()}
    return used - usual - {"\n"}


def with_printable_text(figure: Figure) -> Figure:
    """Copy a figure with its control characters escaped, for a format that keeps text as text."""
    return _with_text_rewritten(figure, lambda text: printable(text, keep="\n"))


def with_drawable_text(figure: Figure) -> Figure:
    """Return the figure, or a copy that uses other installed fonts for characters its own lacks.

    Use this before saving to a file. A character that no font has is written as its escape, so that
    different names stay different.
    """
    if not (missing := missing_characters(figure)):
        return figure
    unprintable = {character for character in missing if printable(character) != character}
    families, lacking = _families_for(missing - unprintable)
    escapes = {ord(character): escaped(character) for character in lacking | unprintable}
    figure = _with_text_rewritten(figure, lambda text: text.translate(escapes))
    for text in _texts(figure):
        text.set_fontfamily([*text.get_fontfamily(), *families])
    return figure


def _families_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return installed font families for the characters, and the characters that none has."""
    families = []
    for family in sorted(font_manager.get_font_names()):
        if characters and not family.startswith(_PLACEHOLDER_FONT):
            regular = (f for f in font_manager.fontManager.ttflist if f.name == family)
            paths = [
                f.fname for f in regular if f.style == "normal" and f.weight in (400, "normal")
            ]
            if paths and (found := characters & _characters_in(paths[0])):
                families.append(family)
                characters = characters - found
    return families, characters


@cache
def _characters_in(font_path: str) -> frozenset[str]:
    with suppress(OSError, RuntimeError):  # A font may be damaged, or gone since it was listed.
        return frozenset(map(chr, font_manager.get_font(font_path).get_charmap()))
    return frozenset()


def _axes_of(figure: Figure) -> Iterator[Axis]:
    return (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis))


def _texts(figure: Figure) -> list[Text]:
    labels = [label for axis in _axes_of(figure) for label in axis.get_ticklabels()]
    return [*labels, *figure.findobj(Text)]


def _with_text_rewritten(original: Figure, rewrite: Callable[[str], str]) -> Figure:
    """Return a copy of a figure with `rewrite` applied to all its text, including tick labels."""
    figure = deepcopy(original)
    for axis in _axes_of(figure):  # An axis regenerates its labels whenever it is drawn.
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if (rewritten := list(map(rewrite, labels))) != labels:
            axis.set_ticks(axis.get_ticklocs(), rewritten)
    for text in figure.findobj(Text):
        text.set_text(rewrite(text.get_text()))
    return figure
