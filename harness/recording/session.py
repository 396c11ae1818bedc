"""`Session`, the public class with which users measure their own mpi4py programs."""

import json
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral, Real
from pathlib import Path
from types import TracebackType
from typing import ClassVar, Self

from mpi4py import MPI
from msgspec.structs import asdict

from solvemeter.errors import HarnessError
from solvemeter.harness import machine
from solvemeter.harness.assembly.saving import recording, save, save_cut_short
from solvemeter.harness.recording.gathering import gather_missing_records
from solvemeter.harness.recording.recorder import Recorder
from solvemeter.harness.records.configuration import MeasurementOptions, ProgramConfig
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.records.settings import settings_from
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.spool.events import Ended, Noted
from solvemeter.harness.storage.input_files import without_output
from solvemeter.harness.storage.output import SavedResult
from solvemeter.solvers.observer import Observer

_OUTSIDE_PHASES = "other"
_DEFAULTS = MeasurementOptions()


class Session(Observer):
    """A context manager that measures your own mpi4py program, and writes a result file.

    A session records the program's phases, the energy of its nodes, its MPI calls, and the bursts
    of computation between those calls with their counters. Entering and leaving the `with` block
    are collective: every rank of `comm` must do both. The file is written when the block ends.

    Parameters
    ----------
    output : str or Path
        The HDF5 file to write. Read it with `solvemeter.load` or `solvemeter show`.
    comm : mpi4py.MPI.Intracomm, optional
        The ranks to measure. The default is `MPI.COMM_WORLD`.
    force : bool, default False
        Whether to replace `output` if it exists.
    parameters : mapping of str to str, number or bool, optional
        Your program's own settings, such as its problem size, to store with the result. Each
        becomes a column `parameter_NAME` of the job table.
    events : sequence of str, optional
        The events to count in each burst, by their PAPI names; at most 64. The default is
        `PAPI_TOT_INS`, `PAPI_TOT_CYC`, `PAPI_LD_INS`, `PAPI_SR_INS`, `PAPI_L1_DCM`, `PAPI_L3_TCM`
        and `PAPI_BR_INS`. An event that cannot be counted is left out, and the file says why.
    counter_source : {"auto", "papi", "perf", "clocks"}, default "auto"
        Where the events' definitions come from: PAPI, or solvemeter's own table for Linux's perf.
        `"auto"` uses the one that counts the most of the events. `"clocks"` records only wall time
        and CPU time.
    meters : sequence of str, optional
        The energy meters to read, out of `"site"`, `"cray"`, `"nvml"`, `"rapl"`, `"rapl-perf"`,
        `"hwmon"`, `"ipmi"` and `"redfish"`. The default is every meter that is found. An empty
        sequence reads none, so the energy is estimated.
    meter_command : str, optional
        A command that prints readings such as `node 412 W`. It is the meter `"site"`.
    sample_seconds : float, default 0.05
        The interval between two samples of the meters, from 0.001 to 60.
    idle_seconds : float, default 0.0
        How long to wait on entering the block, to measure the nodes' idle power; at most 3600.
        The wait is not part of the measured time or energy.
    watts_per_core : float, default 10.0
        The power of one busy core. Where a node has no meter, its energy is estimated as this
        value times the program's CPU time.

    Attributes
    ----------
    comm : mpi4py.MPI.Intracomm
        The communicator that was passed, or `MPI.COMM_WORLD`.

    Raises
    ------
    HarnessError
        If an argument is invalid. Entering the block also raises it if `output` exists and `force`
        is false, if `output` cannot be created, if another run is writing it, or if a session is
        already open in this process.
    OSError
        On every rank, if `output` cannot be written when the block ends. The file is then saved
        in the working, home or temporary directory if possible, and the message says where.

    Notes
    -----
    The session sees every MPI call of the process, on any communicator and from compiled code
    too. The exception is a call through an address that ctypes looked up before the first session.
    A call on pickled objects appears as the MPI calls that mpi4py makes for it. Only the thread
    that opened the session has counters. If bursts cannot be written, or other threads spend time
    in MPI, the result has a note that says so and no parallel efficiency.

    A session is an `Observer`, so `solve(system, session.comm, observer=session)` records the
    solver's phases.

    If an exception leaves the block, the file is written with the status `failed`, or
    `interrupted` for a `KeyboardInterrupt`. With several ranks the whole MPI job is then aborted,
    since the other ranks would wait for ever. On SIGTERM the file is written as `interrupted`.
    After SIGKILL, `solvemeter recover` writes it from the spool, a directory beside `output` to
    which the session records as it goes.

    Opening a session starts a small sampling process on each node, before the measurement begins.
    As with MPI itself, do not close file descriptors that your program did not open.

    Examples
    --------
    >>> from solvemeter import Session
    >>> with Session("sums.h5", parameters={"terms": 100_000}, force=True) as session:
    ...     with session.phase("compute"):
    ...         partial_sum = sum(range(session.comm.rank, 100_000, session.comm.size))
    ...     with session.phase("exchange"):
    ...         total = session.comm.allreduce(partial_sum)
    >>> total
    4999950000
    """

    comm: MPI.Intracomm
    _open_session: ClassVar["Session | None"] = None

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
        given: dict[str, object] = {
            "events": events,
            "counter_source": counter_source,
            "meters": meters,
            "meter_command": meter_command,
            "sample_seconds": sample_seconds,
            "idle_seconds": idle_seconds,
            "watts_per_core": watts_per_core,
        }
        given = {name: _as_builtin(value) for name, value in given.items()}
        options = asdict(settings_from(MeasurementOptions, given))
        self._config = ProgramConfig(
            command=tuple(sys.argv),
            command_without_output=without_output(sys.argv, self._path),
            parameters=dict(parameters or {}),
            **options,
        )
        self._notes: list[str] = []

    def __enter__(self) -> Self:
        if Session._open_session:
            raise HarnessError("a session is already open in this process")
        with ExitStack() as stack:
            # A communicator of its own keeps the session's messages apart from the program's.
            comm = self._own_comm = self.comm.Dup()
            stack.callback(comm.Free)
            self._spool = self._open_spool(stack)
            self._recorder = Recorder(self._spool, self._config, machine.blas(), self._terminate)
            stack.callback(self._recorder.close)
            Session._open_session = self
            stack.callback(setattr, Session, "_open_session", None)
            self._recorder.attach(comm)
            self._recorder.record_rank(comm.rank, comm.size)
            self._recorder.measure_idle(comm)
            self._record_notes()
            self.enter_phase(_OUTSIDE_PHASES)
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
                saved = self._save(error)
            except OSError as failure:
                self._end_job(failure)
                raise
        saved.require_in_place()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Record a `with` block as a phase, and then return to the previous phase.

        Phases may repeat and nest. Time in an inner phase does not count towards the outer one,
        and time outside all phases belongs to the phase `other`. The call is not collective. Each
        rank's bursts follow its own phases, and the job's time and energy follow rank 0's.

        Parameters
        ----------
        name : str
            The name of the phase. A run can have 1,000 different names, including `other`.

        Raises
        ------
        HarnessError
            If `name` is empty or not a string, or if there are too many names.
        """
        outer = self._recorder.phase or _OUTSIDE_PHASES
        self.enter_phase(name)
        try:
            yield
        finally:
            self.enter_phase(outer)

    def enter_phase(self, name: str) -> None:
        """Start a phase that lasts until the next one starts or the session ends.

        Use this instead of `phase` where a `with` block does not fit the program's structure.

        Parameters
        ----------
        name : str
            The name of the phase. A run can have 1,000 different names, including `other`.

        Raises
        ------
        HarnessError
            If `name` is empty or not a string, or if there are too many names.
        """
        if not isinstance(name, str) or not name:
            raise HarnessError(f"a phase needs a name, not {name!r}")
        self._recorder.enter_phase(name)

    def enter_part(self, name: str, step: int | None = None) -> None:
        """Label this rank's following bursts, until the next part or phase starts.

        A part is a subdivision of a phase, such as the panel or the update in a step of LU. It
        appears in the table of bursts, and has no energy of its own.

        Parameters
        ----------
        name : str
            The name of the part. A run can have 999 different names.
        step : int, optional
            The number of the step or iteration, from 0 to 2³¹ - 1. By default the bursts have none.

        Raises
        ------
        HarnessError
            If `name` is empty or not a string, if there are too many names, or if `step` is not an
            integer in that range.
        """
        if not isinstance(name, str) or not name:
            raise HarnessError(f"a part needs a name, not {name!r}")
        if step is not None and not (isinstance(step, (int, Integral)) and 0 <= step < 2**31):
            raise HarnessError(f"a step is a whole number from 0 to 2³¹ - 1, not {step!r}")
        self._recorder.enter_part(name, step)

    def note(self, text: str) -> None:
        """Add a remark to the notes of the result. Only rank 0's remarks are saved.

        Parameters
        ----------
        text : str
            The remark. It may be added before the `with` block or inside it.
        """
        self._notes.append(text)
        if Session._open_session is self:
            self._record_notes()

    def _record_notes(self) -> None:
        """Move the pending notes to the spool on rank 0, and discard them on other ranks."""
        for text in self._notes if self._recorder.is_first else ():
            self._spool.record(Noted(str(text)))
        self._notes.clear()

    def _open_spool(self, stack: ExitStack) -> Spool:
        """Create the spool on rank 0 and open it on every rank, or raise on all. Collective."""
        spool, refusal = None, None
        if self._own_comm.rank == 0:
            try:
                reservation = recording(self._path, self._force, self._config, "force=True")
                spool = stack.enter_context(reservation)
            except HarnessError as error:
                refusal = error
        refusal, header, is_guest = self._own_comm.bcast(
            (refusal, spool and spool.header, spool and spool.is_guest)
        )
        if refusal:
            raise refusal
        return spool or Spool.of_rank(header, is_guest)

    def _ending(self, error: BaseException | None) -> Ended:
        """Return the event that ends the run, with the status that `error` implies."""
        self._recorder.watch_signal()
        status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else "failed"
        outcome = (status, repr(error)) if error else ("completed", None)
        return Ended(self._spool.now_seconds(), *outcome)

    def _terminate(self) -> None:
        """Save the run as interrupted, after a SIGTERM."""
        ending = Ended(self._spool.now_seconds(), INTERRUPTED, "the job was ended by SIGTERM")
        self._save_cut_short(ending)

    def _save_cut_short(self, ending: Ended) -> None:
        saved = save_cut_short(self._spool, ending, self._recorder.is_first)
        for problem in saved.problems if saved else ():
            print(f"solvemeter: {problem}", file=sys.stderr, flush=True)

    def _end_job(self, error: BaseException) -> None:
        """Print the error, save the measurements and abort the MPI job.

        If the session has only one rank, none of this is done.
        """
        if self._own_comm.size > 1:
            traceback.print_exception(error)
            sys.stderr.flush()
            try:
                with self._recorder.ending_lock:
                    self._recorder.record_before_abort()
                    self._save_cut_short(self._ending(error))
            finally:
                self._own_comm.Abort(1)

    def _save(self, error: BaseException | None) -> SavedResult:
        """Stop recording, write the file on rank 0, and return where it is. Collective.

        `error` is the exception that left the block, if any, and decides the status. If no file can
        be written, rank 0 prints the result to stderr as JSON.
        """
        comm, spool, recorder = self._own_comm, self._spool, self._recorder
        ending, saved = self._ending(error), None
        recorder.stop(comm)
        spool.take_lines(gather_missing_records(recorder, comm, assembles=True))
        if comm.rank == 0:
            with recorder.ending_lock:
                spool.record(ending)
                saved = save(spool)
            if saved.records:
                print(json.dumps(saved.records["result"]), file=sys.stderr, flush=True)
        return comm.bcast(saved)


def _as_builtin(value: object) -> object:
    """Convert a number such as NumPy's to a float, and a collection other than text to a tuple."""
    if isinstance(value, Real):
        return float(value)
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else value
