"""What solvemeter raises. Each message names the cause, and the remedy where there is one.

How a command can end.
"""

import math

SUCCESS, JOB_FAILED, BAD_INPUT = 0, 1, 2


class InputError(ValueError):
    """A system, a setting or a file of the user's cannot be used."""


class HarnessError(ValueError):
    """An option of the measurement, or one of our own files, cannot be used."""


class StorageError(OSError):
    """A result could not be written under its name. If it was saved elsewhere, this says where."""


class SingularMatrixError(ArithmeticError):
    """The matrix is singular to double precision. Every rank raises this."""

    @classmethod
    def at_condition(cls, condition: float) -> "SingularMatrixError":
        evidence = f"after scaling, its condition number is at least {condition:.1e}"
        if not condition < math.inf:
            evidence = "its columns are linearly dependent"
        return cls(f"the matrix is singular to double precision: {evidence}")


class UnrecoverableError(RuntimeError):
    """More ranks were lost than the tolerance covers. Raised on every rank that is left."""


class Unavailable(Exception):
    """A meter or a counter is not to be had here. It is recorded, and the run goes on."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


INPUT_ERRORS = (InputError, HarnessError)
