from numpy.typing import DTypeLike

from solvemeter.kernels._products import Multiplier
from solvemeter.kernels.arrays import Indices, Reals

STRIP_WIDTH: int

class PanelFactorer:
    scratch: Reals
    def __init__(self, max_rows: int, dtype: DTypeLike, multiplier: Multiplier) -> None: ...
    def factor_array(self, panel: Reals) -> Indices: ...
