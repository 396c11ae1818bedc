"""Ending a run from one of its ranks."""

import os
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from mpi4py import MPI

from solvemeter.benchmarks.exit_codes import JOB_FAILED
from solvemeter.benchmarks.run.outputs import RunOutputs, file_version
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import Reporter, report_failure
from solvemeter.benchmarks.run.result import write_crash
from solvemeter.benchmarks.run.tries import Briefing
from solvemeter.harness.launch import library
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.output import Output
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.resilience.ulfm import is_process_failure

_ABORT_SECONDS = 5


class Abort:
    """An error on one rank ends the whole job, with one message and a record."""

    def __init__(
        self, config: RunConfig, comm: MPI.Intracomm, reporter: Reporter, briefing: Briefing | None
    ) -> None:
        self._config, self._comm, self._rank, self._reporter = config, comm, comm.rank, reporter
        self._briefing, self._earlier_output = briefing, file_version(Path(config.output))
        self._plan: Plan | None = None

    def learn(self, problem: Problem, briefing: Briefing) -> None:
        self._config, self._plan, self._briefing = problem.config, problem.plan, briefing
        self._earlier_output = file_version(Path(problem.config.output))

    def crash(self, error: Exception, is_starting: bool) -> NoReturn:
        """Until a team stands, any error may come from a collective that a death cut short."""
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            traceback.print_exception(error)
        if self._config.kills and (
            isinstance(error, MPI.Exception)
            or (is_starting and is_process_failure(error, self._comm))
        ):
            self._end("unrecoverable", f"a process died outside the protected solve ({error})")
        self._end("failed", f"rank {self._rank} stopped: {type(error).__name__}: {error}")

    def give_up(self, cause: str) -> NoReturn:
        self._end("unrecoverable", cause)

    def remove_logbook(self) -> None:
        if self._briefing and not self._briefing.is_supervised:
            self._briefing.logbook.remove()

    def _end(self, status: str, error: str) -> NoReturn:
        try:
            if self._briefing and self._briefing.is_supervised:
                report_failure(status, error)
            else:
                self._record(status, error)
        except OSError:
            with suppress(OSError):
                print(f"solvemeter: {error}", file=sys.stderr, flush=True)
        with suppress(MPI.Exception), library.dying_after(_ABORT_SECONDS):
            self._comm.Abort(JOB_FAILED)
        exit_now(JOB_FAILED)

    def _record(self, status: str, error: str) -> None:
        # If many ranks fail alike, the first records it before the others look.
        time.sleep(0.5 * min(self._rank, 4))
        config, briefing, path = self._config, self._briefing, Path(self._config.output)
        outputs = briefing.outputs if briefing else RunOutputs(Output.of(path, config.force))
        if file_version(path) == self._earlier_output or outputs.result.is_claimed():
            write = partial(write_crash, config, self._plan, status, error, briefing)
            kept = outputs.publish(outputs.drafted() or outputs.result.store(write))
            self.remove_logbook()
            self._reporter.finish(kept)


def exit_now(exit_code: int) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)
