"""The content of a dense elimination's checkpoint on disk, in each version of the format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.distribution.local_matrix import FactorisationState, LocalMatrix

#: The fields of `FactorisationState` that the manifest stores under the same names.
_PROGRESS = ("step", "window", "refinement_steps", "has_whole_factors")


@dataclass(frozen=True)
class SavedMatrix:
    """A local matrix as the `Content` of a checkpoint.

    `live_blocks` returns the blocks that are saved. `needs_factors` says that the solver needs all
    of its factors to go on, as IMe does, and so saves them with every plan.
    """

    matrix: LocalMatrix
    live_blocks: Callable[[LocalMatrix], list[Reals]]
    needs_factors: bool

    def progress(self) -> dict[str, Any]:
        state = self.matrix.state
        pivots = [state.smallest_pivot.hex(), state.largest_pivot.hex()]
        return {name: getattr(state, name) for name in _PROGRESS} | {"pivots": pivots}

    def adopt(self, progress: dict[str, Any], version: int) -> None:
        matrix, plan = self.matrix, self.matrix.plan
        # In versions 1 and 2, all of IMe's columns are up to date and its retired rows are absent.
        if version < 3:
            progress = {"window": plan.size, "refinement_steps": 0, **progress}
            progress["has_retired_rows"] = False
        # In versions 1 to 3, LU's checkpoints have no L if the solve carries right-hand sides.
        if version < 4:
            has_all = progress["has_retired_rows"] and (self.needs_factors or not plan.nrhs)
            progress = {"has_whole_factors": has_all, **progress}
        matrix.state = state = FactorisationState.initial(plan.size)
        for name in _PROGRESS:
            setattr(state, name, progress[name])
        state.has_whole_factors &= self.needs_factors or plan.keeps_factors
        state.smallest_pivot, state.largest_pivot = map(float.fromhex, progress["pivots"])

    def shared_blocks(self, version: int) -> list[NDArray[Any]]:
        state = self.matrix.state
        vectors: list[NDArray[Any]] = [state.row_order, state.unknown_scales]
        if version >= 3:
            vectors += [state.equation_scales, state.equation_norms, state.pivot_rows]
        return [vector[None] for vector in vectors]

    def own_blocks(self) -> list[Reals]:
        return self.live_blocks(self.matrix)
