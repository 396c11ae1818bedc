"""Keeping Python's garbage collector out of the timed phases of a solve.

A full collection takes tens of milliseconds, for which every other rank would wait.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_garbage(is_enabled: bool) -> Iterator[None]:
    """Switch the automatic collection of reference cycles on or off within the block."""
    was_enabled = gc.isenabled()
    (gc.enable if is_enabled else gc.disable)()
    try:
        yield
    finally:
        (gc.enable if was_enabled else gc.disable)()
