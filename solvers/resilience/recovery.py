"""The recovery loop, which advances any protected state to its result despite faults.

After a loss of ranks it rebuilds them, and after a silent error it rolls the state back.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from solvemeter.errors import InputError, UnrecoverableError
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.observer import Observer, SimulatedLoss
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.silent_errors import ErrorWatch, RollBack
from solvemeter.solvers.solution import Solution

_Outcome = Solution | InputError | UnrecoverableError


class StateLost(Exception):
    """A signal from `rebuild`, on every rank, that the solve has to start again from its input.

    A silent error has spoilt the redundancy, or the loss came while it was being replaced.
    """


class ProtectedState(ABC):
    """The data of a solve on one rank, with the redundancy from which lost ranks are rebuilt.

    The abstract methods are collective over the process group's grid, except for `step` and `wipe`.
    A death can interrupt any of them.
    """

    @property
    @abstractmethod
    def step(self) -> int:
        """The number of steps that are complete."""

    @abstractmethod
    def load(self, resumes: bool) -> bool:
        """Allocate the data, and read it from the input. No other method reads the input.

        With `resumes`, the newest intact checkpoint on disk is used if there is one. Returns
        whether there was.
        """

    @abstractmethod
    def encode(self) -> None:
        """Prepare the loaded data for the first step, and compute its redundancy."""

    @abstractmethod
    def advance(self) -> Solution:
        """Take the remaining steps and return the solution, or raise `RollBack` on every rank."""

    @abstractmethod
    def rebuild(self, lost: Sequence[int]) -> None:
        """Restore the data of the lost ranks from the others, leaving all ranks at the same step.

        A lost rank was either wiped, or is a new process that has loaded nothing. Raises
        `UnrecoverableError` if the redundancy does not cover the loss.
        """

    @abstractmethod
    def wipe(self) -> None:
        """Overwrite all of this rank's data with invalid values, to simulate its loss."""

    def roll_back(self) -> bool:
        """Return to the checkpoint in memory, and return False if there is none. Collective."""
        return False

    @property
    def can_reload(self) -> bool:
        """Whether `load` may be called again, because the solve has not overwritten its input."""
        return True

    def renew(self, lost: Sequence[int]) -> None:  # noqa: B027
        """Refresh the redundancy after a `rebuild` that all ranks have finished. Collective."""

    def drain_messages(self) -> None:  # noqa: B027
        """Wait for the messages that were pending when all ranks left `advance`. Collective."""

    def abandon_messages(self) -> None:  # noqa: B027
        """Stop using the buffers in which messages may still arrive after a process's death."""

    def salvage(self) -> Solution | None:
        """Return the solution after a death, if every survivor has it and needs no rebuild."""
        return None


class _Status(Enum):
    """The status of one rank's data: not loaded yet, intact, or lost in a fault."""

    NOT_LOADED = auto()
    INTACT = auto()
    LOST = auto()


class RecoveryLoop:
    """The control flow of a protected solve: load, encode, advance, and rebuild after each loss."""

    def __init__(
        self, state: ProtectedState, group: ProcessGroup, observer: Observer, watch: ErrorWatch
    ) -> None:
        self._state, self._group, self._observer, self._watch = state, group, observer, watch
        self._status = _Status.LOST if group.is_replacement else _Status.NOT_LOADED

    def run(self) -> Solution:
        """Advance the state to its solution, and conclude the process group. Collective.

        The group must be assembled before each call, and only the first call loads the state.
        Raises `UnrecoverableError` if lost ranks cannot be recovered.
        """
        # An overflow shows as a failed residual; a warning from every rank would add nothing.
        with np.errstate(all="ignore"), collecting_garbage(False):
            outcome = self._group.conclude(self._attempt_until_done())
        if isinstance(outcome, Solution):
            return outcome
        raise outcome or UnrecoverableError("every rank that knew the solution was lost")

    def _attempt_until_done(self) -> _Outcome | None:
        """Repeat `_attempt` until it returns a solution or an error.

        Returns None on a standby process that was never needed.
        """
        try:
            if not self._group.await_rank():
                return None
            if self._status is not _Status.INTACT:
                self._observer.enter_phase("recover" if self._group.is_replacement else "generate")
            was_interrupted = False
            while (outcome := self._attempt(was_interrupted)) is None:
                was_interrupted = True
                self._group.await_rank()
        except UnrecoverableError as error:
            return error
        self._observer.enter_phase("verify")
        return outcome

    def _attempt(self, was_interrupted: bool) -> _Outcome | None:
        """Run the solve and return its solution or error, or None if a loss interrupts it.

        Before None is returned, the lost ranks are wiped (a simulated loss) or replaced (a death).
        The next attempt, with `was_interrupted` set, rebuilds their data.
        """
        outcome: _Outcome
        try:
            try:
                self._load_or_rebuild(was_interrupted)
                outcome = self._advance()
            except (InputError, UnrecoverableError) as error:
                outcome = error
            except SimulatedLoss as loss:
                self._simulate_loss(loss)
                return None
            self._group.synchronise()
        except Exception as failure:
            if not self._group.is_process_failure(failure):
                raise
            if solution := self._state.salvage():
                self._group.dissolve()
                return solution
            self._observer.enter_phase("recover")
            self._state.abandon_messages()
            self._group.regroup()
            return None
        return outcome

    def _load_or_rebuild(self, was_interrupted: bool) -> None:
        """Give every rank valid data, by loading the input or by rebuilding the lost ranks."""
        watch = self._watch
        own = self._status, (watch.alarm, watch.is_active)
        statuses, alarms = zip(*self._group.grid.comm.allgather(own), strict=True)
        if _Status.INTACT in statuses:
            watch.alarm, watch.is_active = alarms[statuses.index(_Status.INTACT)]
        lost = [rank for rank, status in enumerate(statuses) if status is _Status.LOST]
        if lost:
            self._observer.lose_ranks(lost)
        if _Status.NOT_LOADED in statuses:
            self._start()
        elif lost or was_interrupted:
            self._rebuild(lost)
        if lost:
            self._observer.recover_at(self._state.step)

    def _rebuild(self, lost: list[int]) -> None:
        try:
            self._state.rebuild(lost)
        except StateLost:
            self._observer.note("the redundant data was unusable, so the input was read again")
        else:
            self._group.synchronise()
            self._status = _Status.INTACT
            self._state.renew(lost)
            return
        self._reload(resumes=True)

    def _reload(self, resumes: bool) -> bool:
        """Load and encode the state again, and return whether it came from a checkpoint on disk."""
        self._status = _Status.NOT_LOADED
        is_resumed = self._state.load(resumes)
        self._group.synchronise()
        self._state.encode()
        self._status = _Status.INTACT
        return is_resumed

    def _advance(self) -> Solution:
        """Advance the state to its solution, and roll it back after each silent error."""
        while True:
            try:
                return self._state.advance()
            except RollBack:
                pass  # The traceback must be gone first, since it keeps old matrices alive.
            self._observer.enter_phase("recover")
            self._state.drain_messages()
            self._roll_back()

    def _roll_back(self) -> None:
        """Return to the checkpoint in memory, or else to the one on disk, or else to the input."""
        alarm = self._watch.alarm
        assert alarm
        alarm.was_rolled_back = True
        if not alarm.has_recurred and self._state.roll_back():
            return
        if not self._state.can_reload:
            self._watch.dismiss()
            self._state.roll_back()
            return
        alarm.has_started_anew = not self._reload(resumes=not alarm.has_recurred)

    def _start(self) -> None:
        plan = self._group.plan
        self._observer.enter_phase("generate")
        if self._state.load(plan.checkpointing.resume):
            self._observer.resume_at(self._state.step)
        self._group.synchronise()
        self._observer.enter_phase("encode" if plan.tolerance else "solve")
        self._state.encode()
        self._status = _Status.INTACT

    def _simulate_loss(self, loss: SimulatedLoss) -> None:
        """Wipe this rank's data if the loss names it. The process then acts as its replacement."""
        self._observer.enter_phase("inject")
        self._state.drain_messages()
        if self._group.rank in loss.ranks:
            self._status = _Status.LOST
            self._state.wipe()
        self._group.synchronise()
        self._observer.enter_phase("recover")
