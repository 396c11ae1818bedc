"""Mixed precision, as a wrapper of two factorisations.

The first is in single precision, and its x is refined with a double-precision copy of the matrix.
If that fails, the copy becomes the matrix of a second factorisation in double precision.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.local_matrix import FactorisationState, LocalMatrix
from solvemeter.solvers.elimination.equilibration import equation_norms, equilibrate, largest_entry
from solvemeter.solvers.methods.double_copy import DoublePrecisionCopy
from solvemeter.solvers.methods.one_precision import DenseSolve, OnePrecision
from solvemeter.solvers.methods.refinement import MAX_REFINED_CONDITION, Refinement
from solvemeter.solvers.resilience.disk import has_fallback
from solvemeter.solvers.resilience.recovery import ProtectedState
from solvemeter.solvers.solution import Solution, is_large_growth
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.loading import load_system
from solvemeter.solvers.verification.anomalies import Expectation
from solvemeter.solvers.verification.checking import (
    Inverse,
    check_and_refine,
    has_reliable_estimate,
    max_trusted_condition,
)

#: If the scales of the unknowns differ by more than this factor, each is refined to its own size.
_SIMILAR_SCALES = 4
_UNCONFIRMED = "single-precision factors could not confirm the accuracy of x"


class _SinglePrecisionFailed(Exception):
    """A signal that a mixed solve must fall back on double precision.

    The arguments are the cause and the number of refinement steps that were spent.
    """


class MixedPrecision(ProtectedState):
    """A mixed solve, whose `current` factorisation is in single precision until that fails."""

    def __init__(self, solve: DenseSolve) -> None:
        self._solve, self._group, self._observer = solve, solve.group, solve.observer
        self.current: OnePrecision = RefinedSingle(solve)

    @property
    def has_fallen_back(self) -> bool:
        return not isinstance(self.current, RefinedSingle)

    @property
    def step(self) -> int:
        return self.current.step

    @property
    def can_reload(self) -> bool:
        return self.current.can_reload

    def load(self, resumes: bool) -> bool:
        plan = self._solve.plan
        is_on_disk = plan.checkpointing.directory is not None
        self._select(resumes and is_on_disk and has_fallback(plan, self._group.grid))
        is_resumed = self.current.load(resumes)
        if self.has_fallen_back:
            self._observer.note("the resumed solve had already fallen back on double precision")
        return is_resumed

    def encode(self) -> None:
        self.current.encode()

    def advance(self) -> Solution:
        try:
            return self.current.advance()
        except _SinglePrecisionFailed as failure:
            cause, refinement_steps = failure.args
        self._solve.unchecked = None
        self._fall_back(refinement_steps)
        self._observer.note(f"{cause}, so the matrix was factored again in double precision")
        return self.current.advance()

    def rebuild(self, lost: Sequence[int]) -> None:
        self._select(any(self._group.grid.comm.allgather(self.has_fallen_back)))
        self.current.rebuild(lost)

    def roll_back(self) -> bool:
        return self.current.roll_back()

    def renew(self, lost: Sequence[int]) -> None:
        self.current.renew(lost)

    def wipe(self) -> None:
        self.current.wipe()

    def drain_messages(self) -> None:
        self.current.drain_messages()

    def abandon_messages(self) -> None:
        self.current.abandon_messages()

    def salvage(self) -> Solution | None:
        return self.current.salvage()

    def _select(self, has_fallen_back: bool) -> None:
        """Replace the current factorisation with an empty one, if it has the wrong precision."""
        if has_fallen_back != self.has_fallen_back:
            self.current = self._in_double() if has_fallen_back else RefinedSingle(self._solve)

    def _in_double(self) -> OnePrecision:
        return OnePrecision(self._solve, self._solve.plan.in_double(), is_fallback=True)

    def _fall_back(self, refinement_steps: int) -> None:
        """Replace the single-precision factorisation with a new one in double precision.

        The new matrix is not eliminated yet, and its state records the `refinement_steps` already
        spent. The single-precision matrix stays protected until all ranks agree that the new one
        is.
        """
        assert isinstance(self.current, RefinedSingle)
        grid, in_double = self._group.grid, self._in_double()
        self._observer.enter_phase("encode" if in_double.plan.tolerance else "solve")
        own_array = None if grid.is_spare else self.current.double_copy.matrix.local
        matrix = LocalMatrix(in_double.plan, grid.position, own_array)
        matrix.state = self.current.factorisation.matrix.state.before_elimination()
        matrix.state.refinement_steps = refinement_steps
        in_double.adopt(matrix)
        in_double.factorisation.protection.encode(grid)
        self._group.synchronise()
        self.current = in_double
        in_double.allocate()
        in_double.factorisation.protection.commit()


class RefinedSingle(OnePrecision):
    """A single-precision factorisation whose x is refined with a `double_copy` of the matrix.

    `advance` raises `_SinglePrecisionFailed` after a zero pivot, if refinement stalls, or if x
    cannot be confirmed. With `must_fall_back`, it does so without trying the factors.
    """

    double_copy: DoublePrecisionCopy

    def __init__(self, solve: DenseSolve) -> None:
        super().__init__(solve, solve.plan.in_single())
        self.must_fall_back = False

    def allocate(self) -> None:
        super().allocate()
        self.factorisation.also_needed = [self.double_copy.matrix.local]

    def rebuild(self, lost: Sequence[int]) -> None:
        super().rebuild(lost)
        self.double_copy.recover(self.group.grid, self.factorisation.protection, lost)

    def wipe(self) -> None:
        super().wipe()
        self.double_copy.wipe()

    def inverse(self) -> Inverse:
        """Return an `Inverse` that also refines x, and gives NaN if the refinement stalls."""
        refinement = self._refinement()

        def solve_and_refine(b: Doubles) -> Doubles:
            x = replace(refinement).run(b)
            return np.full(b.shape, np.nan) if x is None else x

        return replace(super().inverse(), solve=solve_and_refine)

    def _new_matrix(self) -> LocalMatrix:
        grid, solve = self.group.grid, self.solve
        position = None if grid.is_spare else grid.position
        in_double = LocalMatrix(solve.plan.in_double(), position, solve.own_array)
        self.double_copy = DoublePrecisionCopy(in_double)
        return LocalMatrix(self.plan, grid.position)

    def _read_input(self) -> None:
        matrix = self.double_copy.matrix
        fingerprint = self.factorisation.matrix.state.system_fingerprint
        matrix.state = FactorisationState.initial(self.plan.size, fingerprint)
        if not self.plan.is_in_place:
            load_system(self.solve.system, matrix.plan, self.group.grid, matrix.local)

    def _scale(self) -> None:
        """Equilibrate and protect the double-precision copy, and round it to single precision."""
        grid = self.group.grid
        equilibrate(self.double_copy.matrix, grid)
        if not self._is_resumed:
            self.double_copy.round_into(self.factorisation.matrix, grid)
            self._measure_equations()
        if self.plan.tolerance:
            self.double_copy.encode(grid, self.factorisation.protection)

    def _scaled_x(self, b: Doubles | None) -> tuple[Doubles, int]:
        if self.factorisation.smallest_pivot == 0:
            self._replay_if_spoilt()
            raise _SinglePrecisionFailed("a pivot vanished in single precision", 0)
        if self.must_fall_back:
            raise _SinglePrecisionFailed(_UNCONFIRMED, 0)
        b = self.double_copy.rhs(self.group.grid) if b is None else b
        if not b.size:
            return b, 0
        self.observer.enter_phase("refine")
        refinement, self._is_suspected = self._refinement(), False
        if (x := refinement.run(b, self._inspect_first_error)) is None:
            if self._is_suspected:
                self._give_up()
            self._replay_if_spoilt()
            cause = f"refinement stalled after {refinement.steps} steps"
            raise _SinglePrecisionFailed(cause, refinement.steps)
        return x, refinement.steps

    def _inspect_first_error(self, error: float) -> None:
        """Raise an alarm if the factors give a larger backward error than single precision can.

        The refinement that follows is then the repair.
        """
        expectation = self.solve.expectation(self.plan.dtype, self.solve.was_recovered)
        if self.plan.is_in_place or not (expectation and expectation.rules_out(error, 1)):
            return
        if expectation.rules_out(error, super().inverse().pivot_growth):
            self._is_suspected = self.watch.suspects(self.step, error)
        if self._is_suspected:
            self.observer.enter_phase("repair")

    def _replay_if_spoilt(self) -> None:
        """Before a fallback, factor again if a flip may have made an entry huge."""
        growth = largest_entry(self.factorisation.matrix, self.group.grid)
        if is_large_growth(growth, self.plan.size) and self._may_be_spoilt(growth):
            self._replay_if_suspected(growth)

    def _check(self, system: System, solution: Solution, expected: Expectation | None) -> Solution:
        comm, refining = self.group.grid.comm, self.inverse()
        plain = replace(refining, solve=self.factorisation.solve_further)
        # Single-precision factors mostly suffice for the check, at a fifth of the cost.
        attempts = (plain, max_trusted_condition(np.float32)), (refining, MAX_REFINED_CONDITION)
        for inverse, max_condition in attempts:
            solution = check_and_refine(system, solution, inverse, comm, self.observer, expected)
            assert solution.verification
            is_trusted = system.is_benchmark or has_reliable_estimate(solution, max_condition)
            if solution.verification.passed and is_trusted:
                return solution
        raise _SinglePrecisionFailed(_UNCONFIRMED, solution.refinement_steps)

    def _refinement(self) -> Refinement:
        grid, factors, matrix = self.group.grid, self.factorisation, self.double_copy.matrix
        state, scaled_norms = factors.matrix.state, None
        if state.unknown_scales.max() > _SIMILAR_SCALES * state.unknown_scales.min():
            scaled_norms = equation_norms(matrix, grid, np.ones(self.plan.size))
        multiply = partial(self.double_copy.multiply, grid)
        norms = state.equation_norms, scaled_norms
        return Refinement(multiply, factors.solve_further, state.unknown_scales, *norms, grid.comm)
