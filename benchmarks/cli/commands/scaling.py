"""`solvemeter scaling`: printing POP's scaling table."""

from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.traces import scaling_table
from solvemeter.analysis.traces.scaling import KINDS, Series
from solvemeter.analysis.traces.span import Selection
from solvemeter.analysis.traces.studies import (
    group_runs,
    notes_on_left_out,
    read_runs,
    why_no_study,
)
from solvemeter.benchmarks.campaign.results import result_files
from solvemeter.benchmarks.cli import options, printing
from solvemeter.errors import InputError

scaling_option = click.option(
    "--scaling",
    "kind",
    type=options.choice(*KINDS),
    help="How the problem grows: not at all (strong), with the cores (weak), or with the ranks "
    "whatever their threads (weak-per-rank). Runs are then compared even if their arguments "
    "differ. By default, runs with the same arguments get the figures of each kind.",
)


@click.command("scaling")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@scaling_option
@options.selection_options
@options.where_option
@options.json_option
def command(
    files: Sequence[Path], kind: str | None, selection: Selection, where: Where, as_json: bool
) -> None:
    """Print POP's scaling table of a program that ran on several numbers of ranks or threads.

    FILES are traces or solves, directories of them, or a campaign's TOML file, directory or
    dataset. Each program and problem among them gets its own table.
    """
    runs, reasons = read_runs(result_files(files, printing.note), selection, where)
    if not (studies := group_runs(runs, kind, selection)):
        raise InputError(why_no_study(runs, reasons))
    compared = {run.name for series in studies for run in series.runs}
    reasons += [
        f"{run.name} has no like run on another number of cores"
        for run in runs
        if run.name not in compared
    ]
    # This measures every run, so that a bad file stops the command before it prints anything.
    documents = [scaling_table.document(series) for series in studies]
    if as_json:
        printing.print_json({"studies": documents, "left_out": reasons})
        return
    for number, series in enumerate(studies):
        print(end="\n" * bool(number))
        _print_table(series)
    for note in notes_on_left_out(reasons):
        printing.note(note)


def _print_table(series: Series) -> None:
    console = printing.console()
    console.print(printing.cell(f"Scaling of {series.title}"), style="bold")
    cells = [
        [
            "  " * row.depth + row.title,
            *(
                printing.percent(v if v == v else None) if row.is_fraction else v
                for v in row.values
            ),
        ]
        for row in scaling_table.rows(series)
    ]
    printing.print_section(scaling_table.headings(series), cells, "", stderr=False)
    console.print()
    remarks = [("Finding", scaling_table.finding(series)), ("Key", scaling_table.caption(series))]
    remarks += [("Note", note) for note in scaling_table.notes(series)]
    printing.print_facts((label, text) for label, text in remarks if text)
