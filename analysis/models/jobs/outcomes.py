"""Which jobs are expected to fail, judging by the configurations that failed in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.jobs.features import PROGRAM, is_number, settings_of
from solvemeter.harness.records.result import NOT_ENDED, SUCCEEDED

#: Jobs with these statuses have not ended, or were stopped or replaced for reasons outside their
#: configuration. They count neither as successes nor as failures.
INCONCLUSIVE_STATUSES = (
    *NOT_ENDED,
    "cancelled",
    "requeued",
    "interrupted",
    "superseded",
    "unknown",
)
#: Outcomes are kept for each program, and the total number of ranks follows from other settings.
_NOT_COMPARED = ("solver", "command", "ranks")
#: The whole range of a numeric setting spans a distance of 1, so a job with another category of
#: value is always further away.
_DISTANCE_BETWEEN_KINDS = 10.0
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Outcomes:
    """The configurations of one program that were tried, and whether each solved its system.

    `settings` maps each setting that varied to a column of values, which is parallel to `solved`.
    """

    settings: dict[str, list[Any]]
    solved: list[bool]

    def __post_init__(self) -> None:
        if any(len(values) != len(self.solved) for values in self.settings.values()):
            raise ValueError("the settings and the outcomes differ in length")

    @classmethod
    def by_program(cls, jobs: pl.DataFrame, has_swept_blocks: bool) -> dict[str, "Outcomes"]:
        """Return the outcomes of each program that has at least one failed configuration.

        A configuration failed if more of its jobs failed than succeeded. Jobs with an inconclusive
        status, such as cancelled, are ignored. Configurations that differ only in condition number
        count separately, since a precision may suffice for only one of them. Those that differ only
        in block size count separately only with `has_swept_blocks`.
        """
        jobs = jobs.filter(~pl.col("status").is_in(INCONCLUSIVE_STATUSES))
        # A job that left no result does not record which block size its run chose.
        ignored = (*_NOT_COMPARED, *(() if has_swept_blocks else ("block",)))
        names = [name for name in settings_of(jobs) if name not in ignored]
        fraction_solved = pl.col("status").is_in(SUCCEEDED).mean()
        outcomes = {}
        for (program,), own in jobs.group_by(PROGRAM, maintain_order=True):
            tried = own.group_by(names, maintain_order=True).agg(solved=fraction_solved >= 0.5)
            if not tried["solved"].all():
                varied = {
                    name: tried[name].to_list() for name in names if tried[name].n_unique() > 1
                }
                outcomes[str(program)] = cls(varied, tried["solved"].to_list())
        return outcomes

    def expected_to_solve(self, jobs: Sequence[Row]) -> np.ndarray:
        """Return for each job whether the nearest tried configuration solved its system.

        A job that is as near to a failure as to a success counts as failing.
        """
        is_solved = np.array(self.solved)
        if is_solved.all() or not is_solved.any():
            return np.full(len(jobs), is_solved.all())
        columns = [
            _coordinates(tried, [job.get(name) for job in jobs])
            for name, tried in self.settings.items()
        ]
        tried_places, places = np.split(np.hstack(columns), [len(is_solved)])
        to_success = KDTree(tried_places[is_solved]).query(places, p=1)[0]
        to_failure = KDTree(tried_places[~is_solved]).query(places, p=1)[0]
        return to_success < to_failure - _ROUNDING


def _coordinates(tried: list[Any], asked: list[Any]) -> np.ndarray:
    """Map the values of one setting to coordinates for a nearest-neighbour search.

    The result has a row for each `tried` value, and then for each `asked` one. Each text, zero and
    None is a category of its own. All other numbers form one category, in which the tried values
    are spaced evenly from 0 to 1. A number outside their range is placed at the nearer end.
    """
    kinds = [_kind_of(value) for value in (*tried, *asked)]
    columns = [
        [_DISTANCE_BETWEEN_KINDS * (kind == each) for kind in kinds]
        for each in dict.fromkeys(kinds[: len(tried)])
    ]
    if amounts := sorted({value for value in tried if _kind_of(value) is float}):
        numbers = [value if _kind_of(value) is float else amounts[0] for value in (*tried, *asked)]
        columns.append(np.interp(numbers, amounts, np.linspace(0, 1, len(amounts))).tolist())
    return np.column_stack(columns)


def _kind_of(value: Any) -> Any:
    return float if is_number(value) and value else value
