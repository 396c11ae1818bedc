"""Importing small logs that tests write."""

from pathlib import Path

from solvemeter.analysis.formats.conversion import import_files
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.jobs.dataset import read_jobs


def imported(file_format, source, output="jobs.h5", **options):
    """The job table as read back from disk, and the notes. `source` is text, bytes or a path."""
    if not isinstance(source, Path):
        Path("log").write_bytes(source if isinstance(source, bytes) else source.encode())
        source = Path("log")
    import_files(file_format, [source], Path(output), reading := Reading(**options))
    return read_jobs([Path(output)]), reading.notes
