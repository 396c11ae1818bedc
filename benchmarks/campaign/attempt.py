"""An attempt to run a job, and how its status is read from the files in its directory."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from solvemeter.analysis.traces.identity import JOB_SETTINGS
from solvemeter.errors import HarnessError
from solvemeter.harness.storage.run_file import read_run

#: The files in an attempt's directory: the job script, its output, and the measurement.
SCRIPT, LOG, RESULT = "job.sh", "output.log", "run.h5"
#: Stored campaigns may have a second file for each job, with the samples of its nodes.
SAMPLES = "nodes.h5"
#: The file that a `Session` in the user's command may write.
SESSION = "session.h5"
#: Marker files that the job script writes. `STARTED` holds the job's id and `ENDED` its exit code.
#: `REQUEUED` exists if the scheduler started the script a second time.
STARTED, ENDED, REQUEUED = "started", "ended", "requeued"

#: The statuses of jobs that were stopped from outside. The next `submit` always runs them again.
INTERRUPTED = ("vanished", "cancelled")
#: The statuses of jobs that `submit` runs again only with `--retry`.
RETRIABLE = ("timeout", "requeued", "failed", "singular", "unrecoverable")

LOCAL_TIMEOUT_MARK = "solvemeter: the wall time is over"
_TIMEOUT_MARKS = ("DUE TO TIME LIMIT", "job killed: walltime", "TERM_RUNLIMIT", LOCAL_TIMEOUT_MARK)
_LOG_END_BYTES = 2**16
_MIN_SIGNAL_EXIT_CODE = 128
#: A solve records these statuses only once it has finished, so a later signal cannot change them.
_FINAL_SOLVE_STATUSES = ("passed", "singular", "unrecoverable")


@dataclass
class Attempt:
    """A single submission of a campaign's job to the scheduler, with its own directory.

    `label` is the attempt's name in the scheduler's queue. `status` is None until the attempt is
    known to have ended. `preceding_job` names the job that was submitted before this one. `number`
    counts the job's attempts from 1.
    """

    job_name: str
    number: int
    label: str
    folder: Path
    submit_unix_seconds: float
    preceding_job: str | None = None
    scheduler_id: str | None = None
    status: str | None = None
    #: The label of the attempt that must end before this one starts.
    awaited: str | None = None

    def final_status(self) -> str:
        """Work out the status of an attempt that has left the queue, from the files that it wrote.

        The result is the status in the result file, or `requeued`, `timeout`, `failed` or
        `vanished`. The last means that the job was stopped from outside, and not by its time limit.

        Only the result file can show that the attempt succeeded. A command may react to the
        scheduler's signal by exiting with 0, so `completed` counts only if nothing terminated the
        job.
        """
        recorded, exit_code = self.recorded_status(), self.exit_code()
        if recorded in _FINAL_SOLVE_STATUSES:
            return recorded
        log = self._ends_of_log()
        has_timed_out = any(mark in log for mark in _TIMEOUT_MARKS)
        was_signalled = exit_code is not None and exit_code >= _MIN_SIGNAL_EXIT_CODE
        if recorded == "completed" and not (has_timed_out or was_signalled):
            return recorded
        if (self.folder / REQUEUED).exists():
            return "requeued"
        if has_timed_out:
            return "timeout"
        has_exited = exit_code is not None and not was_signalled and recorded != "interrupted"
        return "failed" if has_exited or recorded == "failed" else "vanished"

    def status_after_cancelling(self) -> str:
        """Return `cancelled`, or the attempt's own final status if it had already finished."""
        recorded = self.recorded_status()
        has_finished = recorded in _FINAL_SOLVE_STATUSES or (
            recorded == "completed" and self.exit_code() == 0
        )
        return self.final_status() if has_finished else "cancelled"

    def checkpoints(self, directory: str) -> Path:
        """Return the job's checkpoint directory, which all of its attempts share.

        The result is a subdirectory of `directory`, named after the first attempt's label. A
        relative `directory` is placed inside the directory of that attempt.
        """
        first_label = f"{self.label.rpartition('-')[0]}-1"
        return self.folder.with_name("1") / directory / first_label

    def write_settings(self, specification: Mapping[str, object]) -> None:
        """Store the job's settings beside its result, so that unlike jobs are never pooled."""
        (self.folder / JOB_SETTINGS).write_text(json.dumps(specification, indent=1) + "\n")

    def has_begun(self) -> bool:
        """Return whether the scheduler has started the attempt's script."""
        return any((self.folder / name).exists() for name in (STARTED, LOG))

    def recorded_status(self) -> str | None:
        """Return the status in the attempt's result file, or None if that file cannot be read."""
        with suppress(HarnessError):
            return read_run(self.folder / RESULT).result.status
        return None

    def exit_code(self) -> int | None:
        """Return the exit code of the job script, or None if the script has not recorded any."""
        words = self.read(ENDED).split()
        return int(words[0]) if words and words[0].isdecimal() else None

    def read(self, marker: str) -> str:
        """Return the stripped text of a file in the attempt's directory, or "" if unreadable."""
        try:
            return (self.folder / marker).read_text(errors="replace").strip()
        except OSError:
            return ""

    def _ends_of_log(self) -> str:
        """Return the start and the end of the job's log, where schedulers report a time-out."""
        with suppress(OSError), (self.folder / LOG).open("rb") as log:
            start = log.read(_LOG_END_BYTES)
            log.seek(max(0, log.seek(0, 2) - _LOG_END_BYTES))
            return (start + log.read()).decode(errors="replace")
        return ""
