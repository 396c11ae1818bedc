from collections.abc import Callable, Iterator

from solvemeter.kernels.arrays import Doubles
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.local_matrix import LocalMatrix
from solvemeter.solvers.elimination.panel import Panel
from solvemeter.solvers.observer import Observer

class Workspace:
    def __init__(
        self, matrix: LocalMatrix, is_spare: bool, checksum_weights: Doubles | None = None
    ) -> None: ...
    def drain(self) -> None: ...
    def wipe(self) -> None: ...

class PivotRows: ...

class Pipeline:
    grid: Grid
    observer: Observer
    before_step: Callable[[], None]
    def __init__(
        self,
        grid: Grid,
        workspace: Workspace,
        observer: Observer,
        before_step: Callable[[], None],
        before_changes: Callable[[], None] | None,
    ) -> None: ...
    def panels(self, limit: int) -> Iterator[Panel]: ...
    def swap(self, panel: Panel, columns: slice, to_last_column: bool = False) -> PivotRows: ...
    def solve_triangular(self, panel: Panel, pivot_rows: PivotRows) -> None: ...
    def update(
        self, panel: Panel, pivot_rows: PivotRows, columns: slice, ends_in_triangle: bool = False
    ) -> None: ...
    def store(self, panel: Panel) -> None: ...
