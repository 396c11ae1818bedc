"""`solvemeter report`: writing an HTML report."""

from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.report.chapters import Request, build_chapters, write_report
from solvemeter.analysis.traces.span import Selection
from solvemeter.benchmarks.campaign.results import result_files
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.commands.scaling import scaling_option


@click.command("report")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@options.output_option("The HTML file to write.  [default: report.html]")
@click.option(
    "--by",
    "splits",
    multiple=True,
    metavar="COLUMN",
    help="Split the distributions of the jobs by this column of the job table. Repeat the option "
    "for several columns. By default they are split by each of solver, kernel, nodes, size, "
    "placement, precision and tolerance that varies.",
)
@click.option(
    "--figures",
    "folder",
    type=options.PATH,
    metavar="DIR",
    is_eager=True,
    help="Also save each figure as a file in this directory. By default, the figures are only in "
    "the page.",
)
@click.option(
    "--figure-format",
    type=options.choice(*options.FIGURE_FORMATS),
    default="png",
    show_default=True,
    help="The format of the files that --figures saves.",
)
@options.figure_width_option("--figures", "folder")
@click.option(
    "--model",
    type=options.PATH,
    help="Predict the IPC of bursts with this model from train ipc. By default, a model is "
    "trained on the bursts in FILES, if they have hardware counters.",
)
@scaling_option
@options.selection_options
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
    kind: str | None,
    selection: Selection,
    where: Where,
    force: bool,
    **rates: float | None,
) -> None:
    """Write a self-contained HTML report, with findings, figures and tables.

    FILES are runs or datasets in HDF5, including imported traces and scheduler logs. A directory
    stands for the files in it, and a campaign's TOML file or directory for the runs of its jobs.
    The report is one file, and needs no network to be viewed.
    """
    if figure_format != "png" and not folder:
        printing.note("no figure is saved, because --figure-format needs --figures")
    output = output or Path("report.html")
    paths = result_files(files, printing.note)
    inputs = [*(file for file in files if not file.is_dir()), *paths, *filter(None, [model])]
    reserved = options.reserve_output(output, force, inputs)
    request = Request(splits, where, Tariff(**rates), model, kind, selection)
    chapters = build_chapters(paths, request)
    write_report(chapters, reserved, folder, figure_format, width_inches, inputs)
    print(printing.cell(output))
