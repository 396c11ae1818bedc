"""A lazy import of mpi4py's `MPI`, so that a solve can be planned on a machine without MPI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lazy_object_proxy import Proxy

if TYPE_CHECKING:
    from mpi4py import MPI as MPI

    Comm = MPI.Intracomm
else:
    MPI, Comm = Proxy(lambda: import_module("mpi4py.MPI")), Any
