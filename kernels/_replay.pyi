from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class Replay:
    def __init__(
        self,
        calls: _Array,
        lanes: _Array,
        dependencies: _Array,
        first_members: _Array,
        members: _Array,
        work: NDArray[np.float32] | None,
    ) -> None: ...
    def run(
        self, recorded: tuple[float, float], network: tuple[float, float], overhead: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
