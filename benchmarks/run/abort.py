"""Ending a run from one of its ranks, with one message and with what it has measured."""

import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI

from solvemeter.benchmarks.exit_codes import JOB_FAILED
from solvemeter.benchmarks.run.reporting import Reporter, tell_supervisor
from solvemeter.benchmarks.run.watchdog import LAUNCHER_ENDED
from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.saving import recording, save, save_cut_short
from solvemeter.harness.interception.library import interposer
from solvemeter.harness.launch import library
from solvemeter.harness.spool.events import Ended
from solvemeter.harness.spool.folder import Spool
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.result import INTERRUPTED
from solvemeter.solvers.resilience.ulfm import is_process_failure

_ABORT_SECONDS = 5


class Abort:
    """The ways in which one rank ends the whole run. Set `spool` as soon as there is one."""

    def __init__(
        self, config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, is_supervised: bool
    ) -> None:
        self._config, self._comm, self._rank, self._reporter = config, comm, comm.rank, reporter
        self._is_supervised = is_supervised
        self.spool: Spool | None = None

    def crash(self, error: Exception, is_starting: bool) -> NoReturn:
        """Until a team stands, any error may come from a collective that a death cut short."""
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            traceback.print_exception(error)
        if self._config.kills and (
            isinstance(error, MPI.Exception)
            or (is_starting and is_process_failure(error, self._comm))
        ):
            self.end("unrecoverable", f"a process died outside the protected solve ({error})")
        self.end("failed", f"rank {self._rank} stopped: {type(error).__name__}: {error}")

    def give_up(self, cause: str) -> NoReturn:
        is_protected = self._is_supervised or self._config.kills
        is_from_outside = cause == LAUNCHER_ENDED and not is_protected
        self.end(INTERRUPTED if is_from_outside else "unrecoverable", cause)

    def terminate(self) -> None:
        """Save the run, since SIGTERM is about to end this rank. A supervisor does so itself."""
        if not self._is_supervised:
            self._record(INTERRUPTED, "the job was ended by SIGTERM")

    def end(self, status: str, error: str) -> NoReturn:
        try:
            if self._is_supervised:
                if self.spool:
                    self.spool.flush()
                tell_supervisor("fail", status, error)
            else:
                self._record(status, error)
        except (OSError, HarnessError):
            with suppress(OSError):
                print(f"solvemeter: {error}", file=sys.stderr, flush=True)
        with suppress(MPI.Exception), library.dying_after(_ABORT_SECONDS):
            self._comm.Abort(JOB_FAILED)
        exit_now(JOB_FAILED)

    def _record(self, status: str, error: str) -> None:
        if self.spool:
            ending = Ended(self.spool.now_seconds(), status, error)
            kept = save_cut_short(self.spool, ending, is_first=self._rank == 0)
        else:
            # If many ranks fail alike, the first records it before the others look.
            time.sleep(0.5 * min(self._rank, 4))
            with recording(Path(self._config.output), self._config.force, self._config) as spool:
                spool.record(Ended(0, status, error))
                kept = save(spool)
        if kept:
            self._reporter.finish(kept)


def exit_now(exit_code: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    interposer().solvemeter_journal_exit()  # A trace would take this rank for one that was killed.
    os._exit(exit_code)
