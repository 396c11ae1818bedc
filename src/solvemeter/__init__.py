"""Instrumented dense solvers for MPI. These names are the whole public API: see docs/python.md.

They load on first use, so that reading a result never starts MPI.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from solvemeter.analysis.loading import Data as Data
    from solvemeter.analysis.loading import load as load
    from solvemeter.harness.errors import HarnessError as HarnessError
    from solvemeter.harness.recording.session import Session as Session
    from solvemeter.solvers.checks.verification import Verification as Verification
    from solvemeter.solvers.checks.verification import verify as verify
    from solvemeter.solvers.distribution.plan import Checkpointing as Checkpointing
    from solvemeter.solvers.errors import InputError as InputError
    from solvemeter.solvers.errors import SingularMatrixError as SingularMatrixError
    from solvemeter.solvers.errors import UnrecoverableError as UnrecoverableError
    from solvemeter.solvers.methods.driver import Solution as Solution
    from solvemeter.solvers.observer import Observer as Observer
    from solvemeter.solvers.observer import SimulatedLoss as SimulatedLoss
    from solvemeter.solvers.solving import solve as solve
    from solvemeter.solvers.systems.base import System as System
    from solvemeter.solvers.systems.generated import GeneratedSystem as GeneratedSystem
    from solvemeter.solvers.systems.stored import StoredSystem as StoredSystem

_HOMES = {
    "Checkpointing": "solvers.distribution.plan",
    "Data": "analysis.loading",
    "GeneratedSystem": "solvers.systems.generated",
    "HarnessError": "harness.errors",
    "InputError": "solvers.errors",
    "Observer": "solvers.observer",
    "Session": "harness.recording.session",
    "SimulatedLoss": "solvers.observer",
    "SingularMatrixError": "solvers.errors",
    "Solution": "solvers.methods.driver",
    "StoredSystem": "solvers.systems.stored",
    "System": "solvers.systems.base",
    "UnrecoverableError": "solvers.errors",
    "Verification": "solvers.checks.verification",
    "load": "analysis.loading",
    "solve": "solvers.solving",
    "verify": "solvers.checks.verification",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'solvemeter' has no attribute {name!r}")
    return getattr(import_module(f"solvemeter.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
