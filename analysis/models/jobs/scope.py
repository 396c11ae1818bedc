"""Which configurations solved their system in training, and what follows for the others.

Which values of each setting a model of jobs can give a figure for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.models.jobs.features import (
    PROGRAM,
    Features,
    commonest_first,
    is_amount,
    settings_of,
)
from solvemeter.analysis.models.origin import STUDY
from solvemeter.harness.meters.limits import is_as_asked
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    HALFWAY,
    PARAMETER,
    SPREAD,
    VARIABLE,
    PowerLimits,
)
from solvemeter.harness.records.result import NOT_ENDED, SUCCEEDED

#: Gives the block size that a run chooses for a matrix size, compute ranks and any grid.
BlockRule = Callable[[int, int, str | None], int]

_SETTINGS = [name for name in DIMENSIONS if name not in ("solver", "command", "kernel")]
_IN_THE_FORMULA = ("size", "compute_ranks", "nodes")
# The name of a `checkpoint_dir` does not matter, only that checkpoints go to disk.
_ON_DISK = "a folder"
_LISTED_VALUES = 6


@dataclass(frozen=True)
class Scope:
    """The settings of one program's training jobs.

    `seen` has the values of each setting, the commonest first. `shapes` has each combination of
    size, compute ranks, block and grid, and is empty if the model's file does not record them.
    """

    seen: dict[str, list[Any]]
    shapes: list[tuple[int | None, int, int | None, str | None]]

    @classmethod
    def by_program(cls, jobs: pl.DataFrame, features: Features) -> dict[str, "Scope"]:
        names = list(dict.fromkeys([*_SETTINGS, *features.seen]))
        jobs = with_columns_present(jobs, *names).with_columns(
            checkpoint_dir=pl.when(pl.col("checkpoint_dir").is_not_null()).then(pl.lit(_ON_DISK))
        )
        scopes = {}
        for (program,), own in jobs.group_by(PROGRAM, maintain_order=True):
            seen = {name: commonest_first(own[name]) for name in names}
            seen["fault_moment"] = commonest_first(own.filter(pl.col("faults") > 0)["fault_moment"])
            # The study chose its blocks by a rule of its own, so they count as left to the run.
            block = pl.when(pl.col("source").ne_missing(STUDY)).then("block")
            shapes = own.select("size", "compute_ranks", block, "grid").unique(maintain_order=True)
            scopes[str(program)] = cls(seen, shapes.rows())
        return scopes

    def has_chosen_blocks(self, block_rule: BlockRule) -> bool:
        """Return whether every job had the block size that a run chooses when it is given none."""
        return all(
            size is None or block in (None, block_rule(size, ranks, grid))
            for size, ranks, block, grid in self.shapes
        )


class ScopeTest:
    """Finds the settings of a job whose effect a program's training jobs do not show."""

    def __init__(
        self, program: str, scope: Scope, features: Features, block_rule: BlockRule
    ) -> None:
        self._program, self._scope, self._block_rule = program, scope, block_rule
        self._extrapolated = {*_IN_THE_FORMULA, *features.scales}
        self._has_chosen_blocks = "block" not in features.seen and scope.has_chosen_blocks(
            block_rule
        )
        self._grids = {grid for *_, grid in scope.shapes if grid}
        self._has_squarest_grids = all(map(_is_squarest, self._grids))

    def objections(self, jobs: Sequence[Row]) -> list[list[str]]:
        """Return for each job one sentence on each setting that keeps it from having a figure.

        The jobs have the same keys. A setting that they have no key for is as it was in training.
        """
        own = (n for n in (*self._scope.seen, *jobs[0]) if n.startswith((PARAMETER, VARIABLE)))
        found: list[list[str]] = [[] for _ in jobs]
        for name in dict.fromkeys([*(name for name in _SETTINGS if name in jobs[0]), *own]):
            judge = cache(partial(self._judge, name))
            for job, objections in zip(jobs, found, strict=True):
                if not _has_no_effect(name, job) and (text := judge(self._value_of(name, job))):
                    objections.append(text)
        return found

    def _value_of(self, name: str, job: Row) -> Any:
        """Return a job's setting in the form in which `Scope.seen` has it."""
        value = job.get(name)
        if name == "block" and job["solver"]:
            chosen = self._block_rule(job["size"], job["compute_ranks"], job.get("grid"))
            return None if self._has_chosen_blocks and value in (None, chosen) else value or chosen
        return _ON_DISK if name == "checkpoint_dir" and value else value

    def _judge(self, name: str, value: Any) -> str | None:
        """Say why there is no figure for this value of a setting, or return None if there is."""
        if name == "grid":
            return self._judge_grid(value)
        value = _or_default(name, value)
        seen = [_or_default(name, each) for each in self._scope.seen.get(name) or [None]]
        if name == "block" and self._has_chosen_blocks:
            seen = [None]
        if any(_is_same(name, value, each) for each in seen):
            return None
        amounts = [each for each in seen if is_amount(each)]
        if is_amount(value) and amounts and not _is_same(name, min(amounts), max(amounts)):
            # Only the cost formula extrapolates. Beyond their range, trees repeat its last value.
            if name in self._extrapolated or min(amounts) < value < max(amounts):
                return None
            had = f"from {setting_text(min(amounts))} to {setting_text(max(amounts))}"
        else:
            had = f"{_listed(name, seen)} only"
        return f"{self._program} was trained with {name} {had}, not {_listed(name, [value])}"

    def _judge_grid(self, grid: str | None) -> str | None:
        if grid is None or grid in self._grids or (self._has_squarest_grids and _is_squarest(grid)):
            return None
        had = "squarest" if self._has_squarest_grids else _listed("grid", sorted(self._grids))
        return f"{self._program} was trained with grid {had} only, not {grid}"


def _has_no_effect(name: str, job: Row) -> bool:
    if name == "fault_moment":
        return not job.get("faults")
    # Only mixed precision does more work on a harder matrix, so any can stand for a random one.
    return name == "condition" and job.get(name) is None and job.get("precision") != "mixed"


def _or_default(name: str, value: Any) -> Any:
    """Return the value that a setting has, where a file or a question leaves it unset."""
    if name == "fault_moment" and value in (None, HALFWAY):
        return SPREAD  # Both lose half of the work on average.
    return DIMENSIONS[name].default if value is None and name in DIMENSIONS else value


def _is_same(name: str, first: Any, second: Any) -> bool:
    """Compare two values. A frequency or a cap was read back from the node, and so may be off."""
    if name in PowerLimits.__struct_fields__ and first and second:
        return is_as_asked(first, second)
    return bool(first == second)


def _is_squarest(grid: str) -> bool:
    """Return whether no other grid of as many ranks is nearer to a square.

    >>> _is_squarest("2x3"), _is_squarest("1x4"), _is_squarest("3x2")
    (True, False, False)
    """
    rows, columns = map(int, grid.split("x"))
    return rows <= columns and all((rows * columns) % more for more in range(rows + 1, columns))


def _listed(name: str, values: Sequence[Any]) -> str:
    dimension = DIMENSIONS[name].dimension if name in DIMENSIONS else None
    unset = (dimension and dimension.unset) or "unset"
    words = [
        unset if value is None else setting_text(value) if type(value) is float else str(value)
        for value in values[:_LISTED_VALUES]
    ]
    return " and ".join(words) + " and others" * (len(values) > _LISTED_VALUES)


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
