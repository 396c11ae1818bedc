"""Users' names in figures, when matplotlib's own font cannot draw them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache

from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from solvemeter.analysis.spelling import escaped, printable

# This font of matplotlib's has a placeholder for every character, and a letter for none.
_PLACEHOLDER_FONT = "Last Resort"


def missing_characters(figure: Figure) -> set[str]:
    """Return the characters of a figure's text that the default font lacks."""
    usual = _characters_in(font_manager.findfont(font_manager.FontProperties()))
    used = {character for text in _texts(figure) for character in text.get_text()}
    return used - usual - {"\n"}


def with_printable_text(figure: Figure) -> Figure:
    """Copy a figure with its control characters escaped, for a format that keeps text as text."""
    return _respelled(figure, lambda text: printable(text, keep="\n"))


def with_drawable_text(figure: Figure) -> Figure:
    """Prepare a figure for PNG or PDF, with whichever installed fonts have its characters.

    A character that no font has is written as its escape, so that unlike names stay unlike.
    """
    if not (missing := missing_characters(figure)):
        return figure
    unprintable = {character for character in missing if printable(character) != character}
    families, lacking = _families_for(missing - unprintable)
    escapes = {ord(character): escaped(character) for character in lacking | unprintable}
    figure = _respelled(figure, lambda text: text.translate(escapes))
    for text in _texts(figure):
        text.set_fontfamily([*text.get_fontfamily(), *families])
    return figure


def _families_for(characters: set[str]) -> tuple[list[str], set[str]]:
    """Choose installed font families for the characters. Also return those that none has."""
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


def _respelled(original: Figure, respell: Callable[[str], str]) -> Figure:
    figure = deepcopy(original)
    for axis in _axes_of(figure):  # An axis writes its labels anew whenever it is drawn.
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if (respelled := list(map(respell, labels))) != labels:
            axis.set_ticks(axis.get_ticklocs(), respelled)
    for text in figure.findobj(Text):
        text.set_text(respell(text.get_text()))
    return figure
