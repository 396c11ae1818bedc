from typing import Any

from numpy.typing import NDArray

from solvemeter.kernels.arrays import Doubles

class SparseKernels:
    def __init__(
        self,
        own: tuple[NDArray[Any], ...],
        boundary: tuple[NDArray[Any], ...],
        inverse_diagonal: Doubles,
        threads: int,
    ) -> None: ...
    def multiply_own(self, p: Doubles, q: Doubles, part: int, parts: int) -> float: ...
    def add_boundary(self, ghosts: Doubles, p: Doubles, q: Doubles) -> float: ...
    def update_residual(self, alpha: float, q: Doubles, r: Doubles) -> tuple[float, float]: ...
    def update_direction(
        self, alpha: float, beta: float, r: Doubles, x: Doubles, p: Doubles
    ) -> None: ...

def count_groups(rows: int) -> int: ...
def count_own_columns(starts: NDArray[Any], columns: NDArray[Any], first_row: int) -> int: ...
def copy_own_block(
    starts: NDArray[Any],
    columns: NDArray[Any],
    values: Doubles,
    first_row: int,
    own_starts: NDArray[Any],
    group_starts: NDArray[Any],
    own_columns: NDArray[Any],
    own_values: Doubles,
) -> None: ...
def fill_poisson_rows(
    side: int, first_row: int, starts: NDArray[Any], columns: NDArray[Any], values: Doubles
) -> None: ...
