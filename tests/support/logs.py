"""Importing small logs that tests write."""

from importlib import import_module
from pathlib import Path

from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.jobs.dataset import read_jobs, save_dataset


def imported(file_format, source, output="jobs.h5", **options):
    """The job table as read back from disk, and the notes. `source` is text, bytes or a path."""
    if not isinstance(source, Path):
        Path("log").write_bytes(source if isinstance(source, bytes) else source.encode())
        source = Path("log")
    reading = Reading(**options)
    is_room = file_format in ("c6enpls", "swf")
    module = f"{file_format}.importing" if is_room else f"schedulers.{file_format}"
    dataset = import_module(f"solvemeter.analysis.formats.{module}").read([source], reading)
    reading.count_skipped()
    save_dataset(Path(output), dataset)
    return read_jobs([Path(output)]), dataset.notes
