"""The interface of an elimination method, and the factorisation of one matrix with it."""

import time
from abc import abstractmethod

import numpy as np

from solvemeter.kernels.arrays import Doubles, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.elimination.equilibration import power_of_two_scales
from solvemeter.solvers.elimination.pipeline import Pipeline, Workspace
from solvemeter.solvers.methods.base import Method
from solvemeter.solvers.methods.row_sums import Mismatch, RowSums
from solvemeter.solvers.methods.saved_matrix import SavedMatrix
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience import schedule
from solvemeter.solvers.resilience.disk import DiskCheckpoints
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import Protection
from solvemeter.solvers.resilience.silent_errors import ErrorWatch, RollBack


class Elimination(Method):
    """A solver that eliminates one panel per step, and can be recovered between any two steps.

    Its solutions are those of the scaled system. Each rank returns a full-size array, and x is the
    sum of these over the ranks.
    """

    uses_own_gemm = True

    protection: type[Protection]
    #: Whether the solver needs its finished factors to go on, so that every checkpoint has them.
    needs_factors = False

    @abstractmethod
    def eliminate(self, matrix: LocalMatrix, pipeline: Pipeline) -> None:
        """Run the elimination steps, from the matrix's current step to the last."""

    @abstractmethod
    def solve_carried(self, matrix: LocalMatrix, grid: Grid) -> Reals:
        """Return this rank's part of x for the right-hand sides that were eliminated with A.

        The parts have the full length of x, and add up over the ranks.
        """

    @abstractmethod
    def solve_further(self, matrix: LocalMatrix, grid: Grid, b: Reals) -> Reals:
        """Return this rank's part of x for a new `b`, from the kept factors, in O(n²).

        Every rank passes all of `b`. The parts have the full length of x, and add up over the
        ranks.
        """

    def workspace(self, matrix: LocalMatrix, is_spare: bool) -> Workspace:
        """Allocate the buffers with which a rank eliminates its local matrix."""
        return Workspace(matrix, is_spare)

    @abstractmethod
    def live_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        """Return views of the local blocks that the rest of the solve reads.

        These blocks are what a checkpoint on disk holds.
        """

    @abstractmethod
    def needed_blocks(self, matrix: LocalMatrix) -> list[Reals]:
        """Return views of the local blocks in which a bit can be flipped between two steps.

        They leave out the next panel, which the look-ahead has already copied and factored.
        """

    @staticmethod
    @abstractmethod
    def take_row_sums(matrix: LocalMatrix, grid: Grid) -> RowSums:
        """Return the weighted row sums from which the later steps are checked. Collective."""

    @staticmethod
    @abstractmethod
    def find_mismatch(matrix: LocalMatrix, grid: Grid, earlier: RowSums) -> Mismatch:
        """Compare the matrix with what the `earlier` row sums predict. Collective."""


class Factorisation:
    """The factorisation of one distributed matrix, with its buffers, protection and checkpoints.

    `plan` is that of the whole solve, which in mixed precision differs from the matrix's. The
    methods that eliminate or solve are collective over the process group's grid, spares included.
    """

    def __init__(
        self,
        method: Elimination,
        matrix: LocalMatrix,
        plan: DensePlan,
        group: ProcessGroup,
        observer: Observer,
        watch: ErrorWatch,
        is_fallback: bool,
    ) -> None:
        self.matrix, self._method, self._group, self._observer = matrix, method, group, observer
        self.protection = (method.protection if matrix.plan.tolerance else Protection)(matrix)
        self.workspace: Workspace | None = None
        self.is_finished, self._watch = False, watch
        #: Further arrays in which a bit can be flipped, such as a mixed solve's second matrix.
        self.also_needed: list[Reals] = []
        self.disk = None
        if plan.checkpointing.directory is not None:
            content = SavedMatrix(matrix, method.live_blocks, method.needs_factors)
            self.disk = DiskCheckpoints(plan, content, is_fallback)

    def allocate(self) -> None:
        """Allocate any missing buffers. Where possible, call this before a timed phase starts."""
        if self.workspace is None and self._group.grid.position:
            self.workspace = self._method.workspace(self.matrix, self._group.grid.is_spare)
        self.protection.allocate()

    def keep_only_factors(self) -> None:
        """Free the work buffers and the protection, which the finished factors do not need."""
        self.workspace, self.protection = None, Protection(self.matrix)

    def wipe(self) -> None:
        self.matrix.wipe()
        self.protection.wipe()
        if self.workspace:
            self.workspace.wipe()

    def eliminate(self) -> None:
        """Run the remaining elimination steps, with checkpoints where they are due."""
        matrix, group, state = self.matrix, self._group, self.matrix.state
        self._checkpoint_due = schedule.first_checkpoint_step(matrix.plan, state.step)
        if matrix.plan.takes_checkpoints:
            self._observer.enter_part("check", state.step)
            self._row_sums = self._method.take_row_sums(matrix, group.grid)
            self._observer.enter_part("other")
        self._worked_since = state.step, time.perf_counter()
        if self.workspace:
            confirm = group.confirm if self.protection.needs_lockstep else None
            hooks = self._observer, self._between_steps, confirm
            self._method.eliminate(matrix, Pipeline(group.grid, self.workspace, *hooks))
            self.workspace.drain()
        while state.step < matrix.plan.steps:  # A spare outside the grid joins the checkpoints.
            self._between_steps()
            state.step += 1
        self._between_steps()
        pivots = state.smallest_pivot, state.largest_pivot
        if matrix.plan.spare_ranks:  # A spare outside the grid has seen no pivots.
            pivots = group.grid.comm.bcast(pivots)
        self.smallest_pivot, self.largest_pivot = pivots
        self.is_finished = True

    def solve_carried(self) -> Doubles:
        """Return the scaled system's x for the right-hand sides that were eliminated with A.

        Every rank gets all of x.
        """
        grid, plan = self._group.grid, self.matrix.plan
        x = np.zeros((plan.size, plan.nrhs))
        if not grid.is_spare and plan.nrhs:
            x += self._method.solve_carried(self.matrix, grid)
        messages.reduce_to_all(grid.comm, x)
        return x

    def solve_further(self, b: Doubles, in_double: bool = False) -> Doubles:
        """Solve the scaled system for a new `b` with the factors, and return x on every rank.

        The arithmetic is in the factors' precision, unless `in_double` is set.
        """
        grid, x = self._group.grid, np.zeros(b.shape)
        # Scale b, which might otherwise overflow or underflow in single precision.
        scales = power_of_two_scales(abs(b).max(axis=0))
        if grid.position:
            rounded = np.ascontiguousarray(
                b * scales, float if in_double else self.matrix.plan.dtype
            )
            x += self._method.solve_further(self.matrix, grid, rounded)
        messages.reduce_to_all(grid.comm, x)
        return x / scales

    def _between_steps(self) -> None:
        plan, step = self.matrix.plan, self.matrix.state.step
        self._group.detect_failures()
        if plan.takes_checkpoints and self._checkpoint_due <= step < plan.steps:
            self._checkpoint(step)
        self._observer.reach_step(step, plan.steps)
        self._observer.expose_data(self._needed_data)

    def _needed_data(self) -> list[Reals]:
        if self._group.grid.is_spare:
            return self.protection.needed_data()
        return self._method.needed_blocks(self.matrix) + self.also_needed

    def _require_no_silent_error(self, step: int) -> None:
        """Raise `RollBack` if the matrix has strayed from its row sums. Collective."""
        matrix, grid = self.matrix, self._group.grid
        self._observer.enter_part("check", step)
        mismatch = self._method.find_mismatch(matrix, grid, self._row_sums)
        has_failed, self._row_sums = mismatch.exceeds_rounding(matrix, grid), mismatch.sums
        self._observer.enter_part("other")
        if not has_failed:
            self._watch.pass_check(step)
        elif self._watch.suspects(step, mismatch.difference):
            raise RollBack

    def _checkpoint(self, step: int) -> None:
        group, halfway = self._group, self._observer.reach_middle_of_checkpoint
        group.synchronise()
        self._observer.enter_phase("checkpoint")
        began = time.perf_counter()
        if self._watch.is_active:
            self._require_no_silent_error(step)
        if self.disk:
            self.protection.checkpoint(group.grid, lambda: None)
            if cause := self.disk.write(self.matrix.state.system_fingerprint, group.grid, halfway):
                self._observer.miss_checkpoint(step, cause)
        else:
            self.protection.checkpoint(group.grid, halfway)
        group.synchronise()
        self.protection.commit()

        previous_step, work_began = self._worked_since
        due = schedule.next_checkpoint_step(
            self.matrix.plan, previous_step, step, began - work_began, time.perf_counter() - began
        )
        self._checkpoint_due = group.grid.comm.bcast(due)
        self._worked_since = step, time.perf_counter()
        self._observer.enter_phase("solve")
