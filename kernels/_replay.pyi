from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Network: TypeAlias = tuple[float, float, float]

class Replay:
    def __init__(
        self,
        calls: _Array,
        lanes: _Array,
        dependencies: _Array,
        first_members: _Array,
        members: _Array,
        stations: _Array,
        work: NDArray[np.float32] | None,
        are_probes: NDArray[np.uint8] | None,
    ) -> None: ...
    def run(
        self, recorded: _Network, network: _Network, overhead: int, is_fitted: bool
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
    def recorded_starts(self, dependencies: _Array, network: _Network) -> NDArray[np.float64]: ...
