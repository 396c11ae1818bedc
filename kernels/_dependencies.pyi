from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def fill_calls(calls: _Array, *columns: _Array) -> None: ...
def next_returns(calls: _Array, lanes: _Array, wanted: _Array, times: _Array) -> _Array: ...
def add_messages(
    calls: _Array, lanes: _Array, dependencies: _Array, count: int, *messages: _Array
) -> int: ...
def group_members(operations: _Array, rows: _Array, places: _Array, members: _Array) -> None: ...
def sort_members(calls: _Array, first_members: _Array, members: _Array) -> None: ...
def add_collectives(
    calls: _Array,
    dependencies: _Array,
    count: int,
    first_members: _Array,
    members: _Array,
    finishers: _Array,
    roots: _Array,
    *shares: _Array,
) -> int: ...
def find_waits(
    calls: _Array, lanes: _Array, dependencies: _Array, last_members: _Array
) -> None: ...
