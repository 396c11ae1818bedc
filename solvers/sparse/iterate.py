"""The data of a CG solve on one rank, and its check for silent errors."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from solvemeter.kernels.arrays import Reals
from solvemeter.solvers.sparse.cg import Vectors
from solvemeter.solvers.sparse.halo import Halo
from solvemeter.solvers.sparse.loading import Outline
from solvemeter.solvers.sparse.progress import Progress
from solvemeter.solvers.verification.residuals import DOUBLE_ROUNDOFF

#: Rounding keeps r·p within this fraction of r·z. A flip in p changes that fraction for good.
_MAX_SKEW = 1e-4
#: A gap of less than this fraction of the residual's goal does no harm.
_HARMLESS_GAP = 0.1
#: The rounding errors of a short solve are taken to be those of this many more iterations.
_EXTRA_STEPS = 32
#: The check works on this many rows at a time, so that its temporary vectors stay in the cache.
_STRIP_ROWS = 8192


@dataclass(frozen=True)
class Findings:
    """The result of a check of the whole iterate, which is the same on every rank.

    `true_norm` is ‖b - A·x‖₂, and `gap` is the norm of its difference from r, in the norm of D⁻¹.
    `symptom` is the size of a silent error, or None if none was found.
    """

    true_norm: float
    gap: float
    is_matrix_spoilt: bool
    symptom: float | None


@dataclass
class Iterate:
    """A rank's matrix, vectors and progress. It is also the `Content` of a checkpoint on disk."""

    halo: Halo
    outline: Outline
    vectors: Vectors
    current: Progress

    def is_skewed(self) -> bool:
        """Return whether r·p differs from r·z, which in exact arithmetic it equals. Collective."""
        (rp,) = self.halo.add_up(self.vectors.r @ self.vectors.p)
        return not abs(rp - self.current.rz) <= _MAX_SKEW * self.current.rz

    def check(self, goal: float) -> Findings:
        """Look for a silent error in the matrix, x, r and p, and leave b - A·x in q. Collective.

        `goal` is the norm that the residual is to reach. The gap between r and b - A·x that
        rounding causes is at most proportional to the steps and to ‖A‖·‖x‖ (Greenbaum, 1997).
        """
        comm, matrix, progress = self.halo.comm, self.halo.matrix, self.current
        x, r, q, weights = self.vectors.x, self.vectors.r, self.vectors.q, matrix.inverse_diagonal
        is_spoilt = matrix.checksum() != self.outline.checksums[comm.rank]
        self.halo.multiply(x, q)
        squares = np.zeros(4)
        for start in range(0, len(x), _STRIP_ROWS):
            part = slice(start, start + _STRIP_ROWS)
            true_r = np.subtract(matrix.b[part], q[part], out=q[part])
            gap, own_x, scales = true_r - r[part], x[part], weights[part]
            squares += true_r @ true_r, gap @ gap, (gap * scales) @ gap, (own_x / scales) @ own_x
        norms = np.sqrt(self.halo.add_up(*squares, is_spoilt))
        true_norm, plain_gap, scaled_gap, x_norm, spoilt = norms

        # The scaled matrix has a unit diagonal, so the length of a row bounds its norm.
        size = self.outline.longest_row * max(x_norm, progress.largest_x)
        rounding = 4 * DOUBLE_ROUNDOFF * (progress.step + _EXTRA_STEPS) * size
        is_sound = scaled_gap <= rounding + 2 * progress.allowed_gap < np.inf
        is_sound |= plain_gap <= _HARMLESS_GAP * goal
        if self.is_skewed() or spoilt or not is_sound:
            return Findings(
                true_norm, scaled_gap, bool(spoilt), float(scaled_gap + abs(progress.rz))
            )
        progress.largest_x = float(max(progress.largest_x, x_norm))
        return Findings(true_norm, scaled_gap, False, None)

    def progress(self) -> dict[str, Any]:
        numbers = {name: float(value).hex() for name, value in asdict(self.current).items()}
        return numbers | {"step": self.current.step}

    def adopt(self, progress: dict[str, Any], version: int) -> None:
        names = (field.name for field in fields(Progress) if field.name != "step")
        self.current = Progress(progress["step"], **{n: float.fromhex(progress[n]) for n in names})

    def shared_blocks(self, version: int) -> list[NDArray[Any]]:
        return []

    def own_blocks(self) -> list[Reals]:
        return [each[:, None] for each in (self.vectors.x, self.vectors.r, self.vectors.p)]
