"""A lazy import of mpi4py's `MPI`, so that a solve can be planned on a machine without MPI."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import mpi4py
from lazy_object_proxy import Proxy

if TYPE_CHECKING:
    from mpi4py import MPI as MPI

    Comm = MPI.Intracomm
else:
    MPI, Comm = Proxy(lambda: import_module("mpi4py.MPI")), Any


@contextmanager
def without_starting_mpi() -> Iterator[None]:
    """Keep an import of mpi4py's `MPI` within the block from initialising MPI."""
    earlier, mpi4py.rc.initialize = mpi4py.rc.initialize, False
    try:
        yield
    finally:
        mpi4py.rc.initialize = earlier
