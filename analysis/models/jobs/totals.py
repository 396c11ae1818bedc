"""What follows from the predictions of jobs: totals, wall times, and the best configuration."""

import math

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.jobs.predictor import FITS, NO_FIGURE, NODE_HOURS, SOLVES

_RUNTIME, _ENERGY = TARGETS["runtime"].column, TARGETS["energy"].column
#: The columns of the predictions that `total` adds up.
SUMMED = (_ENERGY, _RUNTIME, NODE_HOURS)
_SET_UP_SECONDS = 60


def has_figure(prediction: Row) -> bool:
    return any(prediction[target.column]["predicted"] is not None for target in TARGETS.values())


def total(predictions: list[Row]) -> Row:
    """Add up the predictions. A sum is None if any job lacks its figure.

    The bounds add up as if every job erred the same way, so they are wide.
    """

    def summed(column: str, key: str) -> float | None:
        values = [row[column][key] for row in predictions]
        return None if None in values else math.fsum(values)

    counts = {
        "jobs": len(predictions),
        "jobs_without_figure": sum(not has_figure(row) for row in predictions),
        "jobs_expected_to_fail": sum(row[SOLVES] is False for row in predictions),
    }
    keys = "predicted", "low", "high"
    return counts | {column: {key: summed(column, key) for key in keys} for column in SUMMED}


def wall_seconds(prediction: Row) -> int | None:
    """Propose a wall time, in whole minutes, for a job that has an interval and is not to fail.

    One job in twenty passes its interval's high end, and would be lost. So this goes as far again.
    """
    runtime = prediction[_RUNTIME]
    if runtime["high"] is None or prediction[SOLVES] is False:
        return None
    return 60 * math.ceil((runtime["high"] ** 2 / runtime["predicted"] + _SET_UP_SECONDS) / 60)


def least_energy(predictions: list[Row], deadline_seconds: float) -> Row | None:
    """Return the configuration of least energy that solves its system within the deadline.

    The whole interval of its runtime must meet the deadline, and it must be known to fit on its
    nodes.
    """
    candidates = (row for row in predictions if row[FITS] and _is_in_time(row, deadline_seconds))
    return min(candidates, key=lambda row: row[_ENERGY]["predicted"], default=None)


def why_none_is_named(predictions: list[Row], deadline_seconds: float) -> str:
    """Say why `least_energy` finds no configuration among these."""
    within = f"within {deadline_seconds:g} s"
    lacking = [row for row in predictions if not has_figure(row)]
    if len(lacking) == len(predictions):
        reasons = (text for row in lacking for text in row["warnings"] if NO_FIGURE in text)
        reason = next(reasons, "training had too few jobs").removeprefix(NO_FIGURE)
        return f"no configuration has a figure to compare with the deadline: {reason}"
    if any(_is_in_time(row, deadline_seconds) for row in predictions):
        return (
            f"each configuration that is predicted to end {within} needs more cores on a node "
            "than training used, so none is named"
        )
    others = f"; {len(lacking):,} of the {len(predictions):,} had no figure" if lacking else ""
    return f"no configuration is predicted to solve its system {within}{others}"


def _is_in_time(prediction: Row, deadline_seconds: float) -> bool:
    """Return whether a job has an energy, and is expected to solve its system in time."""
    seconds = prediction[_RUNTIME]["high"] or prediction[_RUNTIME]["predicted"]
    if not prediction[SOLVES] or seconds is None or prediction[_ENERGY]["predicted"] is None:
        return False
    return bool(seconds <= deadline_seconds)
