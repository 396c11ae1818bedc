from pathlib import Path

import click

from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.swf import exporting as swf_export
from solvemeter.analysis.formats.tables import export_tables
from solvemeter.benchmarks.cli import options, printing


@click.command("export")
@click.argument(
    "file_format", type=options.choice("csv", "parquet", "paraver", "swf"), metavar="FORMAT"
)
@click.argument("file", type=options.PATH)
@options.output_option(
    "The file to write; for csv and parquet, a folder gets every table.", required=True
)
@click.option("--table", help="The table for one file.  [default: jobs, or a run's bursts]")
@options.force_option
@options.json_option
def command(
    file_format: str, file: Path, output: Path, table: str | None, force: bool, as_json: bool
) -> None:
    """Write a file's contents for other programs.

    FORMAT is csv, parquet, paraver or swf.
    """
    notes = []
    if file_format == "swf":
        options.require_output(output, force, [file])
        written, notes = [output], swf_export.write(file, output)
    elif file_format == "paraver":
        written = paraver_export.write(file, output, force)
    else:
        options.require_not_input(output, [file])
        written = export_tables(file, output, f".{file_format}", table, force)
    if as_json:
        printing.print_json({"files": written, "notes": notes})
    else:
        printing.print_facts(
            [*(("Note", text) for text in notes), *(("File", str(path)) for path in written)]
        )
