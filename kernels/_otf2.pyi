from ctypes import CDLL

import numpy as np
from numpy.typing import NDArray

class EventEncoder:
    def __init__(
        self,
        library: CDLL,
        attribute_list: object,
        regions: NDArray[np.int32],
        keys: NDArray[np.int32],
        sites: NDArray[np.int32],
        site_attributes: NDArray[np.int32],
    ) -> None: ...
    def write(
        self,
        event_writer: object,
        edges: NDArray[np.void],
        values: NDArray[np.float64],
        transfers: NDArray[np.void],
        totals: NDArray[np.int64],
    ) -> int: ...
