"""`solvemeter table`: the medians of each configuration, for people, papers or programs."""

from collections.abc import Sequence
from pathlib import Path

import click
import polars as pl

from solvemeter.analysis.comparison.configurations import configurations_in
from solvemeter.analysis.comparison.metrics import FROM_SOLVE_ENERGY, Tariff
from solvemeter.analysis.comparison.summary import Summary, resolve_metrics
from solvemeter.analysis.formats.markup import as_latex, as_markdown
from solvemeter.analysis.formats.tables import as_safe_csv
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.cli import options, printing


@click.command("table")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option(
    "--format",
    "form",
    type=options.choice("table", "markdown", "latex", "csv", "json"),
    default="table",
    show_default=True,
    help="The format of the output. The LaTeX table needs the booktabs package.",
)
@click.option(
    "--metric",
    "names",
    multiple=True,
    metavar="COLUMN",
    help="Show this numeric column of the job table, such as recover_seconds. Repeat the option "
    "for several. The default is the time, Gflop/s, energy, Gflop/s per watt and energy-delay "
    "product.",
)
@options.where_option
@options.tariff_options
@options.json_option
def command(
    files: Sequence[Path],
    form: str,
    names: Sequence[str],
    where: Where,
    as_json: bool,
    **rates: float | None,
) -> None:
    """Print each configuration's number of jobs, and its medians with 95% intervals.

    FILES are datasets or runs. A configuration is a set of jobs that agree in every setting, and
    has one row.
    """
    form, columns = "json" if as_json else form, resolve_metrics(names, files)
    groups = configurations_in(files, where, Tariff(**rates), columns)
    summaries = [Summary.of(group, columns) for group in groups]
    for text in dict.fromkeys(note for group in groups for note in group.notes):
        printing.note(text)
    shown = {metric.column for summary in summaries for metric in summary.metrics}
    for column in (column for column in columns if column not in shown):
        instead = f"; job_{column} has it for the whole job" if column in FROM_SOLVE_ENERGY else ""
        printing.note(f"none of these jobs has {column}{instead}")
    if form in ("json", "csv"):
        _print_rows([row for summary in summaries for row in summary.as_records()], form)
    else:
        for summary in summaries:
            _print_summary(summary, form)


def _print_rows(rows: list[Row], form: str) -> None:
    if form == "json":
        printing.print_json(rows)
    else:
        printing.print_csv(as_safe_csv(pl.from_dicts(rows, infer_schema_length=None)).write_csv())


def _print_summary(summary: Summary, form: str) -> None:
    headings, rows = summary.for_display()
    caption = printing.cell(f"{summary.caption} {summary.method}".strip())
    cells = [[printing.cell(value) for value in row] for row in rows]
    if form == "table":
        printing.print_table(headings, cells, len(summary.configurations.swept))
        print(caption)
    else:
        as_markup = as_latex if form == "latex" else as_markdown
        print(as_markup(list(map(printing.cell, headings)), cells, caption), end="\n\n")
