"""Files of bursts that have to be imported before the model of IPC can read them."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import h5py

from solvemeter.analysis.formats.counter_formats import likwid, perf_stat_lines, table
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_LINES_TRIED = 1000
_KINDS = {"paraver": "a Paraver trace", "counters": "a text file of counters"}


def require_imported(path: Path, *, reads_traces: bool = False) -> None:
    """Refuse a trace or a text file of counters, and name the command that imports it."""
    importer = _importer_of(path)
    if importer and not (reads_traces and importer == "paraver"):
        raise InputError(
            f"{path} is {_KINDS[importer]}; import it first with solvemeter import {importer}, "
            "and give the file that this writes"
        )


def _importer_of(path: Path) -> str | None:
    """Return the subcommand of `import` that reads the file. Its reader reports any other fault."""
    with suppress(InputError, OSError):
        if not path.is_file() or h5py.is_hdf5(path):
            return None
        for _, line in islice(numbered_lines(path), _LINES_TRIED):
            if line.lstrip().startswith("#Paraver"):
                return "paraver"
            if any(reader.recognises(line) for reader in (likwid, perf_stat_lines, table)):
                return "counters"
    return None
