"""The journal of a campaign's submissions. docs/reference/formats.md describes its format."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from solvemeter.benchmarks.campaign.attempt import Attempt
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import HALFWAY, SPREAD
from solvemeter.harness.storage.output import make_folder, naming_failure
from solvemeter.locks import holding_lock

FORMAT_VERSION = 1


class Busy(InputError):
    """The error that is raised when another process holds the lock on a campaign's journal."""


class Journal:
    """An append-only file of a campaign's events, and the state that results from replaying them.

    `attempts` maps each job's name to its latest attempt. `last_job` and `scheduler` are the job
    and the scheduler of the latest submission.

    `implied_moment` is the value of `fault_moment` that the campaign's job names omit. It is fixed
    when the campaign begins, so that a name always means the same job.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / "journal.jsonl"
        self.attempts: dict[str, Attempt] = {}
        self.last_job: str | None = None
        self.scheduler: str | None = None
        self.implied_moment = SPREAD
        self._token = hashlib.sha256(os.fsencode(folder)).hexdigest()[:6]
        self._replay()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the journal, reread it, and allow writing to it within the block.

        Raise `Busy` if another process holds the lock.
        """
        make_folder(self.folder)
        busy = Busy(f"another submitter is running the campaign in {self.folder}")
        with holding_lock(self.folder / "lock", busy):
            self._replay()
            with self._path.open("ab", buffering=0) as self._file:
                if self._file.tell():  # A crash may have left the last line unfinished.
                    self._append("\n")
                moment = self.implied_moment
                self._record(event="open", format_version=FORMAT_VERSION, fault_moment=moment)
                yield

    def next_attempt(self, job_name: str) -> Attempt:
        """Return the attempt that a job's next submission would be, without recording it."""
        number = self.attempts[job_name].number + 1 if job_name in self.attempts else 1
        label = f"{job_name}-{self._token}-{number}"
        return Attempt(job_name, number, label, self._folder_of(job_name, number), time.time())

    def begin(self, attempt: Attempt, scheduler: str, awaited: Attempt | None) -> Attempt:
        """Record that an attempt is about to be submitted, and return the journal's copy of it.

        If a crash interrupts the submission, this record makes the next submitter look for the job
        in the queue instead of submitting it again. `awaited` is the attempt that must end first.
        """
        job = attempt.job_name
        facts: dict[str, object] = {"number": attempt.number, "label": attempt.label}
        facts["scheduler"] = scheduler
        facts["after"] = awaited.job_name if awaited else self.last_job
        facts["awaits"] = awaited.label if awaited else None
        self._record(event="submitting", job=job, time=time.time(), **facts)
        return self.attempts[job]

    def accept(self, attempt: Attempt, scheduler_id: str) -> None:
        """Record that the scheduler has accepted an attempt, and under which job id."""
        self._record(event="submitted", job=attempt.job_name, id=scheduler_id)

    def close(self, attempt: Attempt, status: str) -> None:
        """Record the final status of an attempt.

        The status "planned" means that the attempt never reached the queue, or was dropped from it
        before it ran.
        """
        self._record(event="ended", job=attempt.job_name, status=status)

    def _record(self, **event: Any) -> None:
        self._append(json.dumps(event) + "\n")
        self._apply(event)

    def _append(self, text: str) -> None:
        rest = text.encode()
        with naming_failure(self._path):
            while rest:
                rest = rest[self._file.write(rest) :]
            os.fsync(self._file.fileno())

    def _replay(self) -> None:
        """Rebuild the state from the journal's file, and raise `InputError` if it is damaged."""
        self.attempts.clear()
        # List the directories first: a running submitter records an attempt, then its directory.
        begun = {folder.parent.name for folder in self.folder.glob("jobs/*/1")}
        text = self._path.read_text(errors="replace") if self._path.exists() else ""
        lines, is_open = text.split("\n"), False
        for number, line in enumerate(lines, 1):
            if not line.strip() or _is_cut_by_crash(line, lines[number : number + 1]):
                continue
            try:
                event = json.loads(line)
                is_open |= event["event"] == "open"
                if not is_open:
                    raise ValueError
                self._apply(event)
            except InputError:
                raise
            except (ValueError, KeyError, TypeError, RecursionError):
                raise self._damage_error(f"line {number} is not a valid event") from None
        if unknown := begun - self.attempts.keys():
            raise self._damage_error(f"it lacks the job {min(unknown)}, which has a directory")

    def _damage_error(self, symptom: str) -> InputError:
        remedy = f"restore a copy, or move {self.folder} away to begin again"
        return InputError(f"{self._path} is damaged: {symptom}; {remedy}")

    def _apply(self, event: dict[str, Any]) -> None:
        job = event.get("job", "") if isinstance(event, dict) else ""
        if event["event"] == "open" and event["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self._path} is from a newer solvemeter; upgrade to use it")
        if event["event"] == "open":
            self.implied_moment = event.get("fault_moment", HALFWAY)
        elif event["event"] == "submitting":
            folder, self.scheduler = self._folder_of(job, event["number"]), event["scheduler"]
            self.attempts.pop(job, None)  # So that the attempts stay in the order of submission.
            self.attempts[job] = Attempt(
                job, event["number"], event["label"], folder, event["time"], event["after"]
            )
            self.attempts[job].awaited = event.get("awaits")
        elif event["event"] == "submitted":
            self.attempts[job].scheduler_id, self.last_job = event["id"], job
        elif event["event"] == "ended":
            self.attempts[job].status = event["status"]
            if event["status"] == "planned" and self.last_job == job:
                self.last_job = None
        else:
            raise ValueError

    def _folder_of(self, job_name: str, number: int) -> Path:
        return self.folder / "jobs" / job_name / str(number)


def _is_cut_by_crash(line: str, following: list[str]) -> bool:
    """Return whether a journal line is an unfinished event that a crash left behind.

    Such a line is the start of an event, perhaps padded with NUL bytes. It is either the last line,
    or is followed by an `open` event. `following` has the next line, if there is one.
    """
    start = line.rstrip("\0")
    is_cut = _begins_like(start, '{"event": "') and start.isascii() and start.isprintable()
    is_last = all(_begins_like(each.rstrip("\0"), '{"event": "open"') for each in following)
    return is_cut and is_last and not start.endswith("}")


def _begins_like(text: str, beginning: str) -> bool:
    return text.startswith(beginning) or beginning.startswith(text)
