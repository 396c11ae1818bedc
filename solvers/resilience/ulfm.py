"""Surviving the death of processes, through MPI's User-Level Failure Mitigation (ULFM).

One rule keeps the survivors together: a process that meets an error revokes its communicators,
which frees the others from whatever they wait for, and all meet at their next agreement.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple, cast

from mpi4py import MPI

from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.errors import UnrecoverableError
from solvemeter.solvers.resilience.team import Result, Team

_STANDBY_POLL_SECONDS = 0.01
_DEATH_ERRORS = (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING, MPI.ERR_REVOKED)


class _Roll(NamedTuple):
    rank: int | None
    grid: Grid | None
    vacancies: int
    is_over: bool


class MortalTeam(Team):
    """Processes past the plan's ranks stand by to replace the dead; after them, more are spawned.

    `welcome` is called on all living processes whenever they have changed. `deadline` wraps every
    stretch in which a fault of the MPI library could leave them waiting for ever. A process that
    `spawn_command` starts builds its team on `join_parents()`, with `spawned` set.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        plan: Plan,
        *,
        spawn_command: Sequence[str],
        spawned: bool = False,
        welcome: Callable[[MPI.Intracomm], None] = lambda comm: None,
        deadline: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        super().__init__(comm, plan)
        self._spawn_command, self._welcome, self._deadline = spawn_command, welcome, deadline
        self.rank = comm.rank if comm.rank < plan.ranks and not spawned else None
        self.is_replacement = self.rank is None
        self.has_seen_death = spawned
        self.standby_processes: list[int] = []
        self._is_over = self._owes_vote = False
        self._shortfall: UnrecoverableError | None = None

    def assemble(self) -> None:
        with self._deadline():
            self._fill_places()

    def synchronise(self) -> None:
        if not _agree(self.grid.comm, True):
            self._owes_vote = False
            raise MPI.Exception(MPI.ERR_PROC_FAILED)

    def confirm(self) -> None:
        self.synchronise()

    def notice_deaths(self) -> None:
        if _count_dead(self.grid.comm):
            raise MPI.Exception(MPI.ERR_PROC_FAILED)

    def await_place(self) -> bool:
        while self.rank is None and not self._is_over:
            while _count_dead(self.everyone) < self.plan.ranks and not self.everyone.Is_revoked():
                time.sleep(_STANDBY_POLL_SECONDS)
            self._start_again()
        if self._shortfall:
            raise self._shortfall
        return not self._is_over

    def blames_death(self, failure: Exception) -> bool:
        return _blames_death(failure, self.grid.comm)

    def regroup(self) -> None:
        self.has_seen_death = True
        with self._deadline():
            for comm in self.grid.communicators():
                comm.Revoke()
            if self._owes_vote:
                _agree(self.grid.comm, False)
        self._start_again()

    def conclude(self, outcome: Result | None) -> Result | None:
        if not self._is_over:
            self._is_over = True
            self._start_again()

        def share(comm: MPI.Intracomm) -> Result | None:
            known = comm.allgather(outcome is not None)
            if all(known) or not any(known):
                return outcome
            return cast(Result, comm.bcast(outcome, known.index(True)))

        return self.persist(share)

    def persist(self, action: Callable[[MPI.Intracomm], Result]) -> Result:
        has_changed = False
        while True:
            succeeded = False
            try:
                if has_changed:
                    self._welcome(self.everyone)
                result = action(self.everyone)
                succeeded = True
            except Exception as failure:
                if not _blames_death(failure, self.everyone):
                    raise
                self.everyone.Revoke()
            if _agree(self.everyone, succeeded):
                return result
            has_changed = self.has_seen_death = True
            with self._deadline():
                self._shrink()

    def _start_again(self) -> None:
        with self._deadline():
            self._shrink()
            self._fill_places()

    def _shrink(self) -> None:
        size = self.everyone.size
        self.everyone.Revoke()
        self.everyone = cast(MPI.Intracomm, self.everyone.Shrink())
        self.has_seen_death |= self.everyone.size < size

    def _fill_places(self) -> None:
        while (roll := self.persist(self._call_roll)).vacancies:
            try:
                self._spawn(roll.vacancies)
            except MPI.Exception as failure:
                self._is_over = True
                self._shortfall = UnrecoverableError(
                    f"no standby rank is left, and MPI could not start another ({failure}); "
                    "launch the job with more ranks"
                )
                self._shrink()
        self._is_over = roll.is_over
        if roll.grid:
            self.rank, self.grid, self._owes_vote = roll.rank, roll.grid, True

    def _call_roll(self, comm: MPI.Intracomm) -> _Roll:
        answers = comm.allgather((self.rank, self._is_over))
        self._welcome(comm)
        if any(is_over for _, is_over in answers):
            return _Roll(None, None, 0, True)
        vacant = sorted(set(range(self.plan.ranks)) - {rank for rank, _ in answers})
        standby = [process for process, (rank, _) in enumerate(answers) if rank is None]
        if len(standby) < len(vacant):
            return _Roll(None, None, len(vacant) - len(standby), False)
        self.standby_processes = standby[len(vacant) :]
        rank = dict(zip(standby, vacant, strict=False)).get(comm.rank, self.rank)
        return _Roll(rank, Grid(comm, self.plan, rank), 0, False)

    def _spawn(self, count: int) -> None:
        program, *arguments = self._spawn_command
        self.everyone = self.everyone.Spawn(program, arguments, count).Merge(high=False)


def join_parents() -> MPI.Intracomm | None:
    """In a spawned process, the communicator of the team that it joins."""
    parents = MPI.Comm.Get_parent()
    return parents.Merge(high=True) if parents else None


def _count_dead(comm: MPI.Intracomm) -> int:
    # A bare handle, so that a wrapped communicator does not record every poll.
    bare = MPI.Intracomm(comm)
    with suppress(MPI.Exception):
        bare.Iprobe(bare.rank)  # MPI hears of deaths only while it is called.
    dead = bare.Get_failed()
    count = dead.size
    dead.free()
    return count


def _agree(comm: MPI.Intracomm, vote: bool) -> bool:
    """True if all are alive and vote yes. Every survivor gets the same answer."""
    try:
        return bool(comm.Agree(vote))
    except MPI.Exception as failure:
        if failure.Get_error_class() not in _DEATH_ERRORS:
            raise
        return False


def _blames_death(failure: Exception, comm: MPI.Intracomm) -> bool:
    """A collective cut short by a death can return garbage and no error, so any error may follow.

    The garbage does no harm: nothing is kept until an agreement has shown that all are alive.
    """
    if isinstance(failure, MPI.Exception) and failure.Get_error_class() in _DEATH_ERRORS:
        return True
    return _count_dead(comm) > 0 or comm.Is_revoked()
