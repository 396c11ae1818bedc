"""A process group that survives deaths, through MPI's User-Level Failure Mitigation (ULFM).

One rule keeps the survivors together: a process that meets an error revokes its communicators. That
interrupts whatever the others are waiting for, and all of them meet at their next agreement.

Open MPI crashes if it learns of a death or a revocation while it builds a communicator. So
communicators are rebuilt only after a death, and a new one is not revoked until all processes have
agreed on it.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple, cast

import numpy as np

from solvemeter.errors import UnrecoverableError
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.resilience.process_group import ProcessGroup, Result

_STANDBY_POLL_SECONDS = 0.01
_FAILURE_ERRORS = (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING, MPI.ERR_REVOKED)


class _Membership(NamedTuple):
    """The result of assigning ranks: this process's rank and grid, and the unfilled ranks.

    `vacancies` counts the ranks that no standby process can fill, and `is_over` says that the solve
    has ended. In both cases there is no grid.
    """

    rank: int | None
    grid: Grid | None
    vacancies: int
    is_over: bool


class UlfmProcessGroup(ProcessGroup):
    """A process group that replaces dead processes, first from standby and then by spawning.

    The processes beyond the plan's ranks are the ones that stand by. `on_change` is called on all
    living processes whenever their set has changed. `deadline` wraps every section in which a fault
    of the MPI library could leave them waiting for ever. A process that `spawn_command` starts
    builds its group on `join_parents()`, with `spawned` set.
    """

    processes_can_die = True

    def __init__(
        self,
        comm: Comm,
        plan: Plan,
        spawn_command: Sequence[str],
        spawned: bool,
        on_change: Callable[[Comm], None],
        deadline: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(comm, plan)
        self._spawn_command, self._on_change, self._deadline = spawn_command, on_change, deadline
        self.rank = comm.rank if comm.rank < plan.ranks and not spawned else None
        self.is_replacement = self.rank is None
        self.has_lost_process = spawned
        self.standby_processes: list[int] = []
        self._is_over = self._agreement_pending = False
        self._spawn_error: UnrecoverableError | None = None

    def assemble(self) -> None:
        with self._deadline():
            self._fill_vacant_ranks()

    def synchronise(self) -> None:
        if not _agree(self.grid.comm, True):
            self._agreement_pending = False
            raise MPI.Exception(MPI.ERR_PROC_FAILED)

    def confirm(self) -> None:
        self.synchronise()

    def detect_failures(self) -> None:
        if _count_dead(self.grid.comm):
            raise MPI.Exception(MPI.ERR_PROC_FAILED)

    def await_rank(self) -> bool:
        while self.rank is None and not self._is_over:
            self._is_over = _agree_nonblocking(self.everyone, _STANDBY_POLL_SECONDS)
            if not self._is_over:
                self._rebuild()
        if self._spawn_error:
            raise self._spawn_error
        return not self._is_over

    def is_process_failure(self, failure: Exception) -> bool:
        return is_process_failure(failure, self.grid.comm)

    def regroup(self) -> None:
        self.has_lost_process = True
        with self._deadline():
            for comm in self.grid.communicators():
                comm.Revoke()
            if self._agreement_pending:
                _agree(self.grid.comm, False)
            self.everyone.Revoke()
            _agree_nonblocking(self.everyone, vote=False)
        self._rebuild()

    def dissolve(self) -> None:
        self._is_over = True
        self.regroup()

    def conclude(self, outcome: Result | None) -> Result | None:
        self.standby_processes = []  # From here on, every process takes part.
        if not self._is_over:
            self._is_over = True
            with self._deadline():
                all_alive = _agree_nonblocking(self.everyone)
            if not all_alive:
                self._rebuild()

        def share(comm: Comm) -> Result | None:
            known = comm.allgather(outcome is not None)
            if all(known) or not any(known):
                return outcome
            return cast(Result, comm.bcast(outcome, known.index(True)))

        return self.run_collective(share)

    def run_collective(self, action: Callable[[Comm], Result]) -> Result:
        has_changed = False
        while True:
            succeeded = False
            try:
                if has_changed:
                    self._on_change(self.everyone)
                result = action(self.everyone)
                succeeded = True
            except Exception as failure:
                if not is_process_failure(failure, self.everyone):
                    raise
                self.everyone.Revoke()
            if _agree(self.everyone, succeeded):
                return result
            has_changed = self.has_lost_process = True
            with self._deadline():
                self._shrink()

    def _rebuild(self) -> None:
        with self._deadline():
            self._shrink()
            self._fill_vacant_ranks()

    def _shrink(self) -> None:
        """Replace `everyone` with a communicator of the processes that are still alive."""
        size = self.everyone.size
        self.everyone.Revoke()
        self.everyone = cast(Comm, self.everyone.Shrink())
        self.has_lost_process |= self.everyone.size < size
        _agree(self.everyone, True)

    def _fill_vacant_ranks(self) -> None:
        while (members := self.run_collective(self._assign_ranks)).vacancies:
            try:
                self._spawn(members.vacancies)
            except MPI.Exception as failure:
                self._is_over = True
                self._spawn_error = UnrecoverableError(
                    f"no standby rank is left, and MPI could not start another ({failure}); "
                    "launch the job with more ranks"
                )
                self._shrink()
        self._is_over = members.is_over
        if members.grid:
            self.rank, self.grid, self._agreement_pending = members.rank, members.grid, True

    def _assign_ranks(self, comm: Comm) -> _Membership:
        """Give the vacant ranks to standby processes and build the grid, if there are enough.

        With too few, the result only counts the missing processes. If any process knows that the
        solve is over, it says only that. Collective.
        """
        answers = comm.allgather((self.rank, self._is_over))
        self._on_change(comm)
        if any(is_over for _, is_over in answers):
            return _Membership(None, None, 0, True)
        vacant = sorted(set(range(self.plan.ranks)) - {rank for rank, _ in answers})
        standby = [process for process, (rank, _) in enumerate(answers) if rank is None]
        if len(standby) < len(vacant):
            return _Membership(None, None, len(vacant) - len(standby), False)
        self.standby_processes = standby[len(vacant) :]
        rank = dict(zip(standby, vacant, strict=False)).get(comm.rank, self.rank)
        return _Membership(rank, Grid(comm, self.plan, rank), 0, False)

    def _spawn(self, count: int) -> None:
        program, *arguments = self._spawn_command
        self.everyone = self.everyone.Spawn(program, arguments, count).Merge(high=False)


def join_parents() -> Comm | None:
    """Merge a spawned process with its parents, and return the communicator of them all.

    Returns None in a process that was not spawned.
    """
    parents = MPI.Comm.Get_parent()
    return parents.Merge(high=True) if parents else None


def _count_dead(comm: Comm) -> int:
    # Use a bare handle, so that a wrapped communicator does not record every poll.
    bare = MPI.Intracomm(comm)
    with suppress(MPI.Exception):
        bare.Iprobe(bare.rank)  # MPI learns of deaths only while it is called.
    dead = bare.Get_failed()
    count = dead.size
    dead.free()
    return count


def _agree(comm: Comm, vote: bool) -> bool:
    """Return whether all processes are alive and vote True. Every survivor gets the same answer."""
    try:
        return bool(comm.Agree(vote))
    except MPI.Exception as failure:
        if failure.Get_error_class() not in _FAILURE_ERRORS:
            raise
        return False


def _agree_nonblocking(comm: Comm, poll_seconds: float = 0, vote: bool = True) -> bool:
    """Wait for an agreement by `Iagree`, and return whether all are alive and vote True.

    With `poll_seconds`, the process sleeps between polls. A standby process waits here for as long
    as the solve goes well.
    """
    bare, votes = MPI.Intracomm(comm), np.array(vote, np.intc)
    try:
        request = bare.Iagree(votes)
        while poll_seconds and not (request.Test() or bare.Is_revoked()):
            time.sleep(poll_seconds)
        request.Wait()
    except MPI.Exception as failure:
        if failure.Get_error_class() not in _FAILURE_ERRORS:
            raise
        return False
    return bool(votes)


def is_process_failure(failure: Exception, comm: Comm) -> bool:
    """Return whether the death of a process in `comm` explains the exception `failure`.

    This is true for ULFM's own errors, and for any exception once `comm` is revoked or has a known
    death. A collective that a death interrupts can return garbage without an error, so any
    exception may follow. The garbage does no harm, because nothing is kept until an agreement has
    shown that all processes are alive.
    """
    if isinstance(failure, MPI.Exception) and failure.Get_error_class() in _FAILURE_ERRORS:
        return True
    return _count_dead(comm) > 0 or comm.Is_revoked()
