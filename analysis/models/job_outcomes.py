"""Which configurations solved their system in training, and what follows for the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.job_features import PROGRAM, is_amount, settings_of
from solvemeter.harness.storage.result import NOT_ENDED, SUCCEEDED

# Jobs with these statuses were stopped or replaced for reasons outside their configuration.
WITHOUT_VERDICT = (*NOT_ENDED, "cancelled", "requeued", "interrupted", "superseded", "unknown")
# The program is the key of the table, and the number of all ranks follows from the other settings.
_NOT_COMPARED = ("solver", "command", "ranks")
# The whole range of an amount is a distance of 1, so a job of another kind is always further away.
_DISTANCE_BETWEEN_KINDS = 10.0
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Outcomes:
    """The configurations of one program that were tried, and whether each solved its system.

    `settings` has a column of values for each setting, with one entry for each of `solved`.
    """

    settings: dict[str, list[Any]]
    solved: list[bool]

    def __post_init__(self) -> None:
        if any(len(values) != len(self.solved) for values in self.settings.values()):
            raise ValueError("the settings and the outcomes differ in length")

    @classmethod
    def by_program(cls, jobs: pl.DataFrame, has_swept_blocks: bool) -> dict[str, "Outcomes"]:
        """Return the outcomes of each program that has a configuration that failed.

        A configuration failed if more of its jobs failed than succeeded. Twins that differ in
        condition number are judged apart, since a precision may do for only one of them.
        """
        jobs = jobs.filter(~pl.col("status").is_in(WITHOUT_VERDICT))
        # A job that left no result does not say which block its run chose.
        ignored = (*_NOT_COMPARED, *(() if has_swept_blocks else ("block",)))
        names = [name for name in settings_of(jobs) if name not in ignored]
        share_solved = pl.col("status").is_in(SUCCEEDED).mean()
        outcomes = {}
        for (program,), own in jobs.group_by(PROGRAM, maintain_order=True):
            tried = own.group_by(names, maintain_order=True).agg(solved=share_solved >= 0.5)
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
    """Place the tried and then the asked values of one setting, with a row for each.

    Text, zero and an unset value are each a kind of its own. The other numbers are one kind, spaced
    evenly from 0 to 1 in the order of the tried ones. Beyond those, a number is at their end.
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
    return float if is_amount(value) and value else value
