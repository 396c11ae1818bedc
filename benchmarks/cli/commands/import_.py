from importlib import import_module
from pathlib import Path

import click

from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.text.times import choose_zone
from solvemeter.analysis.jobs.dataset import save_dataset
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import print_file
from solvemeter.solvers.errors import InputError

#: Each has a module in analysis/formats, with `read(paths, reading) -> Dataset`.
_JOB_FORMATS = ("c6enpls", "pbs", "sacct", "lsf", "netbatch", "swf")


@click.command("import")
@click.argument("file_format", type=options.choice(*_JOB_FORMATS, "paraver"), metavar="FORMAT")
@click.argument("sources", type=options.PATH, nargs=-1, required=True)
@options.output_option("The HDF5 file to write.", required=True)
@click.option(
    "--timezone", metavar="NAME", help="Of the log's local times.  [default: this machine's]"
)
@click.option(
    "--date-order", type=options.choice("dmy", "mdy"), help="For dates such as 03/04/2024."
)
@click.option("--skip-malformed", is_flag=True, help="Pass over unreadable lines, and count them.")
@options.force_option
@options.json_option
def command(
    file_format: str,
    sources: tuple[Path, ...],
    output: Path,
    timezone: str | None,
    date_order: str | None,
    skip_malformed: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Read other programs' files, plain or gzipped.

    FORMAT is c6enpls, paraver, pbs, sacct, lsf, netbatch or swf.
    """
    options.require_output(output, force, sources)
    reading = Reading(choose_zone(timezone), date_order, skip_malformed)
    if file_format == "paraver":
        traces = [path for path in sources if path.suffix.lower() not in (".pcf", ".row")]
        if len(traces) != 1:
            raise InputError("give one .prv file; each trace becomes a file of its own")
        import_trace(traces[0], output, reading)
    else:
        if file_format != "c6enpls":
            sources = tuple(file for source in sources for file in _files_in(source))
        is_room = file_format in ("c6enpls", "swf")
        module = f"{file_format}.importing" if is_room else f"schedulers.{file_format}"
        dataset = import_module(f"solvemeter.analysis.formats.{module}").read(sources, reading)
        reading.count_skipped()
        save_dataset(output, dataset)
    print_file(output, as_json)


def _files_in(source: Path) -> list[Path]:
    files = (
        sorted(path for path in source.glob("[!.]*") if path.is_file()) if source.is_dir() else []
    )
    return files or [source]
