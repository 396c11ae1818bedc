"""Measuring a user's own mpi4py program."""

import json
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from types import TracebackType
from typing import Self

from mpi4py import MPI
from msgspec.structs import asdict

from solvemeter.errors import HarnessError
from solvemeter.harness import machine
from solvemeter.harness.assembly.saving import recording, save, save_cut_short
from solvemeter.harness.recording.gathering import hand_in
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.configuration import MeasurementOptions, ProgramConfig
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.records.settings import settings_from
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.spool.events import Ended, Noted
from solvemeter.harness.storage.input_files import without_output
from solvemeter.harness.storage.output import Kept
from solvemeter.solvers.observer import Observer

OUTSIDE_PHASES = "other"
_DEFAULTS = MeasurementOptions()


class Session(Observer):
    """Records phases, bursts and energy while it is open, and writes `output` when it closes.

    Every rank of `comm` opens one. It sees all of the process's MPI calls, also those made from C.
    Pass the session as the `observer` of `solve` to record a solver's phases. An exception that
    leaves the block ends the whole job, since the other ranks would wait for ever. If `output`
    cannot be written, it is saved elsewhere, and every rank raises an `OSError` that says where.
    A job that is terminated or killed keeps what it had measured; see docs/interruptions.md.

        with Session("stencil.h5") as session:
            with session.phase("sweep"):
                session.comm.Barrier()
    """

    comm: MPI.Intracomm
    _is_open = False

    def __init__(
        self,
        output: str | Path,
        comm: MPI.Intracomm | None = None,
        *,
        force: bool = False,
        parameters: Mapping[str, str | float | bool] | None = None,
        events: Sequence[str] = _DEFAULTS.events,
        counter_source: str = _DEFAULTS.counter_source,
        meters: Sequence[str] | None = None,
        meter_command: str | None = None,
        sample_seconds: float = _DEFAULTS.sample_seconds,
        idle_seconds: float = _DEFAULTS.idle_seconds,
        watts_per_core: float = _DEFAULTS.watts_per_core,
    ) -> None:
        self._path, self._force = Path(output).absolute(), force
        self.comm = MPI.COMM_WORLD if comm is None else comm
        for name, value in (parameters or {}).items():
            if not isinstance(value, str | int | float):
                raise HarnessError(f"the parameter {name} must be text or a number")
        given = {
            "events": tuple(events),
            "counter_source": counter_source,
            "meters": None if meters is None else tuple(meters),
            "meter_command": meter_command,
            "sample_seconds": float(sample_seconds),
            "idle_seconds": float(idle_seconds),
            "watts_per_core": float(watts_per_core),
        }
        options = asdict(settings_from(MeasurementOptions, given))
        self._config = ProgramConfig(
            command=tuple(sys.argv),
            command_without_output=without_output(sys.argv, self._path),
            parameters=dict(parameters or {}),
            **options,
        )
        self._notes: list[str] = []

    def __enter__(self) -> Self:
        if Session._is_open:
            raise HarnessError("a session is already open in this process")
        with ExitStack() as stack:
            # A communicator of its own keeps the session's messages apart from the program's.
            comm = self._own_comm = self.comm.Dup()
            stack.callback(comm.Free)
            self._spool = self._open_spool(stack)
            self._recorder = Recorder(self._spool, self._config, machine.blas(), self._terminate)
            stack.callback(self._recorder.close)
            Session._is_open = True
            stack.callback(setattr, Session, "_is_open", False)
            self._recorder.attach(comm)
            self._recorder.take_seat(comm.rank, comm.size)
            self._recorder.measure_idle(comm)
            self._record_notes()
            self.enter_phase(OUTSIDE_PHASES)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._recorder.is_forked_child:
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with self._cleanup:
            if error:
                self._end_job(error)
            try:
                kept = self._save(error)
            except OSError as failure:
                self._end_job(failure)
                raise
        kept.require_in_place()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Count the block as `name`. Phases may repeat and nest; energy follows rank 0's."""
        outer = self._recorder.phase or OUTSIDE_PHASES
        self.enter_phase(name)
        try:
            yield
        finally:
            self.enter_phase(outer)

    def enter_phase(self, name: str) -> None:
        """Count what follows as `name`."""
        if not isinstance(name, str) or not name:
            raise HarnessError(f"a phase needs a name, not {name!r}")
        self._recorder.enter_phase(name)

    def enter_part(self, name: str, step: int | None = None) -> None:
        """Label the bursts that follow, until the next part or phase."""
        if not isinstance(name, str) or not name:
            raise HarnessError(f"a part needs a name, not {name!r}")
        if step is not None and not (isinstance(step, Integral) and 0 <= step < 2**31):
            raise HarnessError(f"a step is a whole number from 0 to 2³¹ - 1, not {step!r}")
        self._recorder.enter_part(name, step)

    def note(self, text: str) -> None:
        """Keep a remark in the file. Those of rank 0 are saved."""
        self._notes.append(text)
        if Session._is_open and hasattr(self, "_recorder"):
            self._record_notes()

    def _record_notes(self) -> None:
        for text in self._notes if self._recorder.is_first else ():
            self._spool.record(Noted(str(text)))
        self._notes.clear()

    def _open_spool(self, stack: ExitStack) -> Spool:
        spool, refusal = None, None
        if self._own_comm.rank == 0:
            try:
                claim = recording(self._path, self._force, self._config, "force=True")
                spool = stack.enter_context(claim)
            except HarnessError as error:
                refusal = error
        refusal, header, is_guest = self._own_comm.bcast(
            (refusal, spool and spool.header, spool and spool.is_guest)
        )
        if refusal:
            raise refusal
        return spool or Spool.of_rank(header, is_guest)

    def _ending(self, error: BaseException | None) -> Ended:
        self._recorder.watch_signal()
        status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else "failed"
        outcome = (status, repr(error)) if error else ("completed", None)
        return Ended(self._spool.now_seconds(), *outcome)

    def _terminate(self) -> None:
        ending = Ended(self._spool.now_seconds(), INTERRUPTED, "the job was ended by SIGTERM")
        self._save_cut_short(ending)

    def _save_cut_short(self, ending: Ended) -> None:
        kept = save_cut_short(self._spool, ending, self._recorder.is_first)
        for problem in kept.problems if kept else ():
            print(f"solvemeter: {problem}", file=sys.stderr, flush=True)

    def _end_job(self, error: BaseException) -> None:
        """Save what has been measured and abort, unless this rank is the only one."""
        if self._own_comm.size > 1:
            traceback.print_exception(error)
            sys.stderr.flush()
            try:
                with self._recorder.ending:
                    self._recorder.cut_short()
                    self._save_cut_short(self._ending(error))
            finally:
                self._own_comm.Abort(1)

    def _save(self, error: BaseException | None) -> Kept:
        comm, spool, recorder = self._own_comm, self._spool, self._recorder
        ending, kept = self._ending(error), None
        recorder.stop(comm)
        spool.take_lines(hand_in(recorder, comm, assembles=True))
        if comm.rank == 0:
            with recorder.ending:
                spool.record(ending)
                kept = save(spool)
            if kept.records:
                print(json.dumps(kept.records["result"]), file=sys.stderr, flush=True)
        return comm.bcast(kept)
