"""The protected state of a CG solve, which the recovery loop advances."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Reals, allocate_bytes, poison
from solvemeter.solvers.garbage import collecting_garbage
from solvemeter.solvers.observer import Observer
from solvemeter.solvers.resilience.disk import DiskCheckpoints
from solvemeter.solvers.resilience.erasure import Segment
from solvemeter.solvers.resilience.process_group import ProcessGroup
from solvemeter.solvers.resilience.protection import first_survivor, require_covered
from solvemeter.solvers.resilience.recovery import ProtectedState, StateLost
from solvemeter.solvers.resilience.silent_errors import ErrorWatch, RollBack
from solvemeter.solvers.solution import Solution
from solvemeter.solvers.sparse import cg
from solvemeter.solvers.sparse.checkpoints import Checkpoints, VectorProtection
from solvemeter.solvers.sparse.definiteness import NEEDS
from solvemeter.solvers.sparse.halo import Halo
from solvemeter.solvers.sparse.iterate import Findings, Iterate
from solvemeter.solvers.sparse.loading import Outline, load_matrix
from solvemeter.solvers.sparse.matrix import LINE, SparseMatrix
from solvemeter.solvers.sparse.plan import CHECKPOINTS, RECONSTRUCTION, IterativePlan
from solvemeter.solvers.sparse.progress import CheckpointSchedule, Progress
from solvemeter.solvers.sparse.reconstruction import Reconstruction
from solvemeter.solvers.sparse.sums import Sums
from solvemeter.solvers.sparse.verdict import conclude
from solvemeter.solvers.systems.base import System

_PROTECTIONS = {None: VectorProtection, CHECKPOINTS: Checkpoints, RECONSTRUCTION: Reconstruction}
#: A silent error can stall CG for good, so a solve is checked at these intervals even without
#: checkpoints. The first check is one inner product, and the second costs three iterations.
_QUICK_CHECK_STEPS, _FULL_CHECK_STEPS = 32, 512
#: The solve aims this far below its goal, since the verification's residual rounds differently.
_MARGIN = 0.999


class CgState(ProtectedState):
    """A CG solve on one rank: its iterate, its matrix's parity, and its vectors' protection."""

    _iterate: Iterate
    _protection: VectorProtection
    _matrix_parity: Segment

    def __init__(
        self,
        system: System,
        plan: IterativePlan,
        group: ProcessGroup,
        observer: Observer,
        verified: bool,
    ) -> None:
        self._system, self._plan, self._group, self._observer = system, plan, group, observer
        self._verified, self.watch = verified, ErrorWatch(group, observer)
        self._was_recovered = self._has_data = False
        # The garbage collector runs only while the system, which may be the user's code, is read.
        self._collects_garbage = gc.isenabled()

    @property
    def step(self) -> int:
        return self._iterate.current.step

    def load(self, resumes: bool) -> bool:
        self._has_data = False
        self._adopt(*self._read_matrix())
        iterate, disk, grid = self._iterate, self._disk(), self._group.grid
        fingerprint = iterate.outline.fingerprint
        if disk and disk.open(self._system, fingerprint, grid, self._observer, resumes):
            return True
        if disk and self._plan.checkpointing.force:
            disk.clear(grid)
        iterate.current = Progress()
        iterate.vectors.x[:], iterate.vectors.r[:] = 0, iterate.halo.matrix.b
        cg.start_from_residual(iterate.vectors, iterate.current, iterate.halo)
        return False

    def encode(self) -> None:
        if self._plan.tolerance:
            self._matrix_parity.encode(self._group.grid.comm, self._plan.tolerance)
            self._protect_vectors()

    def advance(self) -> Solution:
        self._observer.enter_phase("solve")
        self._schedule = CheckpointSchedule(self._plan, self.step)
        self._worked_since = time.perf_counter()
        while not self._is_finished():
            self._between_steps()
            has_moved = cg.iterate(self._iterate.vectors, self._iterate.current, self._protection)
            if not (has_moved or self._explains_breakdown()):
                break
        self.watch.pass_check()
        self._group.synchronise()
        self._observer.enter_part("other")
        self._observer.enter_phase("verify")
        with collecting_garbage(self._collects_garbage):
            solution = conclude(
                self._system, self._plan, self._iterate, self._group, self._verified
            )
        return replace(solution, was_recovered=self._was_recovered)

    def rebuild(self, lost: Sequence[int]) -> None:
        grid, tolerance = self._group.grid, self._plan.tolerance
        require_covered(lost, tolerance)
        is_lost, self._was_recovered = grid.comm.rank in lost, True
        known = (
            None if is_lost else (self._iterate.outline, self._protection.can_recover, self.step)
        )
        outline, can_recover, step = grid.comm.bcast(known, first_survivor(grid, lost))
        outline = outline if is_lost else self._iterate.outline
        matrix = (
            SparseMatrix(outline.counts[grid.comm.rank]) if is_lost else self._iterate.halo.matrix
        )
        parity = self._parity_of(matrix, outline) if is_lost else self._matrix_parity
        parity.restore(grid.comm, tolerance, lost)

        # A silent error on a survivor would have spread through the parity, even into the indices.
        is_spoilt = any(grid.comm.allgather(matrix.checksum() != outline.checksums[grid.comm.rank]))
        self._group.synchronise()
        if is_spoilt and self.watch.suspects(step, np.inf) and self.watch.alarm:
            self.watch.alarm.was_rolled_back = True
        if is_spoilt or not can_recover:
            raise StateLost
        if is_lost:
            self._adopt(matrix, outline, parity)
        else:
            self._iterate.halo = self._protection.halo = self._new_halo(matrix, outline)
        self._protection.recover(lost)

    def roll_back(self) -> bool:
        return self._protection.roll_back()

    def wipe(self) -> None:
        poison(self._iterate.halo.matrix.storage, self._iterate.vectors.storage)
        poison(self._iterate.vectors.q)
        self._matrix_parity.wipe()
        self._protection.wipe()
        del self._iterate, self._protection, self._matrix_parity
        self._has_data = False

    def abandon_messages(self) -> None:
        if self._has_data:
            self._group.abandon(self._iterate.halo.buffers)

    @property
    def _goal(self) -> float:
        return _MARGIN * self._plan.rtol * self._iterate.outline.b_norm

    def _read_matrix(self) -> tuple[SparseMatrix, Outline]:
        is_on_disk = self._plan.checkpointing.directory is not None
        with collecting_garbage(self._collects_garbage):
            return load_matrix(self._system, self._group.grid, is_on_disk)

    def _adopt(self, matrix: SparseMatrix, outline: Outline, parity: Segment | None = None) -> None:
        """Allocate all other data for a new matrix. Collective."""
        halo = self._new_halo(matrix, outline)
        self._iterate = Iterate(halo, outline, cg.Vectors(matrix.counts.rows), Progress())
        self._matrix_parity = parity or self._parity_of(matrix, outline)
        protection = _PROTECTIONS[self._plan.protection]
        self._protection = protection(self._iterate, self._plan, self._group, self._observer)
        self._has_data = True

    def _new_halo(self, matrix: SparseMatrix, outline: Outline) -> Halo:
        """Connect a matrix to its neighbours on the grid's current communicators. Collective."""
        grid, plan = self._group.grid, self._plan
        is_in_lockstep = plan.protection == RECONSTRUCTION and self._group.processes_can_die
        sums = Sums(grid, plan.compute_ranks, is_in_lockstep)
        return Halo(matrix, outline.first_rows, grid.comm, sums)

    def _parity_of(self, matrix: SparseMatrix, outline: Outline) -> Segment:
        segment = Segment((max(counts.lines for counts in outline.counts), LINE), matrix.storage)
        if self._group.grid.is_spare:
            segment.parity = allocate_bytes(segment.parity_bytes)
        return segment

    def _disk(self) -> DiskCheckpoints | None:
        is_on_disk = self._plan.checkpointing.directory is not None
        return DiskCheckpoints(self._plan, self._iterate) if is_on_disk else None

    def _protect_vectors(self) -> None:
        self._protection.encode()
        self._group.synchronise()
        self._protection.commit()

    def _is_finished(self) -> bool:
        """Return whether b - A·x has reached the goal, or never will. Collective.

        The recurrence for r drifts from b - A·x. If only r has reached the goal, the iteration
        starts again from b - A·x, for as long as that helps.
        """
        progress, limit = self._iterate.current, self._plan.iteration_limit
        if progress.rr > self._goal**2 and progress.step < limit:
            return False
        self._reach_step(progress.step)
        findings = self._check()
        if findings is None:
            return self._is_finished()
        if not findings.true_norm > self._goal or progress.step >= limit:
            return True
        if progress.replaced_at and findings.true_norm > progress.replaced_at / 2:
            return True
        self._restart()
        progress.replaced_at = float(findings.true_norm)
        return False

    def _between_steps(self) -> None:
        iterate, progress = self._iterate, self._iterate.current
        self._group.detect_failures()
        progress.advance_fraction(iterate.outline.b_norm, self._plan.rtol)
        if self._schedule.is_due(progress):
            self._checkpoint()
        elif self._is_check_due():
            self._check()
        self._reach_step(progress.estimated_steps(self._plan.iteration_limit))

    def _is_check_due(self) -> bool:
        """Return whether to check the iterate although no checkpoint is due. Collective."""
        if not self.step or self.step % _QUICK_CHECK_STEPS or not self.watch.is_active:
            return False
        return self.step % _FULL_CHECK_STEPS == 0 or self._iterate.is_skewed()

    def _reach_step(self, steps: int) -> None:
        self._observer.reach_step(self.step, steps)
        self._observer.expose_data(self._needed_data)

    def _needed_data(self) -> list[Reals]:
        if self._group.grid.is_spare:
            return self._matrix_parity.parity_words() + self._protection.needed_data()
        vectors = self._iterate.vectors
        return [*self._iterate.halo.matrix.numbers, vectors.x, vectors.r, vectors.p]

    def _checkpoint(self) -> None:
        group, progress = self._group, self._iterate.current
        halfway = self._observer.reach_middle_of_checkpoint
        group.synchronise()
        self._observer.enter_phase("checkpoint")
        began = time.perf_counter()
        if self._check() is None:
            return
        progress.saved_fraction, earlier = progress.fraction, progress.saved_fraction
        try:
            self._protection.checkpoint((lambda: None) if (disk := self._disk()) else halfway)
            if disk and (
                cause := disk.write(self._iterate.outline.fingerprint, group.grid, halfway)
            ):
                self._observer.miss_checkpoint(progress.step, cause)
            group.synchronise()
        except BaseException:
            progress.saved_fraction = earlier
            raise
        self._protection.commit()
        seconds = began - self._worked_since, time.perf_counter() - began
        self._schedule.record(progress.step, *group.grid.comm.bcast(seconds))
        self._worked_since = time.perf_counter()
        self._observer.enter_phase("solve")

    def _check(self) -> Findings | None:
        """Check the iterate for a silent error, and return the findings if it has none.

        After an error, the solve goes on from its x and None is returned, unless x is worse than
        zero or a checkpoint in memory can give the exact iterates. Then `RollBack` is raised.
        """
        self._observer.enter_part("check", self.step)
        findings = self._iterate.check(self._goal)
        self._observer.enter_part("other")
        if findings.symptom is None:
            self.watch.pass_check(self.step)
            return findings
        if not self.watch.suspects(self.step, findings.symptom):
            return findings
        self._observer.enter_phase("recover" if self._plan.keeps_snapshots else "repair")
        had_other_preconditioner = findings.is_matrix_spoilt and self._restore_matrix()
        if self._plan.keeps_snapshots:
            raise RollBack
        findings = self._iterate.check(self._goal)
        if not findings.true_norm < self._iterate.outline.b_norm:
            raise RollBack
        if findings.symptom is not None or had_other_preconditioner:
            self._restart()
        self.watch.pass_check(self.step)
        self._observer.enter_phase("solve")
        return None

    def _restore_matrix(self) -> bool:
        """Read the matrix again, and return whether that changed the preconditioner. Collective."""
        matrix, fresh = self._iterate.halo.matrix, self._read_matrix()[0]
        has_changed = not np.array_equal(matrix.inverse_diagonal, fresh.inverse_diagonal)
        matrix.storage[:] = fresh.storage
        return any(self._group.grid.comm.allgather(has_changed))

    def _restart(self) -> None:
        """Replace r with b - A·x, which the last check left in q, and begin anew from there."""
        iterate = self._iterate
        self._group.confirm()
        self._protection.before_restart()
        iterate.vectors.r[:], iterate.current.allowed_gap = iterate.vectors.q, 0
        cg.start_from_residual(iterate.vectors, iterate.current, iterate.halo)
        if not self._protection.can_recover:
            self._protect_vectors()

    def _explains_breakdown(self) -> bool:
        """Return whether a silent error, now repaired, has made p·A·p non-positive or infinite.

        Raises `InputError` if p·A·p is finite and the iterate is sound, which proves that the
        matrix is not definite.
        """
        vectors, halo = self._iterate.vectors, self._iterate.halo
        (pq,) = halo.add_up(halo.multiply(vectors.p, vectors.q))
        if self._check() is None:
            return True
        if np.isfinite(pq) and self._iterate.current.rz > 0:
            raise InputError(
                f"the matrix is not positive definite: in iteration {self.step + 1}, the search "
                f"direction p had pᵀ·A·p ≤ 0; {NEEDS}"
            )
        return False
