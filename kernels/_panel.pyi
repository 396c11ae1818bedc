from collections.abc import Callable

from solvemeter.kernels.arrays import Doubles, Indices, Reals

OFFER_HEADER: int

class Pivoting:
    def __init__(
        self,
        row_numbers: Indices,
        pivots: Indices,
        exchange: Callable[[], None] | None = None,
        offers: Doubles | None = None,
        rank: int = 0,
        offers_top: bool = True,
    ) -> None: ...

def factor_strip(strip: Reals, panel: Reals, first: int, pivoting: Pivoting) -> None: ...
