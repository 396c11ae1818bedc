"""The thread that writes a node's shares to the accounting directory."""

import syslog
from collections.abc import Sequence
from pathlib import Path
from threading import Condition, Thread

from solvemeter.errors import InputError
from solvemeter.harness.accounting import directory as files
from solvemeter.harness.accounting.shares import Share

_RETRY_SECONDS = 5


class Publisher(Thread):
    """A thread that publishes a node's shares, so that a slow file system delays no sampling.

    While the directory cannot be written, the shares wait in memory and the thread tries again.
    """

    def __init__(self, directory: Path, node: str) -> None:
        super().__init__(daemon=True)
        self._directory, self._node, self._changed = directory, node, Condition()
        self._final: list[Share] = []
        self._running: Sequence[Share] | None = None
        self._has_kept_abandoned = False
        self.start()

    def publish(self, final: Sequence[Share], running: Sequence[Share]) -> None:
        """Queue the shares that have become final, and the latest of those that are running."""
        with self._changed:
            self._final += final
            self._running = running
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Wait at most `seconds` until all shares are written, and return whether they are."""
        with self._changed:
            return self._changed.wait_for(lambda: self._running is None, seconds)

    def run(self) -> None:
        reported = ""
        while True:
            with self._changed:
                while (running := self._running) is None:
                    self._changed.wait()
                final = self._final[:]
            try:
                self._write(final, running)
            except (OSError, InputError) as error:
                if str(error) != reported:
                    syslog.syslog(syslog.LOG_ERR, f"cannot publish the jobs' energy: {error}")
                reported = str(error)
                with self._changed:
                    self._changed.wait(_RETRY_SECONDS)
                continue
            with self._changed:
                self._running = None if self._running is running else self._running
                self._changed.notify_all()

    def _write(self, final: Sequence[Share], running: Sequence[Share]) -> None:
        with files.writing_into(self._directory):
            if not self._has_kept_abandoned:
                files.keep_abandoned(self._directory, self._node)
                self._has_kept_abandoned = True
            if final:
                files.publish_final(self._directory, self._node, final)
                with self._changed:
                    del self._final[: len(final)]
            files.publish_running(self._directory, self._node, running)
