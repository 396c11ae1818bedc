from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def add_up(
    calls: _Array,
    lanes: _Array,
    span_arrays: Sequence[_Array],
    by_site: _Array,
    by_lane: _Array,
    is_file_io: _Array,
    file_io: _Array,
) -> None: ...
def critical_path(
    calls: _Array,
    lanes: _Array,
    span_arrays: Sequence[_Array],
    lane: int,
    by_activity: _Array,
    by_lane: _Array,
) -> None: ...
def collect_waits(
    calls: _Array, lanes: _Array, span_arrays: Sequence[_Array]
) -> tuple[_Array, _Array, _Array]: ...

class Blame:
    by_activity: memoryview
    by_lane: memoryview
    examples: memoryview
    example_count: int
    def __init__(
        self, calls: _Array, lanes: _Array, costs: _Array, sites: int, examples: int
    ) -> None: ...
    def trace(self, waits: _Array) -> None: ...
