from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.report.chapters import Request, build_chapters, write_report
from solvemeter.benchmarks.cli import options, printing


@click.command("report")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@options.output_option("[default: report.html]")
@click.option(
    "--by", "splits", multiple=True, metavar="COLUMN", help="Split the distributions. Repeatable."
)
@click.option(
    "--figures", "folder", type=options.PATH, help="Also save each figure in this folder."
)
@click.option(
    "--figure-format",
    type=options.choice(*options.FIGURE_FORMATS),
    default="png",
    show_default=True,
)
@options.figure_width_option
@click.option("--model", type=options.PATH, help="Predict the IPC of bursts with this saved model.")
@options.where_option
@options.tariff_options
@options.force_option
def command(
    files: Sequence[Path],
    output: Path | None,
    splits: Sequence[str],
    folder: Path | None,
    figure_format: str,
    width_inches: float | None,
    model: Path | None,
    where: Where,
    force: bool,
    **rates: float | None,
) -> None:
    """Write one self-contained HTML page about runs, datasets and workloads."""
    output = output or Path("report.html")
    inputs = [*files, *filter(None, [model])]
    claimed = options.claim(output, force, inputs)
    chapters = build_chapters(files, Request(splits, where, Tariff(**rates), model))
    write_report(chapters, claimed, folder, figure_format, width_inches, inputs)
    print(printing.cell(output))
