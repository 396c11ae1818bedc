"""Printing tables, numbers, notes and JSON to the terminal.

Text that comes from users or their files is never interpreted as markup or as control codes.
"""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from solvemeter.analysis.formatting import is_setting, printable, setting_text
from solvemeter.errors import JOB_FAILED

#: The text that is shown for an unknown value.
MISSING = "-"
_UNLIMITED_WIDTH = 10_000


def console(stderr: bool = False) -> Console:
    """Return a Rich console for standard output or error, which wraps lines only on a terminal."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _UNLIMITED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def note(text: str) -> None:
    """Print a remark for the user to standard error, prefixed with "note:"."""
    print(f"note: {printable(text)}", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    """Print a value as strict JSON, in which NaN and infinity become null."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict | Struct):
            items = value if isinstance(value, dict) else asdict(value)
            return {key: strict(item) for key, item in items.items()}
        if isinstance(value, list | tuple):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    if isinstance(document, list):  # One row per line is shorter, and many times quicker.
        rows = (json.dumps(strict(row), default=str) for row in document)
        print("[", ",\n".join(rows), "]", sep="\n", flush=True)
    else:
        print(json.dumps(strict(document), indent=2, default=str), flush=True)


def fail(message: str) -> int:
    """Print why a job failed to standard error, and return the exit code for a failed job."""
    print(f"solvemeter: {printable(message)}", file=sys.stderr, flush=True)
    return JOB_FAILED


def print_table(
    headings: Sequence[str],
    rows: Iterable[Iterable[Any]],
    text_columns: int = 1,
    stderr: bool = False,
) -> None:
    """Print a table with rounded numbers, wrapping its cells to fit the terminal.

    A cell is text, a number or None. The first `text_columns` columns are aligned left, and the
    others right.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        side: Any = "left" if index < text_columns else "right"
        table.add_column(printable(heading), justify=side, overflow="fold")
    for row in rows:
        table.add_row(*(printable(each) if isinstance(each, str) else number(each) for each in row))
    console(stderr).print(table)


def print_section(
    headings: Sequence[str], rows: Iterable[Iterable[Any]], footnote: str, stderr: bool
) -> None:
    """Print a blank line, then a table, then its footnote if that is not empty."""
    console(stderr).print()
    print_table(headings, rows, stderr=stderr)
    if footnote:
        console(stderr).print(printable(footnote, keep="\n"))


def print_plain_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table with one line for each row, however wide. This is fast for long listings.

    The headings are taken as a job table's column names, so that settings are not rounded.
    """
    lines = [[printable(heading) for heading in headings]]
    lines += [list(map(cell_of_column, headings, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    is_text = [any(isinstance(row[index], str) for row in rows) for index in range(len(headings))]
    sides = ("<" if text else ">" for text in is_text)
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    print(*(form.format(*line).rstrip() for line in lines), sep="\n")


def cell(value: Any) -> str:
    """Format any value for a table cell, rounding a float and escaping control characters."""
    if isinstance(value, float):
        return f"{value:.0f}" if 999 < abs(value) < 1e15 else f"{value:.4g}"
    return MISSING if value is None else printable(str(value))


def cell_of_column(column: str, value: Any) -> str:
    """Format a value of a job table's column. A measurement is rounded, but a setting never is."""
    return cell(setting_text(value) if isinstance(value, float) and is_setting(column) else value)


def print_csv(text: str) -> None:
    """Print CSV text, with control characters escaped only if standard output is a terminal."""
    sys.stdout.write(printable(text, keep="\n") if sys.stdout.isatty() else text)


def print_facts(facts: Iterable[tuple[str, str]], stderr: bool = False) -> None:
    """Print pairs of a label and a text in two aligned columns."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for fact in facts:
        table.add_row(*map(printable, fact))
    output = console(stderr)
    with output.capture() as captured:
        output.print(table)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n", file=output.file, flush=True)


def progress_bar() -> Progress:
    """Return a progress bar on standard error, which is shown only if that is a terminal.

    It is redrawn only on request, and disappears when it stops.
    """
    label, is_hidden = TextColumn("{task.description:<10}", markup=False), not sys.stderr.isatty()
    columns, stderr = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()), console(True)
    return Progress(*columns, console=stderr, auto_refresh=False, transient=True, disable=is_hidden)


def number(value: float | None, unit: str = "") -> str:
    """Format a number with three significant digits, or as a whole number from 1,000 on.

    >>> number(0.012345, "s"), number(12345.6), number(None)
    ('0.0123 s', '12,346', '-')
    """
    if value is None or math.isnan(value):
        return MISSING
    return f"{value:{',.0f' if 999 < abs(value) < 1e15 else '.3g'}} {unit}".rstrip()


def describe_network(latency: float | None, bandwidth: float | None) -> str:
    """Describe a network by its latency in seconds and its bandwidth in bytes per second.

    >>> describe_network(1.5e-6, None)
    'latency 1.5 µs, bandwidth unknown'
    """
    latency_text = "unknown" if latency is None else number(latency * 1e6, "µs")
    bandwidth_text = "unknown" if bandwidth is None else number(bandwidth / 1e9, "GB/s")
    return f"latency {latency_text}, bandwidth {bandwidth_text}"


def percent(fraction: float | None) -> str:
    """Format a fraction as a whole percentage, or as "-" if it is None."""
    return MISSING if fraction is None else f"{fraction:.0%}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun in the singular or plural, such as "1 job" or "2,000 jobs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
