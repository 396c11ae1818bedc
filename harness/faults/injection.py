"""Striking the scheduled faults, and keeping the account of every loss."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from solvemeter.harness.faults.schedule import Fault
from solvemeter.solvers.observer import Observer, SimulatedLoss


@dataclass
class Loss:
    ranks: tuple[int, ...]
    step: int
    time_seconds: float
    injected: bool
    during_checkpoint: bool
    resumed_step: int | None = None
    recovery_seconds: float | None = None
    redone_seconds: float | None = None


@dataclass
class Journal:
    """The injector's memory. It stands for the outside world, so no fault wipes it."""

    pending: list[Fault]
    losses: list[Loss] = field(default_factory=list)
    step: int = 0
    step_times_seconds: dict[int, float] = field(default_factory=dict)
    checkpoints_begun: int = 0
    phase: str = ""
    interrupted_phase: str = ""
    recovery_began_seconds: float = 0.0
    resumed_from_step: int | None = None
    notes: list[str] = field(default_factory=list)


class FaultInjector(Observer):
    """With `kill`, victims die by SIGKILL; otherwise the solver is told to wipe them.

    `meet` returns when all ranks have called it, and fails if one is dead. `rank` tells this
    process's current place.
    """

    def __init__(
        self,
        faults: Sequence[Fault],
        *,
        kill: bool,
        meet: Callable[[], None],
        rank: Callable[[], int | None],
        clock_seconds: Callable[[], float],
    ) -> None:
        self.journal = Journal(list(faults))
        self._kill, self._meet, self._rank, self._clock_seconds = kill, meet, rank, clock_seconds

    def enter_phase(self, name: str) -> None:
        journal = self.journal
        if name == "recover" and journal.phase != "recover":
            journal.interrupted_phase = journal.phase
            journal.recovery_began_seconds = self._clock_seconds()
        journal.checkpoints_begun += name == "checkpoint"
        journal.phase = name

    def reach_step(self, step: int, steps: int) -> None:
        self.journal.step = step
        self.journal.step_times_seconds[step] = self._clock_seconds()
        self._strike_first(lambda fault: fault.step(steps) == step, step, False)

    def reach_middle_of_checkpoint(self) -> None:
        moment = ("checkpoint", self.journal.checkpoints_begun)
        step = self.journal.step + 1
        self._strike_first(lambda fault: (fault.unit, fault.when) == moment, step, True)

    def lose_ranks(self, ranks: Sequence[int]) -> None:
        journal = self.journal
        expected = {rank for loss in self._open_losses() for rank in loss.ranks}
        if others := tuple(rank for rank in ranks if rank not in expected):
            in_checkpoint = journal.interrupted_phase == "checkpoint"
            step, seconds = journal.step + in_checkpoint, journal.recovery_began_seconds
            journal.losses.append(Loss(others, step, seconds, False, in_checkpoint))

    def recover_at(self, step: int) -> None:
        journal = self.journal
        for loss in self._open_losses():
            loss.resumed_step = step
            loss.recovery_seconds = self._clock_seconds() - journal.recovery_began_seconds
            lost_work_began = journal.step_times_seconds.get(step) if step < loss.step else None
            loss.redone_seconds = loss.time_seconds - (lost_work_began or loss.time_seconds)

    def resume_at(self, step: int) -> None:
        self.journal.resumed_from_step = step

    def note(self, text: str) -> None:
        self.journal.notes.append(text)

    def _open_losses(self) -> list[Loss]:
        return [loss for loss in self.journal.losses if loss.resumed_step is None]

    def _strike_first(
        self, is_due: Callable[[Fault], bool], step: int, in_checkpoint: bool
    ) -> None:
        fault = next(filter(is_due, self.journal.pending), None)
        if fault is None:
            return
        self._meet()
        self.journal.pending.remove(fault)
        loss = Loss(fault.ranks, step, self._clock_seconds(), True, in_checkpoint)
        self.journal.losses.append(loss)
        if not self._kill:
            raise SimulatedLoss(fault.ranks)
        if self._rank() in fault.ranks:
            os.kill(os.getpid(), signal.SIGKILL)
        # The survivors learn of the deaths from MPI, as they would of any other.
        self.enter_phase("recover")
        self._meet()
