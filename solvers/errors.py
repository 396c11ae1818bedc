"""What a solve can raise."""


class InputError(ValueError):
    """The system or the options cannot be used. The message names the cause and the remedy."""


class SingularMatrixError(ArithmeticError):
    """Elimination met a column with no pivot. Raised on every rank."""

    @classmethod
    def at_zero_pivot(cls, precision: str) -> "SingularMatrixError":
        remedy = "; try double precision" if precision == "single" else ""
        return cls(f"the matrix is singular in {precision} precision: a pivot is zero{remedy}")


class UnrecoverableError(RuntimeError):
    """More ranks were lost than the tolerance covers. Raised on every rank that is left."""
