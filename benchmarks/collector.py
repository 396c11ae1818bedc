"""The collector of energy accounting, which archives the nodes' shares and updates Slurm.

PBS needs no update from here, since its hook sets `resources_used` on each node.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from solvemeter.analysis.formats.schedulers import slurm_comments
from solvemeter.analysis.formats.schedulers.sacct import exit_code_of
from solvemeter.analysis.formats.schedulers.sacct_text import STATUSES
from solvemeter.analysis.jobs.accounting import AccountingDirectory
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.campaign.schedulers.base import Refused, run_command
from solvemeter.errors import InputError
from solvemeter.harness.accounting.directory import writing_into
from solvemeter.harness.storage.hdf5 import storable
from solvemeter.locks import holding_lock

_TIMEOUT_SECONDS, _IDS_PER_CALL = 60, 1000
# While Slurm cannot be updated, a job's published files are kept this long for further attempts.
_RETRY_SECONDS = 86400
_COMMENTS = "AdminComment", "Comment"


@dataclass
class Collection:
    """The outcome of one pass of the collector.

    `jobs` counts the jobs that had new shares, and `commented` those whose comments were written.
    """

    jobs: int = 0
    commented: int = 0
    problems: list[str] = field(default_factory=list)


@dataclass
class _SlurmJob:
    """A job as Slurm has it. `shown_id` is its id, or its array's id and its index, as in 7_3.

    `row` has columns of the job table. `comments` has a text for each of `_COMMENTS`, or is None if
    Slurm has no database. Without one, nothing can be written about a job that has ended.
    """

    shown_id: str
    row: Row
    comments: Sequence[str] | None


def collect(path: Path, with_comments: bool) -> Collection:
    """Archive what the nodes have published in an accounting directory, and update Slurm.

    Each Slurm job that has ended gets its status from Slurm. `with_comments` also writes its energy
    into its comments. Raise `InputError` if the directory is unsafe or another collector has it.
    """
    busy = InputError(f"another collector is working on {path}")
    with writing_into(path), holding_lock(path / ".collector.lock", busy):
        directory = AccountingDirectory(path)
        jobs = directory.changed_jobs()
        outcome, last_runs = Collection(len(jobs)), {job["job_id"]: job for job in jobs}
        of_slurm = (job for job in last_runs.values() if job["source"] == "slurm")
        waiting = {job["job_id"] for job in of_slurm if job["status"] != "running"}
        try:
            _update_slurm(directory, waiting, with_comments, outcome)
        except (Refused, InputError) as error:
            outcome.problems.append(str(error))
        directory.archive()
        for file, job_ids in directory.finished_files.items():
            with suppress(FileNotFoundError):
                is_old = file.stat().st_mtime < time.time() - _RETRY_SECONDS
                if is_old or job_ids.isdisjoint(waiting):
                    file.unlink()
    return outcome


def _update_slurm(
    directory: AccountingDirectory, waiting: set[str], with_comments: bool, outcome: Collection
) -> None:
    """Take the status of the `waiting` jobs from Slurm, and write their energy into its database.

    Each job that needs no further attempt is removed from `waiting`.
    """
    if not waiting:
        return
    try:
        records = dict(_jobs_in_database(sorted(waiting)))
    except Refused as error:
        if "accounting storage is disabled" not in str(error):
            raise
        records = dict(_jobs_in_controller())
        waiting.intersection_update(records)  # The controller has forgotten the others.
    # Slurm may not yet have finished with a job whose nodes have.
    over = {i: job for i, job in records.items() if i in waiting and job.row["status"] != "running"}
    directory.amend_last_runs([job.row for job in over.values()])
    amended = {job["job_id"]: job for job in directory.changed_jobs()}
    for job_id, job in over.items():
        recorded = amended[job_id]
        try:
            if with_comments and recorded["energy_joules"] and recorded["status"] != "requeued":
                outcome.commented += _write_comments(job, slurm_comments.comment_for(recorded))
            waiting.remove(job_id)
        except (Refused, InputError) as error:
            if str(error) not in outcome.problems:
                outcome.problems.append(str(error))


def _write_comments(job: _SlurmJob, text: str) -> bool:
    """Put `text` into each comment of a job that has no other text, and return whether any changed.

    A comment of the user's or the site's is left as it is. sacctmgr would change its case and its
    quotes, and it is not text that root should pass to a command.
    """
    settings = [
        f"{name}={text}"
        for name, old in zip(_COMMENTS, job.comments or (), strict=False)
        if old != text and (not old or old.lower().startswith(slurm_comments.PREFIX))
    ]
    if settings:
        command = ["sacctmgr", "-i", "modify", "job", "where", f"JobID={job.shown_id}", "set"]
        run_command([*command, *settings], _TIMEOUT_SECONDS)
    return bool(settings)


def _jobs_in_database(job_ids: Sequence[str]) -> Iterator[tuple[str, _SlurmJob]]:
    """Yield the id and the last run of each of these jobs that Slurm's database has."""
    names = "JobIDRaw", "JobID", "State", "ExitCode", "NNodes", "JobName", *_COMMENTS
    end = f"|{secrets.token_hex(8)}|"  # No user can have put this delimiter into a comment.
    command = ["sacct", "-a", "-n", "-X", "-p", f"--delimiter={end}", "-o", ",".join(names), "-j"]
    for first in range(0, len(job_ids), _IDS_PER_CALL):
        ids = ",".join(job_ids[first : first + _IDS_PER_CALL])
        listing = run_command([*command, ids], _TIMEOUT_SECONDS)
        values = (value.strip() for value in listing.split(end)[:-1])
        for job_id, shown_id, *fields in zip(*[values] * len(names), strict=True):
            yield job_id, _SlurmJob(shown_id, _row(job_id, *fields[:4]), fields[4:])


def _jobs_in_controller() -> Iterator[tuple[str, _SlurmJob]]:
    """Yield the id and record of each job that the controller still has in memory."""
    columns = "JobID:|,JobArrayID:|,State:|,exit_code:|,NumNodes:"
    listing = run_command(["squeue", "-h", "-a", "-t", "all", "-O", columns], _TIMEOUT_SECONDS)
    for line in listing.splitlines():
        job_id, shown_id, state, code, nodes = line.split("|")
        exit_code = f"{int(code) >> 8 & 0xFF}:{int(code) & 0x7F}"  # See wait(2).
        yield job_id, _SlurmJob(shown_id, _row(job_id, state, exit_code, nodes, ""), None)


def _row(job_id: str, state: str, exit_code: str, nodes: str, name: str) -> Row:
    """Convert what Slurm prints of a job that has run. If it is queued, it was requeued."""
    status = STATUSES.get(state.lower().partition(" ")[0], "unknown")
    if status == "queued":
        return {"job_id": job_id, "status": "requeued"}
    row = {"job_id": job_id, "status": status, "exit_code": exit_code_of(exit_code)}
    return row | {
        "nodes": int(nodes) if nodes.isdecimal() else None,
        "name": storable(name) or None,
    }
