from collections.abc import Callable

from numpy.typing import DTypeLike

from solvemeter.kernels.arrays import Bytes, Reals

class Multiplier:
    scratch: Bytes
    def __init__(self, dtype: DTypeLike, gemm: str, threads: int = 1) -> None: ...
    def subtract_arrays(
        self,
        c: Reals,
        a: Reals,
        b: Reals,
        ends_in_triangle: bool = False,
        pause: Callable[[], None] | None = None,
    ) -> None: ...
    def solve_arrays(self, lower: Reals, b: Reals) -> None: ...
