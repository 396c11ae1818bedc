"""Which chapters some files get."""

import re
from collections.abc import Sequence
from pathlib import Path

from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.analysis.jobs.history import resolve_column
from solvemeter.analysis.loading import load
from solvemeter.analysis.report.jobs_chapter import COLUMNS, jobs_chapter
from solvemeter.analysis.report.page import Chapter
from solvemeter.analysis.report.run_chapter import run_chapter
from solvemeter.analysis.report.workload_chapter import workload_chapter
from solvemeter.harness.storage.hdf5 import is_dataset

MOST_RUN_CHAPTERS = 12
_LEAST_RUNS_FOR_STATISTICS = 4
_LOGS = ("pbs", "sacct", "lsf", "netbatch", "swf")


def build_chapters(paths: Sequence[Path], splits: Sequence[str]) -> list[Chapter]:
    """Each dataset has its own. Several runs are also taken together."""
    datasets = [path for path in paths if is_dataset(path)]
    runs = [path for path in paths if path not in datasets]
    chapters = []
    for path in datasets:
        data = load(path, ["swf_header"])
        about = data.attributes["about"]
        chapters.append(_of_jobs(f"{path.name}: {about['source']}", [path], about["notes"], splits))
        if about["source"] in _LOGS:
            header = str(data.tables["swf_header"].rows()) if data.tables else ""
            size = re.search(r"MaxProcs: *(\d+)", header)
            chapters.append(
                workload_chapter(path, about["time_zone"], int(size[1]) if size else None)
            )
    if len(runs) >= _LEAST_RUNS_FOR_STATISTICS:
        notes = [f"only the first {MOST_RUN_CHAPTERS} runs have a chapter each"] * bool(
            runs[MOST_RUN_CHAPTERS:]
        )
        chapters.append(_of_jobs(f"{len(runs)} runs", runs, notes, splits))
    return chapters + [run_chapter(path) for path in runs[:MOST_RUN_CHAPTERS]]


def _of_jobs(
    title: str, paths: Sequence[Path], notes: Sequence[str], splits: Sequence[str]
) -> Chapter:
    present = (
        list(dict.fromkeys(name for path in paths for name in job_columns(path))) if splits else []
    )
    splits = [resolve_column(name, present) for name in splits]
    return jobs_chapter(
        title, read_jobs(paths, list(dict.fromkeys([*COLUMNS, *splits]))), notes, splits
    )
