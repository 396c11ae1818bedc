"""How one repetition of a solve ended."""

from dataclasses import dataclass, field
from typing import Any, Self

from solvemeter.errors import SingularMatrixError
from solvemeter.harness.assembly.solves import ERRORS
from solvemeter.solvers.solution import Solution


@dataclass(frozen=True)
class Outcome:
    """The status of one repetition, and the figures of its verdict.

    `figures` are fields of the result. They are empty if the solve gave no x.
    """

    status: str
    error: str | None
    figures: dict[str, Any] = field(default_factory=dict)
    caveat: str | None = None

    @classmethod
    def of_error(cls, error: Exception) -> Self:
        status = "singular" if isinstance(error, SingularMatrixError) else "unrecoverable"
        return cls(status, str(error))

    @classmethod
    def of_solution(cls, solution: Solution) -> Self:
        check = solution.verification
        assert check
        figures = {name: getattr(check, name) for name in ERRORS} | {
            "refinement_steps": solution.refinement_steps,
            "factor_precision": "single" if solution.has_single_factors else "double",
            "pivot_growth": solution.pivot_growth,
        }
        return cls("passed" if check.passed else "failed", check.failure, figures, check.caveat)
