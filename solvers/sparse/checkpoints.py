"""The interface of a protection of CG's vectors, and the one that keeps checkpoints in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from solvemeter.kernels.arrays import Doubles, Reals, poison
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import first_survivor
from solvemeter.solvers.sparse.cg import Companion, Vectors
from solvemeter.solvers.sparse.iterate import Iterate
from solvemeter.solvers.sparse.matrix import LINE, allocate_lines
from solvemeter.solvers.sparse.plan import IterativePlan
from solvemeter.solvers.sparse.progress import Progress


class VectorProtection(Companion):
    """The base class of a protection of x, r and p, which itself protects nothing.

    It also tells the observer of an iteration's parts. `encode`, `checkpoint`, `recover` and
    `roll_back` are collective.
    """

    def __init__(
        self, iterate: Iterate, plan: IterativePlan, group: ProcessGroup, observer: Observer
    ) -> None:
        super().__init__(iterate.halo)
        self.iterate, self.plan, self.group = iterate, plan, group
        self.enter_part = observer.enter_part

    @property
    def can_recover(self) -> bool:
        """Whether this rank's redundant data belongs to the current sequence of iterations."""
        return True

    def multiply(self, p: Doubles, q: Doubles, step: int) -> float:
        self.enter_part("product", step)
        return super().multiply(p, q, step)

    def before_residual(self, alpha: float, step: int) -> None:
        self.enter_part("vectors", step)

    def encode(self) -> None:
        """Compute the redundant data for the current vectors, keeping the old until `commit`."""

    def checkpoint(self, halfway: Callable[[], None]) -> None:
        """Save the vectors at a periodic checkpoint, keeping the previous one until `commit`.

        `halfway` is called in the middle, so that a fault can be injected there.
        """
        halfway()

    def commit(self) -> None:
        """Make the new redundant data the valid one, once all ranks have finished computing it."""

    def recover(self, lost: Sequence[int]) -> None:
        """Rebuild the vectors and the progress of the lost ranks, whose matrices are intact."""

    def roll_back(self) -> bool:
        """Return to the last checkpoint, and return False if there is none."""
        return False

    def before_restart(self) -> None:
        """Handle the replacement of r and p. `encode` follows, unless `can_recover` stays true."""

    def needed_data(self) -> list[Reals]:
        """Return views of this rank's redundant data."""
        return []

    def wipe(self) -> None:
        """Destroy this rank's redundant data, to simulate the loss of the rank."""
        poison(*self.needed_data())


class Checkpoints(VectorProtection):
    """A snapshot of x, r and p on each compute rank, with their Reed-Solomon parity on the spares.

    After a rollback, the iterates have the same bits as without the fault.
    """

    def __init__(
        self, iterate: Iterate, plan: IterativePlan, group: ProcessGroup, observer: Observer
    ) -> None:
        super().__init__(iterate, plan, group, observer)
        self._shape = max(Vectors.lines_for(counts.rows) for counts in iterate.outline.counts), LINE
        self._saved = Segment(self._shape, allocate_lines(len(iterate.vectors.storage)))
        self._saved_progress: Progress | None = None
        self._pending: Segment | None = None

    def encode(self) -> None:
        self.checkpoint(lambda: None)

    def checkpoint(self, halfway: Callable[[], None]) -> None:
        self._pending = Segment(self._shape, self.iterate.vectors.storage)
        self._pending.encode(self.halo.comm, self.plan.tolerance)
        halfway()

    def commit(self) -> None:
        assert self._pending
        self._saved.block[:], self._saved.parity = self._pending.block, self._pending.parity
        self._saved_progress, self._pending = replace(self.iterate.current), None

    def recover(self, lost: Sequence[int]) -> None:
        comm = self.halo.comm
        progress = comm.bcast(self._saved_progress, first_survivor(self.group.grid, lost))
        if comm.rank in lost:
            self._saved_progress = progress
        self._saved.restore(comm, self.plan.tolerance, lost)
        self.roll_back()

    def roll_back(self) -> bool:
        assert self._saved_progress
        self.iterate.vectors.storage[:] = self._saved.block
        self.iterate.current = replace(self._saved_progress)
        return True

    def needed_data(self) -> list[Reals]:
        return self._saved.parity_words()

    def wipe(self) -> None:
        super().wipe()
        poison(self._saved.block)
        self._saved_progress = None
