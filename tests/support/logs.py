"""Importing small logs that tests write."""

from pathlib import Path

from solvemeter.analysis.formats.conversion import import_files
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.jobs.dataset import read_jobs
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.harness.storage.hdf5 import read_account


def imported(file_format, *sources, output="jobs.h5", **options):
    """The job table as read back from disk, and the notes. A source is text, bytes or a path."""
    paths = []
    for number, source in enumerate(sources):
        paths.append(source if isinstance(source, Path) else Path(f"log{number or ''}"))
        if not isinstance(source, Path):
            paths[-1].write_bytes(source if isinstance(source, bytes) else source.encode())
    import_files(file_format, paths, Path(output), reading := ImportContext(**options))
    return read_jobs([Path(output)]), reading.notes


def rows_of(jobs, columns):
    """A column that no job has reads None."""
    return with_columns_present(jobs, *columns.split()).select(columns.split()).rows()


def account():
    """Of the last import: the records read, kept, merged and dropped."""
    told = read_account(Path("jobs.h5"))
    return told.records, told.kept, sum(told.merged.values()), sum(told.dropped.values())
