"""Exact state reconstruction, which rebuilds CG's lost vectors from copies of search directions.

Two successive search directions determine the rest of the state (Chen, 2011; Pachajoa, Levonyak
and Gansterer, 2018). On the lost rows F, with the surviving rows S:

    r[F] = D·(p[F] - β·previous p[F])
    A[F, F]·x[F] = b[F] - r[F] - A[F, S]·x[S]

Each rank's part of the two directions has a copy on the next `tolerance` ranks. Sending it costs
far more than the halo, so it is renewed only at an interval (Pachajoa, Pacher, Levonyak and
Gansterer, 2020). In between, each rank keeps the halo entries that it has sent. With those, the
lost ranks alone bring their r and p up to date, and no other rank redoes an iteration.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from solvemeter.kernels.arrays import Doubles, Reals, poison
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import MPI
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import first_survivor
from solvemeter.solvers.sparse.cg import Companion, Vectors, solve_to, start_from_residual
from solvemeter.solvers.sparse.checkpoints import VectorProtection
from solvemeter.solvers.sparse.halo import Halo
from solvemeter.solvers.sparse.iterate import Iterate
from solvemeter.solvers.sparse.matrix import LINE, allocate_lines
from solvemeter.solvers.sparse.plan import IterativePlan

_TAG = 2
#: The solve for the lost part of x stops at this fraction of the whole solve's goal.
_INNER_ACCURACY = 1e-3

#: The parts of one search direction that a rank holds for others, by their owner.
_Copies = dict[int, Doubles]


@dataclass
class _Record:
    """The iteration `step` of the last copied direction, and the coefficients since then.

    `beta` is the one that formed that direction. `later` has α and β of each iteration after it.
    """

    step: int
    beta: float
    later: list[tuple[float, float]] = field(default_factory=list)


class Reconstruction(VectorProtection):
    """CG's protection by exact state reconstruction.

    An iteration changes the state only after all ranks have confirmed the messages that it needs,
    so that the survivors of a death are all at the same iteration.
    """

    def __init__(
        self, iterate: Iterate, plan: IterativePlan, group: ProcessGroup, observer: Observer
    ) -> None:
        super().__init__(iterate, plan, group, observer)
        rank, ranks = self.halo.comm.rank, plan.ranks
        owners = [(rank - distance) % ranks for distance in range(1, plan.tolerance + 1)]
        lengths = {owner: iterate.outline.counts[owner].rows for owner in owners}
        self._free = [
            {owner: allocate_lines(-(-n // LINE)).reshape(-1)[:n] for owner, n in lengths.items()}
            for _ in range(4)
        ]
        #: The confirmed copies, by iteration, and those that are not confirmed yet.
        self._copies: dict[int, _Copies] = {}
        self._arrived: dict[int, _Copies] = {}
        self._outboxes = [self.halo.new_outbox() for _ in range(plan.copy_interval + 1)]
        self._record: _Record | None = None
        self._is_encoding = False
        #: The α with which the current iteration has changed r, or None if it has not.
        self._applied_alpha: float | None = None

    @property
    def can_recover(self) -> bool:
        return self._record is not None

    def multiply(self, p: Doubles, q: Doubles, step: int) -> float:
        assert self._record
        self.enter_part("product", step)
        is_copied = step > self._record.step and self._steps_to_copy(step) <= 1
        requests = self._start_copying(p, step) if is_copied else []
        pq = self.halo.multiply(p, q, self._outbox(step))
        if requests:
            MPI.Request.Waitall(requests)
        return pq

    def before_residual(self, alpha: float, step: int) -> None:
        super().before_residual(alpha, step)
        assert self._record
        self.group.confirm()
        self._copies |= self._arrived
        if self._arrived and self._steps_to_copy(step) == 0:
            self._renew_record(step, self._record.later[-1][1])
        self._arrived, self._applied_alpha = {}, alpha

    def before_direction(self, alpha: float, beta: float, step: int) -> None:
        assert self._record
        self.group.confirm()
        self._record.later.append((alpha, beta))
        self._applied_alpha = None

    def encode(self) -> None:
        """Copy p, and p - z in place of the previous direction, for which β is then 1."""
        vectors, step = self.iterate.vectors, self.iterate.current.step
        self._discard_unconfirmed()
        np.multiply(vectors.r, self.halo.matrix.inverse_diagonal, out=vectors.q)
        np.subtract(vectors.p, vectors.q, out=vectors.q)
        requests = self._start_copying(vectors.q, step - 1) + self._start_copying(vectors.p, step)
        MPI.Request.Waitall(requests)
        self._is_encoding = True

    def commit(self) -> None:
        if self._is_encoding:
            self._free += self._copies.values()
            self._copies, self._arrived, self._is_encoding = self._arrived, {}, False
            self._renew_record(self.iterate.current.step, 1.0)

    def before_restart(self) -> None:
        self._record = None

    def recover(self, lost: Sequence[int]) -> None:
        iterate, comm, vectors = self.iterate, self.halo.comm, self.iterate.vectors
        if self._applied_alpha is not None:  # A death has cut the iteration short.
            vectors.r += self._applied_alpha * vectors.q
            self._applied_alpha = None
        self._is_encoding = False
        known = self._record, iterate.current
        record, progress = comm.bcast(known, first_survivor(self.group.grid, lost))
        if comm.rank in lost:
            iterate.current = progress
        if with_rows := [rank for rank in lost if iterate.outline.counts[rank].rows]:
            self._fetch_directions(record, lost)
            self._catch_up(record, with_rows)
            self._solve_for_x(with_rows)
        # After a sudden convergence, the rounding errors of the rebuilt r can exceed r itself.
        if iterate.is_skewed():
            self.group.confirm()
            self.before_restart()
            start_from_residual(vectors, iterate.current, self.halo)
        self.encode()
        gap = iterate.check(0).gap
        self.group.synchronise()
        iterate.current.allowed_gap = float(gap) if gap < np.inf else 0
        self.commit()

    def needed_data(self) -> list[Reals]:
        return [part for copies in self._copies.values() for part in copies.values()]

    def wipe(self) -> None:
        super().wipe()
        poison(*self._outboxes)
        self._record = self._applied_alpha = None

    def _steps_to_copy(self, step: int) -> int:
        """Return the iterations from `step` until the next one that completes a pair of copies."""
        assert self._record
        return self._record.step + self.plan.copy_interval - step

    def _outbox(self, step: int) -> Doubles:
        return self._outboxes[step % len(self._outboxes)]

    def _holders(self, owner: int) -> list[int]:
        return [
            (owner + distance) % self.plan.ranks for distance in range(1, self.plan.tolerance + 1)
        ]

    def _start_copying(self, direction: Doubles, step: int) -> list["MPI.Request"]:
        """Start sending this rank's part of a direction to its holders, and receiving others'."""
        comm = self.halo.comm
        self._arrived[step] = copies = self._arrived.get(step) or self._spare_copies()
        requests = [
            comm.Irecv(piece, owner, _TAG)
            for owner, part in copies.items()
            for piece in messages.pieces(part)
        ]
        for holder in self._holders(comm.rank):
            requests += (comm.Isend(piece, holder, _TAG) for piece in messages.pieces(direction))
        return requests

    def _spare_copies(self) -> _Copies:
        """Return unused room for one direction's copies, and allocate it if none is left."""
        if self._free:
            return self._free.pop()
        like = next(iter((self._copies | self._arrived).values()))
        return {owner: np.empty_like(part) for owner, part in like.items()}

    def _discard_unconfirmed(self) -> None:
        """Forget the copies that are not confirmed. Their messages may still be under way."""
        self.group.abandon(self._arrived)
        self._arrived = {}

    def _renew_record(self, step: int, beta: float) -> None:
        self._record = _Record(step, beta)
        self._free += [self._copies.pop(old) for old in list(self._copies) if old < step - 1]

    def _fetch_directions(self, record: _Record, lost: Sequence[int]) -> None:
        """Give each lost rank its p and r of the recorded iteration, from a surviving holder."""
        comm, vectors = self.halo.comm, self.iterate.vectors
        for owner in lost:
            holder = next(rank for rank in self._holders(owner) if rank not in lost)
            for step, vector in ((record.step - 1, vectors.r), (record.step, vectors.p)):
                for piece in messages.pieces(vector) if comm.rank == owner else ():
                    comm.Recv(piece, holder, _TAG)
                for piece in (
                    messages.pieces(self._copies[step][owner]) if comm.rank == holder else ()
                ):
                    comm.Send(piece, owner, _TAG)
        if comm.rank in lost:
            vectors.r[:] = (vectors.p - record.beta * vectors.r) / self.halo.matrix.inverse_diagonal

    def _catch_up(self, record: _Record, lost: Sequence[int]) -> None:
        """Repeat the iterations since the record on the lost ranks, with the stored halos."""
        vectors, kernels = self.iterate.vectors, self.halo.matrix.kernels
        for step, (alpha, beta) in enumerate(record.later, record.step):
            if self.halo.comm.rank not in lost:
                self.halo.send(self._outbox(step), lost)
                continue
            self.halo.multiply(vectors.p, vectors.q, among=lost)
            kernels.update_residual(alpha, vectors.q, vectors.r)
            kernels.update_direction(0, beta, vectors.r, vectors.x, vectors.p)

    def _solve_for_x(self, lost: Sequence[int]) -> None:
        """Solve for the lost ranks' part of x, by CG on their diagonal block."""
        iterate, matrix, vectors = self.iterate, self.halo.matrix, self.iterate.vectors
        is_lost, inner = self.halo.comm.rank in lost, Vectors(matrix.counts.rows)
        if is_lost:
            vectors.x[:] = 0
        self.halo.multiply(vectors.x, vectors.q)
        if is_lost:
            inner.r[:] = matrix.b - vectors.r - vectors.q
        goal = _INNER_ACCURACY * self.plan.rtol * iterate.outline.b_norm
        solve_to(goal, self.plan.iteration_limit, inner, _DiagonalBlock(self.halo, lost))
        if is_lost:
            vectors.x[:] = inner.x


class _DiagonalBlock(Companion):
    """The product with the block of A in the rows and columns of the `lost` ranks.

    The other ranks keep their vectors at zero, and only join the sums.
    """

    def __init__(self, halo: Halo, lost: Sequence[int]) -> None:
        super().__init__(halo)
        self._lost, self._zeros = lost, halo.new_outbox()

    def multiply(self, p: Doubles, q: Doubles, step: int) -> float:
        if self.halo.comm.rank in self._lost:
            return self.halo.multiply(p, q, among=self._lost)
        self.halo.send(self._zeros, self._lost)
        return 0.0
