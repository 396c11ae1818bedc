"""What a solve can raise."""


class InputError(ValueError):
    """The system or the options cannot be used. The message names the cause and the remedy."""


class SingularMatrixError(ArithmeticError):
    """Elimination met a column with no pivot. Raised on every rank."""


class UnrecoverableError(RuntimeError):
    """More ranks were lost than the tolerance covers. Raised on every rank that is left."""
