"""Instrumented linear solvers for MPI, with tools that measure and analyse their runs.

`__init__.pyi` lists the whole public API; start with `solve`. Submodules may change in any release.
The names are imported on first use, so that reading a result never starts MPI.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
