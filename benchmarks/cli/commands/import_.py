from pathlib import Path

import click

from solvemeter.analysis.formats.conversion import IMPORTS, import_files, inputs_of_import
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.jobs.zones import choose_zone
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.harness.storage.hdf5 import LEAST_DATASET_BYTES


@click.command("import")
@click.argument("file_format", type=options.choice(*IMPORTS), metavar="FORMAT")
@click.argument("sources", type=options.PATH, nargs=-1, required=True)
@options.output_option("The HDF5 file to write.", required=True)
@click.option(
    "--timezone", metavar="NAME", help="The time zone of the log.  [default: this machine's]"
)
@click.option(
    "--date-order", type=options.choice("dmy", "mdy"), help="How to read dates such as 03/04/2024."
)
@click.option("--skip-malformed", is_flag=True, help="Pass over unreadable lines, and count them.")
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
    """Read other programs' files, plain or compressed.

    FORMAT is c6enpls, paraver, counters, pbs, sacct, lsf, netbatch or swf. The format counters
    reads tables of hardware counters, the output of `perf stat -x` and LIKWID's CSV.
    """
    inputs = inputs_of_import(file_format, sources)
    claimed = options.claim(output, force, inputs, LEAST_DATASET_BYTES)
    reading = Reading(choose_zone(timezone), date_order, skip_malformed)
    with claimed.writing() as draft:
        import_files(file_format, sources, draft, reading, application)
    print_file(output, as_json)
