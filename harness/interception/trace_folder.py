"""The folder through which a trace and its processes speak. native/preload.c is the other side."""

from collections.abc import Mapping
from pathlib import Path

FOLDER_VARIABLE = "SOLVEMETER_TRACE_FOLDER"


def write_events(folder: Path, encodings: Mapping[str, tuple[int, int]]) -> None:
    """For each name, the type and config of a perf event."""
    lines = (f"{kind} {config} {event}\n" for event, (kind, config) in encodings.items())
    (folder / "events").write_text("".join(lines))


def read_events(folder: Path) -> list[str]:
    return (folder / "events").read_text().split()[2::3]


def journal_paths(folder: Path) -> list[Path]:
    return [path for path in folder.glob("process-*") if not path.suffix]


def log_paths(journal: Path) -> list[Path]:
    """One for each of the process's threads, in order."""
    paths = [journal]
    while (path := journal.with_suffix(f".{len(paths) - 1}")).exists():
        paths.append(path)
    return paths[1:]
