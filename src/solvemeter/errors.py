"""The exceptions that solvemeter raises, and the exit codes of its commands.

Each message names the cause, and the remedy where there is one.
"""

import math

#: The exit codes of every command.
SUCCESS, JOB_FAILED, BAD_INPUT = 0, 1, 2


class InputError(ValueError):
    """A system, a setting or an input file cannot be used.

    The message names the cause and, where there is one, the remedy. Collective calls such as
    `solve` raise this error on every rank, even if only one rank found the problem.
    """


class HarnessError(ValueError):
    """A measurement option, or a file that solvemeter wrote, cannot be used.

    For example, `Session` raises this error for an invalid argument.
    """


class StorageError(OSError):
    """A result could not be written to its output path.

    If the result was saved somewhere else, the message says where.
    """


class SingularMatrixError(ArithmeticError):
    """The matrix is singular to double precision.

    `solve` and `factor` raise this error on every rank, even with `verified=False`. The message
    gives the evidence: a zero pivot, or a lower bound on the condition number after scaling.
    """

    @classmethod
    def at_condition(cls, condition: float) -> "SingularMatrixError":
        """Create the error for a matrix whose condition number is too large.

        Parameters
        ----------
        condition : float
            A lower bound on the condition number of the scaled matrix. It may be infinite.

        Returns
        -------
        SingularMatrixError
            The error, with the bound in its message if the bound is finite.
        """
        evidence = f"after scaling, its condition number is at least {condition:.1e}"
        if not condition < math.inf:
            evidence = "its columns are linearly dependent"
        return cls(f"the matrix is singular to double precision: {evidence}")


class UnrecoverableError(RuntimeError):
    """A solve lost ranks and could not recover.

    Usually more ranks were lost together than its `tolerance` covers, or no process was left to
    replace one. The error is raised on every surviving rank.
    """


class Unavailable(Exception):
    """An energy meter or a hardware counter cannot be used on this machine.

    The reason is recorded, and the run continues. `remedy` says how to make it available.
    """

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


#: The errors that mean bad input, and not a failed job.
INPUT_ERRORS = (InputError, HarnessError)
