"""`solvemeter import`: converting other programs' files to solvemeter's HDF5 formats."""

from pathlib import Path

import click

from solvemeter.analysis.formats.conversion import IMPORTS, import_files, inputs_of_import
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.jobs.zones import choose_zone
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.harness.storage.hdf5 import MIN_DATASET_BYTES


@click.command("import")
@click.argument("file_format", type=options.choice(*IMPORTS), metavar="FORMAT")
@click.argument("sources", type=options.PATH, nargs=-1, required=True)
@options.output_option("The HDF5 file to write.", required=True)
@click.option(
    "--timezone",
    metavar="NAME",
    help="The time zone of the log's local times, such as Europe/Rome. The default is this "
    "machine's zone.",
)
@click.option(
    "--date-order",
    type=options.choice("dmy", "mdy"),
    help="Whether a date such as 03/04/2024 starts with the day (dmy) or the month (mdy). By "
    "default the order is inferred from the log, and an ambiguous log is refused.",
)
@click.option(
    "--skip-malformed",
    is_flag=True,
    help="Skip and count the lines that cannot be read. By default, the first such line stops the "
    "import.",
)
@options.application_option
@options.force_option
@options.json_option
def command(
    file_format: str,
    sources: tuple[Path, ...],
    output: Path,
    timezone: str | None,
    date_order: str | None,
    skip_malformed: bool,
    application: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Convert other programs' files to a dataset or a run in HDF5.

    SOURCES are files, plain or compressed, or directories of files. FORMAT is one of these:

    \b
    c6enpls   the published dataset of the C6EnPLS study
    paraver   one Extrae trace (.prv), with its .pcf and .row files
    counters  tables of counters, the output of perf stat -x, or LIKWID's CSV
    pbs       the output of qstat -f or qhist, or PBS or Torque accounting logs
    sacct     the output of Slurm's sacct
    lsf       LSF job reports
    netbatch  Intel Netbatch logs in CSV
    swf       one log in the Standard Workload Format
    """
    inputs = inputs_of_import(file_format, sources)
    reserved = options.reserve_output(output, force, inputs, MIN_DATASET_BYTES)
    reading = ImportContext(choose_zone(timezone), date_order, skip_malformed)
    with reserved.writing() as temporary:
        import_files(file_format, sources, temporary, reading, application)
    print_file(output, as_json)
