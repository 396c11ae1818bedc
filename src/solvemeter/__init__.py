"""Instrumented dense solvers for MPI. `__init__.pyi` lists the whole public API.

Its names load on first use, so that reading a result never starts MPI.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
