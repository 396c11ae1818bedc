"""One try at one job, and what its folder says about it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from solvemeter.errors import HarnessError
from solvemeter.harness.storage.result import SUCCEEDED
from solvemeter.harness.storage.run_file import read_run

SCRIPT, LOG, RESULT, SAMPLES = "job.sh", "output.log", "run.h5", "nodes.h5"
#: Where the user's own command may have its `Session` write.
SESSION = "session.h5"
STARTED, ENDED, REQUEUED = "started", "ended", "requeued"

#: These never had their chance, so the next `submit` tries them again unasked.
INTERRUPTED = ("vanished", "cancelled")
RETRIABLE = ("timeout", "requeued", "failed", "singular", "unrecoverable")

LOCAL_TIMEOUT_MARK = "solvemeter: the wall time is over"
_TIMEOUT_MARKS = ("DUE TO TIME LIMIT", "job killed: walltime", "TERM_RUNLIMIT", LOCAL_TIMEOUT_MARK)
_LOG_END_BYTES = 2**16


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
        """For one that has left the queue. Only its result file can say that it succeeded."""
        recorded = self.recorded_status()
        if recorded in (*SUCCEEDED, "singular", "unrecoverable"):
            return recorded
        if (self.folder / REQUEUED).exists():
            return "requeued"
        if any(mark in self._ends_of_log() for mark in _TIMEOUT_MARKS):
            return "timeout"
        exit_code = self.exit_code()
        return "failed" if recorded or (exit_code is not None and exit_code < 128) else "vanished"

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
