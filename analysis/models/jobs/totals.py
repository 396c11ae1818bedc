"""Results derived from job predictions: totals, wall times and the best configuration."""

import math

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.jobs.predictor import (
    EXPECTED_TO_SOLVE,
    KNOWN_TO_FIT,
    NO_PREDICTION,
    NODE_HOURS,
)

_RUNTIME, _ENERGY = TARGETS["runtime"].column, TARGETS["energy"].column
#: The columns of the predictions that `total` adds up.
SUMMED = (_ENERGY, _RUNTIME, NODE_HOURS)
_SET_UP_SECONDS = 60


def has_prediction(prediction: Row) -> bool:
    """Return whether a job has a predicted value for at least one target."""
    return any(prediction[target.column]["predicted"] is not None for target in TARGETS.values())


def total(predictions: list[Row]) -> Row:
    """Add up the predicted energy, runtime and node-hours of the jobs, and count the jobs.

    A sum is None if any job lacks that value. The interval bounds are added as if every job erred
    in the same direction, so they are wide.
    """

    def summed(column: str, key: str) -> float | None:
        values = [row[column][key] for row in predictions]
        return None if None in values else math.fsum(values)

    counts = {
        "jobs": len(predictions),
        "jobs_without_figure": sum(not has_prediction(row) for row in predictions),
        "jobs_expected_to_fail": sum(row[EXPECTED_TO_SOLVE] is False for row in predictions),
    }
    keys = "predicted", "low", "high"
    return counts | {column: {key: summed(column, key) for key in keys} for column in SUMMED}


def wall_seconds(prediction: Row) -> int | None:
    """Propose a job's wall-time limit in seconds, rounded up to whole minutes.

    One job in twenty exceeds the high end of its interval and would be killed there, so the limit
    multiplies the high end by its ratio to the predicted runtime, and adds time to start. Return
    None if the job has no interval or is expected to fail.
    """
    runtime = prediction[_RUNTIME]
    if runtime["high"] is None or prediction[EXPECTED_TO_SOLVE] is False:
        return None
    return 60 * math.ceil((runtime["high"] ** 2 / runtime["predicted"] + _SET_UP_SECONDS) / 60)


def least_energy(predictions: list[Row], deadline_seconds: float) -> Row | None:
    """Return the configuration of least energy that is expected to solve within the deadline.

    The high end of its runtime interval (or its predicted runtime, if it has no interval) must meet
    the deadline, and it must be known to fit on its nodes. Return None if no configuration
    qualifies.
    """
    candidates = (
        row for row in predictions if row[KNOWN_TO_FIT] and _is_in_time(row, deadline_seconds)
    )
    return min(candidates, key=lambda row: row[_ENERGY]["predicted"], default=None)


def why_none_meets_deadline(predictions: list[Row], deadline_seconds: float) -> str:
    """Explain why none of the predicted configurations can be recommended for the deadline."""
    within = f"within {deadline_seconds:g} s"
    lacking = [row for row in predictions if not has_prediction(row)]
    if len(lacking) == len(predictions):
        reasons = (text for row in lacking for text in row["warnings"] if NO_PREDICTION in text)
        reason = next(reasons, "training had too few jobs").removeprefix(NO_PREDICTION)
        return f"no configuration has a prediction to compare with the deadline: {reason}"
    if any(_is_in_time(row, deadline_seconds) for row in predictions):
        return (
            f"each configuration that is predicted to end {within} needs more cores on a node "
            "than training used, so none is recommended"
        )
    others = f"; {len(lacking):,} of the {len(predictions):,} had no prediction" if lacking else ""
    return f"no configuration is predicted to solve its system {within}{others}"


def _is_in_time(prediction: Row, deadline_seconds: float) -> bool:
    """Return whether a job has a predicted energy and is expected to solve within the deadline.

    The high end of its runtime interval must meet the deadline, or its predicted runtime if it has
    no interval.
    """
    seconds = prediction[_RUNTIME]["high"] or prediction[_RUNTIME]["predicted"]
    if (
        not prediction[EXPECTED_TO_SOLVE]
        or seconds is None
        or prediction[_ENERGY]["predicted"] is None
    ):
        return False
    return bool(seconds <= deadline_seconds)
