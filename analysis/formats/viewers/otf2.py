"""Export of a run as an OTF2 archive, with regions for spans and metrics for counters and power.

An archive consists of an anchor file NAME.otf2, a definitions file NAME.def, and a directory NAME
with the events.
"""

import re
import shutil
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from solvemeter.analysis.formats.viewers.otf2_process import run_in_child_process
from solvemeter.analysis.formats.viewers.spans import RunTimeline
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import (
    make_folder,
    naming_failure,
    require_free,
    require_not_input,
    reserving,
)

_SUFFIX = ".otf2"
_LOCAL_FILE = re.compile(r"\d+\.(evt|def)")


def write(run: RunTimeline, output: Path, force: bool, source: Path) -> list[Path]:
    """Write a run's timeline as an OTF2 archive, and return the paths written.

    `output` is the archive's anchor file, NAME.otf2, or a directory in which to create traces.otf2.
    `force` allows an existing archive to be replaced, but the run's own file, `source`, is never
    overwritten.
    """
    if not find_spec("otf2"):
        raise InputError("export otf2 needs OTF2's Python bindings; run: pip install otf2")
    if output.suffix != _SUFFIX:
        make_folder(output)
        output = output / f"traces{_SUFFIX}"
    paths = anchor, definitions, events = output, output.with_suffix(".def"), output.with_suffix("")
    # The directory of an earlier archive is deleted with its contents, so check those too.
    for path in (*paths, *events.glob("*")):
        require_not_input(path, [source])
    with reserving(anchor, force), reserving(definitions, force), naming_failure(anchor):
        _require_free(paths, force)
        with tempfile.TemporaryDirectory(prefix=".solvemeter-", dir=anchor.parent) as folder:
            run_in_child_process(partial(_write_archive, run, folder, anchor.stem))
            _require_free(paths, force)
            anchor.unlink(missing_ok=True)
            shutil.rmtree(events, ignore_errors=True)
            for path in reversed(paths):
                Path(folder, path.name).replace(path)
    return list(paths)


def _write_archive(run: RunTimeline, folder: str, name: str) -> None:
    from solvemeter.analysis.formats.viewers.otf2_writer import write_archive  # It loads OTF2.

    write_archive(run, folder, name)


def _require_free(paths: tuple[Path, Path, Path], force: bool) -> None:
    """Raise an error if a path of the OTF2 archive exists and may not be replaced.

    Even with `force`, a directory is replaced only if it contains nothing but OTF2's own files.
    """
    *files, events = paths
    for path in files:
        require_free(path, force)
    if events.exists() and not (force and _holds_only_events(events)):
        raise InputError(f"{events} exists, and the archive needs that name; choose another")


def _holds_only_events(folder: Path) -> bool:
    return folder.is_dir() and all(_LOCAL_FILE.fullmatch(path.name) for path in folder.iterdir())
