"""One attempt at one job, and what its folder says about it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from solvemeter.errors import HarnessError
from solvemeter.harness.storage.run_file import read_run

SCRIPT, LOG, RESULT = "job.sh", "output.log", "run.h5"
#: Stored campaigns may have a second file for each job, with the samples of its nodes.
SAMPLES = "nodes.h5"
#: Where the user's own command may have its `Session` write.
SESSION = "session.h5"
STARTED, ENDED, REQUEUED = "started", "ended", "requeued"

#: These never had their chance, so the next `submit` tries them again unasked.
INTERRUPTED = ("vanished", "cancelled")
RETRIABLE = ("timeout", "requeued", "failed", "singular", "unrecoverable")

LOCAL_TIMEOUT_MARK = "solvemeter: the wall time is over"
_TIMEOUT_MARKS = ("DUE TO TIME LIMIT", "job killed: walltime", "TERM_RUNLIMIT", LOCAL_TIMEOUT_MARK)
_LOG_END_BYTES = 2**16
_LEAST_SIGNAL_EXIT_CODE = 128
#: A solve records these only when it has run to its end, so a later signal changes nothing.
_VERDICTS = ("passed", "singular", "unrecoverable")


@dataclass
class Attempt:
    """`label` is its name in the queue. `status` is None until it is known to have ended."""

    job_name: str
    number: int
    label: str
    folder: Path
    submit_unix_seconds: float
    preceding_job: str | None = None
    scheduler_id: str | None = None
    status: str | None = None
    #: The label of the attempt that it was queued behind.
    awaited: str | None = None

    def final_status(self) -> str:
        """Return the status of an attempt that has left the queue.

        Only its result file can say that it succeeded. But a command may answer the scheduler's
        signal with exit code 0, so `completed` holds only if nothing terminated the job.
        """
        recorded, exit_code = self.recorded_status(), self.exit_code()
        if recorded in _VERDICTS:
            return recorded
        log = self._ends_of_log()
        has_timed_out = any(mark in log for mark in _TIMEOUT_MARKS)
        was_signalled = exit_code is not None and exit_code >= _LEAST_SIGNAL_EXIT_CODE
        if recorded == "completed" and not (has_timed_out or was_signalled):
            return recorded
        if (self.folder / REQUEUED).exists():
            return "requeued"
        if has_timed_out:
            return "timeout"
        has_exited = exit_code is not None and not was_signalled and recorded != "interrupted"
        return "failed" if has_exited or recorded == "failed" else "vanished"

    def status_after_cancelling(self) -> str:
        """Return `cancelled`, unless the attempt had finished before the signal reached it."""
        recorded = self.recorded_status()
        has_finished = recorded in _VERDICTS or (recorded == "completed" and self.exit_code() == 0)
        return self.final_status() if has_finished else "cancelled"

    def checkpoints(self, directory: str) -> Path:
        """Return the folder of the job's checkpoints, which all of its attempts share.

        A relative `directory` lies in the folder of the job's first attempt.
        """
        first_label = f"{self.label.rpartition('-')[0]}-1"
        return self.folder.with_name("1") / directory / first_label

    def has_begun(self) -> bool:
        return any((self.folder / name).exists() for name in (STARTED, LOG))

    def recorded_status(self) -> str | None:
        with suppress(HarnessError):
            return read_run(self.folder / RESULT).result.status
        return None

    def exit_code(self) -> int | None:
        words = self.read(ENDED).split()
        return int(words[0]) if words and words[0].isdecimal() else None

    def read(self, marker: str) -> str:
        try:
            return (self.folder / marker).read_text(errors="replace").strip()
        except OSError:
            return ""

    def _ends_of_log(self) -> str:
        with suppress(OSError), (self.folder / LOG).open("rb") as log:
            start = log.read(_LOG_END_BYTES)
            log.seek(max(0, log.seek(0, 2) - _LOG_END_BYTES))
            return (start + log.read()).decode(errors="replace")
        return ""
