"""Places in a program's code, as the values and labels of Extrae's events for functions and lines.

A function's label is its name, and a line's is `LINE (FILE, LIBRARY)`. Extrae shortens a long label
with two dots, and then adds the whole of it in brackets.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from solvemeter.analysis.traces.places import Place
from solvemeter.harness.assembly.demangling import demangled
from solvemeter.harness.records.result import SiteRow

_UNRESOLVED = "Unresolved"
_NO_NAMES = (_UNRESOLVED, "_NOT_Found", "End", ".")
_SHORTENED = re.compile(r".*?\.\..*? \[(.*)\]")
_LINE = re.compile(r"(\d{1,9}) \((.*?)(?:, (.*))?\)")


class SiteValues:
    """The event values of a run's sites in an exported trace. The value 1 means unknown."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._places = places or [Place()]
        names = dict.fromkeys([None, *(place.function for place in places)])
        self._functions = {name: value for value, name in enumerate(names, 1)}

    def events(self, types: tuple[int, int]) -> pl.Expr:
        """Format the column `site` as two events, of the types for a function and for a line."""
        pairs = [
            f"{types[0]}:{self._functions[place.function]}:{types[1]}:{value}"
            for value, place in enumerate(self._places, 1)
        ]
        return pl.lit(pl.Series(pairs)).gather(pl.col("site").clip(0, len(pairs) - 1))

    def pcf_lines(self, labels: Mapping[int, str]) -> Iterator[str]:
        """Yield the .pcf lines for the event types of a function and a line, given their labels."""
        functions = (name or _UNRESOLVED for name in self._functions)
        lines = (
            f"{place.line or 0} ({place.file or _UNRESOLVED}"
            + (f", {place.library})" if place.library else ")")
            for place in self._places
        )
        for (event_type, label), values in zip(labels.items(), (functions, lines), strict=True):
            yield from ("", "EVENT_TYPE", f"0 {event_type} {label}", "VALUES", "0 End")
            yield from (f"{value} {text}" for value, text in enumerate(values, 1))


def site_of(function_label: str, line_label: str) -> SiteRow:
    """Return the site that the labels of a function and of a line name. Either may be empty.

    >>> site = site_of("__a_MO..halo [__a_MOD_halo]", "71 (balance.F90, epoch2d)")
    >>> site.function, site.file, site.line, site.library
    ('a::halo', 'balance.F90', 71, 'epoch2d')
    """
    function, line_label = (
        whole[1] if (whole := _SHORTENED.fullmatch(label)) else label
        for label in (function_label, line_label)
    )
    line, file, library = m.groups("") if (m := _LINE.fullmatch(line_label)) else ("0", "", "")
    function, file = ("" if name in _NO_NAMES else name for name in (function, file))
    return SiteRow(demangled(function, file), file, int(line) or None, library)
