"""`solvemeter export`: converting a run or a dataset for other programs."""

from pathlib import Path

import click

from solvemeter.analysis.formats.conversion import EXPORTS, export_file
from solvemeter.benchmarks.cli import options, printing


@click.command("export")
@click.argument("file_format", type=options.choice(*EXPORTS), metavar="FORMAT")
@click.argument("file", type=options.PATH)
@options.output_option(
    "The file to write. For csv and parquet, a name without that suffix is a directory, which "
    "gets a file for every table.",
    required=True,
)
@click.option(
    "--table",
    metavar="NAME",
    help="The table to write, for csv and parquet. For a single output file, the default is "
    "bursts if FILE is a run that has bursts, and otherwise jobs.",
)
@click.option(
    "--max-nodes",
    type=click.IntRange(1),
    metavar="N",
    help="The machine's number of nodes, for the header of an SWF file. The default is a lower "
    "bound: the most that the jobs are seen to use.",
)
@click.option(
    "--max-procs",
    type=click.IntRange(1),
    metavar="N",
    help="The machine's number of processors, for the header of an SWF file. The default is a "
    "lower bound: the most that the jobs are seen to use.",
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
    """Convert a run or a dataset to a format that other programs read.

    FILE is the HDF5 file to convert, and FORMAT is one of these:

    \b
    csv, parquet             tables
    paraver, perfetto, otf2  a timeline of bursts, for a trace viewer
    swf                      jobs, in the Standard Workload Format
    """
    sizes = {"MaxNodes": max_nodes, "MaxProcs": max_procs}
    machine = {key: size for key, size in sizes.items() if size}
    written, notes = export_file(file_format, file, output, table, force, machine)
    if as_json:
        printing.print_json({"files": written, "notes": notes})
    else:
        files = [("File", str(path)) for path in written]
        printing.print_facts([("Note", text) for text in notes] + files)
