"""Finding the result files of a campaign's jobs, from its TOML file or from its directory."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from solvemeter.analysis.traces.identity import JOB_SETTINGS, job_settings
from solvemeter.benchmarks.campaign.attempt import RESULT, SESSION, Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.journal import Journal
from solvemeter.errors import InputError


def result_files(paths: Sequence[Path], note: Callable[[str], None]) -> list[Path]:
    """Replace each campaign among the paths by the results of its jobs, and drop repeated files.

    Any other directory is replaced by its .h5 files. `note` is told of jobs that have no result.
    Raise `InputError` for a campaign or a directory that has none at all.
    """
    files: list[Path] = []
    for path in paths:
        if path.suffix == ".toml" and not path.is_dir():
            store_missing_settings(campaign := Campaign(path))
            attempts = (campaign.journal.attempts.get(job.name) for job in campaign.jobs)
            found = _results_of(path, list(filter(None, attempts)), note)
        elif (path / "journal.jsonl").exists():
            found = _results_of(path, list(Journal(path).attempts.values()), note)
        else:
            found = sorted(path.glob("*.h5")) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} has no result files yet")
        files += found
    return list({file.resolve(): file for file in files}.values())


def store_missing_settings(campaign: Campaign) -> None:
    """Write each submitted job's settings beside its result, unless they are there already."""
    for job in campaign.jobs:
        attempt = campaign.journal.attempts.get(job.name)
        if attempt and not (attempt.folder / JOB_SETTINGS).exists():
            with suppress(OSError):
                attempt.write_settings(job.specification)


def _file_with_bursts(folder: Path) -> Path:
    """Return a job's trace if it has one, or else its `Session`'s file, or else its result."""
    is_traced = job_settings(folder / RESULT).get("recording") == "trace"
    return folder / (SESSION if (folder / SESSION).exists() and not is_traced else RESULT)


def _results_of(path: Path, attempts: Sequence[Attempt], note: Callable[[str], None]) -> list[Path]:
    files = [file for each in attempts if (file := _file_with_bursts(each.folder)).exists()]
    if files and (missing := len(attempts) - len(files)):
        remedy = "campaign collect recovers those of killed jobs"
        note(f"{missing:,} of the submitted jobs of {path} have no result file; {remedy}")
    return files
