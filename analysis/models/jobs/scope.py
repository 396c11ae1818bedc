"""Which settings a job model can predict.

`Scope` records the settings of the training jobs, and `ScopeCheck` compares new jobs with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import polars as pl

from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.models.jobs.features import PROGRAM, Features, commonest_first, is_number
from solvemeter.analysis.models.origin import STUDY
from solvemeter.harness.meters.limits import matches_requested_limit
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    HALFWAY,
    PARAMETER_PREFIX,
    SPREAD,
    PowerLimits,
)

#: Returns the default block size for a matrix size, a number of compute ranks and an optional grid.
BlockRule = Callable[[int, int, str | None], int]

_SETTINGS = [name for name in DIMENSIONS if name not in ("solver", "command", "kernel")]
#: The settings that the cost formula always extrapolates.
_IN_THE_FORMULA = ("size", "poisson", "compute_ranks", "nodes")
#: Replaces any `checkpoint_dir`, since only the fact that checkpoints go to disk matters. Saved
#: models contain this text.
_ON_DISK = "a folder"
_LISTED_VALUES = 6


@dataclass(frozen=True)
class Scope:
    """The settings that one program had in the training jobs.

    `seen` has the values of each setting, the commonest first. `shapes` has each combination of
    size, compute ranks, block size and grid, and is empty if the model's file does not record them.
    """

    seen: dict[str, list[Any]]
    shapes: list[tuple[int | None, int, int | None, str | None]]

    @classmethod
    def by_program(cls, jobs: pl.DataFrame, features: Features) -> dict[str, "Scope"]:
        """Return the settings that each program had in the training jobs, by the program's name."""
        names = list(dict.fromkeys([*_SETTINGS, *features.seen]))
        jobs = with_columns_present(jobs, *names).with_columns(
            checkpoint_dir=pl.when(pl.col("checkpoint_dir").is_not_null()).then(pl.lit(_ON_DISK))
        )
        scopes = {}
        for (program,), own in jobs.group_by(PROGRAM, maintain_order=True):
            seen = {name: commonest_first(own[name]) for name in names}
            seen["fault_moment"] = commonest_first(own.filter(pl.col("faults") > 0)["fault_moment"])
            # The study chose its blocks by a rule of its own, so they count as defaults.
            block = pl.when(pl.col("source").ne_missing(STUDY)).then("block")
            shapes = own.select("size", "compute_ranks", block, "grid").unique(maintain_order=True)
            scopes[str(program)] = cls(seen, shapes.rows())
        return scopes

    def has_chosen_blocks(self, block_rule: BlockRule) -> bool:
        """Return whether every training job had the default block size that `block_rule` gives."""
        return all(
            size is None or block in (None, block_rule(size, ranks, grid))
            for size, ranks, block, grid in self.shapes
        )


class ScopeCheck:
    """A check for job settings whose effect on the cost the training jobs do not show."""

    def __init__(
        self, program: str, scope: Scope, features: Features, block_rule: BlockRule
    ) -> None:
        self._program, self._scope, self._block_rule = program, scope, block_rule
        self._extrapolated = {*_IN_THE_FORMULA, *features.scaling_features}
        self._has_chosen_blocks = "block" not in features.seen and scope.has_chosen_blocks(
            block_rule
        )
        self._grids = {grid for *_, grid in scope.shapes if grid}
        self._has_squarest_grids = all(map(_is_squarest, self._grids))

    def objections(self, jobs: Sequence[Row]) -> list[list[str]]:
        """Return, for each job, a message on each setting that prevents a prediction.

        All jobs must have the same keys. A standard setting that has no key is taken to be as in
        training, but a missing parameter or environment variable counts as unset.
        """
        own = (
            n
            for n in (*self._scope.seen, *jobs[0])
            if n.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX))
        )
        found: list[list[str]] = [[] for _ in jobs]
        for name in dict.fromkeys([*(name for name in _SETTINGS if name in jobs[0]), *own]):
            check = cache(partial(self._check_value, name))
            for job, objections in zip(jobs, found, strict=True):
                if not _has_no_effect(name, job) and (text := check(self._value_of(name, job))):
                    objections.append(text)
        return found

    def _value_of(self, name: str, job: Row) -> Any:
        """Return a job's value for a setting, in the form that `_check_value` compares.

        The default block size becomes None if all training jobs had their default, and is filled in
        otherwise. Any checkpoint directory becomes `_ON_DISK`.
        """
        value = job.get(name)
        if name == "block" and job["solver"] and any(self._scope.seen.get("block", [1])):
            chosen = self._block_rule(job["size"], job["compute_ranks"], job.get("grid"))
            return None if self._has_chosen_blocks and value in (None, chosen) else value or chosen
        return _ON_DISK if name == "checkpoint_dir" and value else value

    def _check_value(self, name: str, value: Any) -> str | None:
        """Return why the model cannot predict a job with this value of a setting, or None."""
        if name == "grid":
            return self._check_grid(value)
        value = _or_default(name, value)
        seen = [_or_default(name, each) for each in self._scope.seen.get(name) or [None]]
        if name == "block" and self._has_chosen_blocks:
            seen = [None]
        if any(_is_same(name, value, each) for each in seen):
            return None
        amounts = [each for each in seen if is_number(each)]
        if is_number(value) and amounts and not _is_same(name, min(amounts), max(amounts)):
            # Only the cost formula extrapolates. Outside their range, trees are constant.
            if name in self._extrapolated or min(amounts) < value < max(amounts):
                return None
            had = f"from {setting_text(min(amounts))} to {setting_text(max(amounts))}"
        else:
            had = f"{_listed(name, seen)} only"
        return f"{self._program} was trained with {name} {had}, not {_listed(name, [value])}"

    def _check_grid(self, grid: str | None) -> str | None:
        if grid is None or grid in self._grids or (self._has_squarest_grids and _is_squarest(grid)):
            return None
        had = "squarest" if self._has_squarest_grids else _listed("grid", sorted(self._grids))
        return f"{self._program} was trained with grid {had} only, not {grid}"


def _has_no_effect(name: str, job: Row) -> bool:
    """Return whether the named setting cannot affect this job's cost, and so needs no check."""
    if name == "fault_moment":
        return not job.get("faults")
    # Only mixed precision does more work on an ill-conditioned matrix. In any other precision, jobs
    # with any condition number also predict a job with the default random matrix.
    return name == "condition" and job.get(name) is None and job.get("precision") != "mixed"


def _or_default(name: str, value: Any) -> Any:
    """Return a setting's value in a form for comparison, with its default in place of None.

    A `fault_moment` that is unset or `HALFWAY` becomes `SPREAD`.
    """
    if name == "fault_moment" and value in (None, HALFWAY):
        return SPREAD  # Both lose half of the work on average.
    return DIMENSIONS[name].default if value is None and name in DIMENSIONS else value


def _is_same(name: str, first: Any, second: Any) -> bool:
    """Return whether two values of a setting are equal.

    A CPU frequency or a power cap is read back from the node, so it may differ a little.
    """
    if name in PowerLimits.__struct_fields__ and first and second:
        return matches_requested_limit(first, second)
    return bool(first == second)


def _is_squarest(grid: str) -> bool:
    """Return whether a process grid has the most nearly square shape with rows ≤ columns.

    >>> _is_squarest("2x3"), _is_squarest("1x4"), _is_squarest("3x2")
    (True, False, False)
    """
    rows, columns = map(int, grid.split("x"))
    return rows <= columns and all((rows * columns) % more for more in range(rows + 1, columns))


def _listed(name: str, values: Sequence[Any]) -> str:
    """Format the first few values of a setting for a message."""
    dimension = DIMENSIONS[name].dimension if name in DIMENSIONS else None
    unset = (dimension and dimension.unset) or "unset"
    words = [
        unset if value is None else setting_text(value) if type(value) is float else str(value)
        for value in values[:_LISTED_VALUES]
    ]
    return " and ".join(words) + " and others" * (len(values) > _LISTED_VALUES)
