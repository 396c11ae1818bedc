from pathlib import Path

import click

from solvemeter.analysis.formats.conversion import EXPORTS, export_file
from solvemeter.benchmarks.cli import options, printing


@click.command("export")
@click.argument("file_format", type=options.choice(*EXPORTS), metavar="FORMAT")
@click.argument("file", type=options.PATH)
@options.output_option(
    "The file to write; for csv and parquet, a folder gets every table.", required=True
)
@click.option("--table", help="The table for one file.  [default: jobs, or a run's bursts]")
@click.option(
    "--max-nodes",
    type=click.IntRange(1),
    metavar="N",
    help="The machine's node count, for SWF's header.",
)
@click.option(
    "--max-procs",
    type=click.IntRange(1),
    metavar="N",
    help="The machine's processor count, for SWF's header.",
)
@options.force_option
@options.json_option
def command(
    file_format: str,
    file: Path,
    output: Path,
    table: str | None,
    max_nodes: int | None,
    max_procs: int | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a file's contents for other programs.

    FORMAT is csv, parquet, paraver, perfetto, otf2 or swf.
    """
    sizes = {"MaxNodes": max_nodes, "MaxProcs": max_procs}
    machine = {key: size for key, size in sizes.items() if size}
    written, notes = export_file(file_format, file, output, table, force, machine)
    if as_json:
        printing.print_json({"files": written, "notes": notes})
    else:
        files = [("File", str(path)) for path in written]
        printing.print_facts([("Note", text) for text in notes] + files)
