"""Injection of scheduled faults into a solve, and the log of all lost ranks and their recovery."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from solvemeter.harness.faults.flips import Alarm, Flipped, flip_bit
from solvemeter.harness.faults.schedule import Fault, Flip
from solvemeter.solvers.observer import NeededData, Observer, SimulatedLoss

if TYPE_CHECKING:
    from mpi4py import MPI


@dataclass
class Loss:
    """The record of one loss of ranks, injected or real, and of the time that it cost.

    `time_seconds` is the clock time of the loss, and `redone_seconds` the duration of the work that
    has to be repeated. The fields that default to None are set when the solve resumes. `operation`
    names the solver's own operation that the loss interrupted, if any. The table of faults has a
    column of its own for one of them, `during_catch_up`.
    """

    ranks: tuple[int, ...]
    step: int
    time_seconds: float
    injected: bool
    during_checkpoint: bool
    resumed_step: int | None = None
    recovery_seconds: float | None = None
    redone_seconds: float | None = None
    during_catch_up: bool = False
    operation: str = ""

    @property
    def is_recovered(self) -> bool:
        """Whether the solve has resumed after this loss."""
        return self.resumed_step is not None


@dataclass
class FaultLog:
    """The fault injector's state: the pending faults, the losses so far and the solve's progress.

    The log represents the world outside the solver, so an injected fault does not wipe it.
    """

    pending: list[Fault]
    losses: list[Loss] = field(default_factory=list)
    step: int = 0
    step_times_seconds: dict[int, float] = field(default_factory=dict)
    checkpoints_begun: int = 0
    phase: str = ""
    interrupted_phase: str = ""
    recovery_began_seconds: float = 0.0
    resumed_from_step: int | None = None
    restart_lost_seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    operation: str = ""
    missed_checkpoints: dict[int, str] = field(default_factory=dict)
    pending_flips: list[Flip] = field(default_factory=list)
    flips: list[Flipped] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)
    #: The number of flips that had been injected when the last checkpoint passed its check.
    flips_checked: int = 0
    #: The phases that a user's solver named itself, which count as solving.
    own_phases: list[str] = field(default_factory=list)


class FaultInjector(Observer):
    """A solver observer that injects the scheduled faults and logs every loss and recovery.

    `barrier` must return when all ranks have called it, and raise if a rank is dead. If `is_victim`
    is given, it says whether this process is among a fault's ranks, and such a process kills itself
    with SIGKILL. Otherwise `SimulatedLoss` makes the solver wipe the state of those ranks.
    `steps_are_estimated` says that the solver does not know its number of steps in advance.
    """

    def __init__(
        self,
        faults: Sequence[Fault],
        barrier: Callable[[], None],
        clock_seconds: Callable[[], float] = time.monotonic,
        is_victim: Callable[[Sequence[int]], bool] | None = None,
        steps_are_estimated: bool = False,
    ) -> None:
        self.log = FaultLog(list(faults))
        self._barrier, self._clock_seconds, self._is_victim = barrier, clock_seconds, is_victim
        self._earlier_seconds: float | None = None
        self._steps, self._steps_are_estimated = 0, steps_are_estimated

    def schedule_flips(self, flips: Sequence[Flip], comm: Callable[[], "MPI.Intracomm"]) -> None:
        """Add bit flips to the faults. `comm` returns the communicator of the solve's ranks."""
        self.log.pending_flips, self._comm = list(flips), comm

    def restart_after(self, earlier_log: FaultLog | None, earlier_seconds: float) -> None:
        """Adopt the fault log of the earlier attempts, if there is one, after the job restarted.

        `earlier_seconds` is their total duration. The time lost is added up when the solve phase
        begins.
        """
        self.log, self._earlier_seconds = earlier_log or self.log, earlier_seconds
        self.log.resumed_from_step = None

    def enter_phase(self, name: str) -> None:
        log = self.log
        if name == "recover" and log.phase != "recover":
            log.interrupted_phase = log.phase
            log.recovery_began_seconds = self._clock_seconds()
        if name == "checkpoint":
            log.checkpoints_begun += 1
            # A checkpoint precedes `reach_step`, so `log.step` should still be the previous step.
            # An operation has already advanced it, which is undone here.
            log.step, log.operation = log.step - bool(log.operation), ""
        if name == "solve" and self._earlier_seconds is not None:
            self._count_restart(self._earlier_seconds)
        log.phase = name

    def reach_step(self, step: int, steps: int) -> None:
        self._reach(step, "")
        self._steps = steps
        if self.log.alarms and step >= self.log.alarms[-1].step:
            self._catch_up()
        if self.log.pending:
            self._inject_first(self._is_due, step, False)

    def expose_data(self, needed: NeededData) -> None:
        log = self.log
        for flip in [each for each in log.pending_flips if self._is_due(each.moment)]:
            comm, (rank,) = self._comm(), flip.moment.ranks
            own = flip_bit(needed(), flip) if comm.rank == rank else None
            if flipped := comm.allgather(own)[rank]:
                bit, value = flipped
                log.pending_flips.remove(flip)
                log.flips.append(Flipped(rank, log.step, self._clock_seconds(), bit, value.hex()))

    def suspect_error(self, step: int) -> None:
        log = self.log
        if not log.alarms or log.alarms[-1].is_settled:
            log.alarms.append(Alarm(step, self._clock_seconds()))
        log.alarms[-1].step, log.alarms[-1].caught_up_seconds = step, None
        # An older flip has passed a check, so it is blamed only if there is no newer one.
        for flips in (log.flips[log.flips_checked :], log.flips):
            if blamed := [flip for flip in flips if flip.alarm in (None, len(log.alarms) - 1)]:
                break
        for flip in blamed:
            flip.alarm = len(log.alarms) - 1
        log.checkpoints_begun -= log.phase == "checkpoint"  # That checkpoint is not taken.

    def settle_error(self, outcome: str | None) -> None:
        if self.log.alarms:
            self._catch_up()
            self.log.alarms[-1].is_settled, self.log.alarms[-1].outcome = True, outcome

    def begin_operation(self, name: str, step: int) -> None:
        self._reach(step, name)

    def reach_middle_of_operation(self, name: str, number: int) -> None:
        moment = (name, number)
        self._inject_first(lambda fault: (fault.unit, fault.when) == moment, self.log.step, False)

    def reach_middle_of_checkpoint(self) -> None:
        self.log.flips_checked = len(self.log.flips)
        moment = ("checkpoint", self.log.checkpoints_begun)
        step = self.log.step + 1
        self._inject_first(lambda fault: (fault.unit, fault.when) == moment, step, True)

    def miss_checkpoint(self, step: int, cause: str) -> None:
        self.log.missed_checkpoints[step] = cause

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        log = self.log
        expected = {rank for loss in self._unrecovered_losses() for rank in loss.ranks}
        if others := tuple(rank for rank in ranks if rank not in expected):
            in_checkpoint = log.interrupted_phase == "checkpoint"
            step, seconds = log.step + in_checkpoint, log.recovery_began_seconds
            self._add_loss(Loss(others, step, seconds, False, in_checkpoint))

    def recover_at(self, step: int) -> None:
        log = self.log
        for loss in self._unrecovered_losses():
            loss.resumed_step = step
            loss.recovery_seconds = self._clock_seconds() - log.recovery_began_seconds
            redoes_work = step < loss.step or loss.operation
            lost_work_began = log.step_times_seconds.get(step) if redoes_work else None
            loss.redone_seconds = loss.time_seconds - (lost_work_began or loss.time_seconds)

    def resume_at(self, step: int) -> None:
        self.log.resumed_from_step = step

    def note(self, text: str) -> None:
        self.log.notes.append(text)

    def _is_due(self, fault: Fault) -> bool:
        return fault.is_due(self.log.step, self._steps, self._steps_are_estimated)

    def _catch_up(self) -> None:
        """Record that the solve has made up for its last alarm, unless that is already known."""
        alarm = self.log.alarms[-1]
        alarm.caught_up_seconds = alarm.caught_up_seconds or self._clock_seconds()

    def _reach(self, step: int, operation: str) -> None:
        self.log.step, self.log.operation = step, operation
        self.log.step_times_seconds[step] = self._clock_seconds()

    def _add_loss(self, loss: Loss) -> None:
        loss.operation = self.log.operation
        loss.during_catch_up = loss.operation == "catch-up"
        self.log.losses.append(loss)

    def _count_restart(self, earlier_seconds: float) -> None:
        """Add up the time lost to a restart, and mark the outstanding losses as recovered.

        The lost time is the time since the checkpoint from which the solve resumes, and is added to
        `log.restart_lost_seconds`. Without a checkpoint, that total becomes `earlier_seconds`, the
        duration of all earlier attempts.
        """
        log, step = self.log, self.log.resumed_from_step or 0
        saved_times = [
            seconds for done, seconds in log.step_times_seconds.items() if 0 < done <= step
        ]
        if saved_times:
            log.restart_lost_seconds += self._clock_seconds() - max(saved_times)
        else:
            log.restart_lost_seconds = earlier_seconds
        self._earlier_seconds = None
        self.recover_at(step)

    def _unrecovered_losses(self) -> list[Loss]:
        return [loss for loss in self.log.losses if not loss.is_recovered]

    def _inject_first(
        self, is_due: Callable[[Fault], bool], step: int, in_checkpoint: bool
    ) -> None:
        """Inject the first pending fault that is due, if any. All ranks must call this together.

        The loss is logged at `step`. Then either the fault's ranks kill themselves, or every rank
        raises `SimulatedLoss`.
        """
        fault = next(filter(is_due, self.log.pending), None)
        if fault is None:
            return
        self._barrier()
        self.log.pending.remove(fault)
        self._add_loss(Loss(fault.ranks, step, self._clock_seconds(), True, in_checkpoint))
        if self._is_victim is None:
            raise SimulatedLoss(fault.ranks)
        if self._is_victim(fault.ranks):
            os.kill(os.getpid(), signal.SIGKILL)
        # The survivors detect the deaths through MPI, as they would detect a real failure.
        self.enter_phase("recover")
        self._barrier()
