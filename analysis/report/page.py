"""The structure of a report, and its rendering as one HTML file."""

import base64
import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from solvemeter.analysis.formatting import printable
from solvemeter.analysis.report.export import for_a_phone
from solvemeter.analysis.report.fonts import missing_characters, with_printable_text
from solvemeter.version import exact_version


@dataclass(frozen=True)
class Block:
    """A section of a report: a title, with an optional caption (`text`), table and figure.

    `timeline` is the data of a zoomable timeline, which replaces the figure in a browser that runs
    scripts. Each line of `finding` becomes a paragraph at the top of the chapter. The sections
    with `is_opening` must be the chapter's first, and stand above its list of contents.
    """

    title: str
    text: str = ""
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    figure: Figure | None = None
    timeline: dict[str, Any] | None = None
    finding: str = ""
    is_opening: bool = False


@dataclass(frozen=True)
class Share:
    """A fraction in a table, which is shown as a percentage with a bar."""

    fraction: float

    def __str__(self) -> str:
        return f"{self.fraction:.1%}"


class Wrapping(str):
    """A text in a table that may break anywhere, however short it is, such as a function's name."""


@dataclass(frozen=True)
class Rounded:
    """A number in a table, which is shown with as many decimals as its neighbours."""

    value: float
    decimals: int

    def __str__(self) -> str:
        return f"{self.value:,.{self.decimals}f}"


def aligned(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Round the floats in each column of a table alike, to four digits of the largest."""

    def rounded(column: Sequence[Any]) -> list[Any]:
        largest = max((value for value in column if isinstance(value, float)), default=0)
        decimals = min(max(3 - math.floor(math.log10(largest)), 0), 6) if largest > 0 else 0
        return [Rounded(each, decimals) if isinstance(each, float) else each for each in column]

    return list(map(list, zip(*map(rounded, zip(*rows, strict=True)), strict=True)))


@dataclass(frozen=True)
class Chapter:
    """A chapter of a report: its title, its notes on the data, and its sections."""

    title: str
    notes: Sequence[str] = ()
    blocks: list[Block] = field(default_factory=list)


def named_figures(chapters: Sequence[Chapter]) -> Iterator[tuple[str, Figure]]:
    """Yield each figure of a report with a file name for it, such as "01-timeline"."""
    blocks = (block for chapter in chapters for block in chapter.blocks)
    drawn = ((block.title, block.figure) for block in blocks if block.figure)
    for number, (title, figure) in enumerate(drawn, 1):
        yield f"{number:02d}-{re.sub('[^a-z0-9]+', '-', title.lower()).strip('-')}", figure


def render(chapters: Sequence[Chapter]) -> str:
    """Return the chapters as one self-contained HTML page."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cell=_cell, image=_image, for_a_phone=for_a_phone)
    environment.tests["share"] = lambda value: isinstance(value, Share)
    environment.tests["wrapping"] = lambda text: isinstance(text, Wrapping) or len(text) >= 45
    template, script = (
        Path(__file__).with_name(name).read_text("utf-8") for name in ("page.html", "timeline.js")
    )
    has_timeline = any(block.timeline for chapter in chapters for block in chapter.blocks)
    script = script if has_timeline else ""
    return environment.from_string(template).render(
        chapters=chapters, script=script, version=exact_version()
    )


def _cell(value: Any) -> str:
    """Format a value as the unescaped text of a table's cell, with "n/a" for None and NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and value >= 10_000:
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.2f}" if 0.1 <= abs(value) < 1e9 else f"{value:.3g}"
    return printable(str(value))


def _image(figure: Figure) -> str:
    """Render a figure as a data URL: a PNG, or an SVG if its text needs the browser's fonts."""
    image = io.BytesIO()
    if missing_characters(figure):
        media_type = "image/svg+xml"
        with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
            # The glyphs are only measured here, and a placeholder is about as wide.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            with_printable_text(figure).savefig(image, format="svg", metadata={"Date": None})
    else:
        media_type = "image/png"
        figure.savefig(image, format="png", metadata={"Software": None})
    return f"data:{media_type};base64,{base64.b64encode(image.getvalue()).decode()}"
