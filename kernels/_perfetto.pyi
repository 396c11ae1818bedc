import numpy as np
from numpy.typing import NDArray

def encode(
    edges: NDArray[np.void],
    values: NDArray[np.float64],
    transfers: NDArray[np.void],
    categories: NDArray[np.int32],
    track: int,
    sequence: int,
) -> NDArray[np.uint8]: ...
