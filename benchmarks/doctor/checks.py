"""The outcome of one check of `solvemeter doctor --check`."""

from typing import Literal, Self

from msgspec import Struct

Status = Literal["passed", "failed", "not checked"]


class Check(Struct, frozen=True):
    """The outcome of one check, which is one row of the table.

    `source` is the counter source or the meter, and `name` says what was checked. `measured` and
    `reference`, the value that it was compared with, are in `unit`. A value that is unknown is
    None.
    """

    source: str
    name: str
    status: Status
    detail: str
    measured: float | None = None
    reference: float | None = None
    unit: str = ""

    @classmethod
    def of_agreement(
        cls,
        source: str,
        name: str,
        measured: float,
        reference: float,
        unit: str,
        *,
        tolerance: float,
        reference_name: str,
    ) -> Self:
        """Create a check that passes if `measured` is within `tolerance` of a positive reference.

        >>> Check.of_agreement("", "", 2, 4, "", tolerance=0.1, reference_name="the truth").detail
        '0.5 times the truth, which is off by more than 10%'
        """
        ratio = measured / reference
        if abs(ratio - 1) <= tolerance:
            detail = f"within {tolerance:.0%} of {reference_name}"
            return cls(source, name, "passed", detail, measured, reference, unit)
        detail = f"{ratio:.3g} times {reference_name}, which is off by more than {tolerance:.0%}"
        return cls(source, name, "failed", detail, measured, reference, unit)
