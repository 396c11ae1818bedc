from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.analysis.report.chapters import build_chapters
from solvemeter.analysis.report.drawing import save_figure
from solvemeter.analysis.report.page import named_figures, render
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.run.resources import make_folder
from solvemeter.harness.storage.atomic import replacing, require_writable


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
    "--figure-format", type=options.choice("png", "pdf"), default="png", show_default=True
)
@options.force_option
def command(
    files: Sequence[Path],
    output: Path | None,
    splits: Sequence[str],
    folder: Path | None,
    figure_format: str,
    force: bool,
) -> None:
    """Write one self-contained HTML page about runs, datasets and workloads."""
    output = output or Path("report.html")
    options.require_output(output, force, files)
    chapters = build_chapters(files, splits)
    if folder:
        make_folder(folder)
        figures = {
            folder / f"{name}.{figure_format}": figure for name, figure in named_figures(chapters)
        }
        for path in figures:
            require_writable(path, force)
        for path, figure in figures.items():
            save_figure(figure, path)
    with replacing(output) as temporary:
        temporary.write_text(render(chapters), "utf-8", "backslashreplace")
    print(output)
