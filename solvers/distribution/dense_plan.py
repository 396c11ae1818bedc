"""The plan of a dense elimination: its block-cyclic layout and its steps. It needs no MPI."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.layout import Axis
from solvemeter.solvers.distribution.plan import Plan, Workload, require_count

PIVOTINGS = ("tournament", "partial")


class DenseWorkload(Workload, Protocol):
    """The part of a dense solver's interface that a plan needs. `methods.base.Method` has it."""

    is_transposed: bool
    keeps_snapshots: bool
    default_pivoting: str

    def spare_position(self, plan: "DensePlan", spare: int) -> tuple[int, int] | None: ...


@dataclass(frozen=True)
class DensePlan(Plan):
    """The plan of an elimination, which adds the layout and the pivoting to any solve's plan.

    `nrhs` is the number of right-hand sides that are carried through the elimination, and is 0 for
    a factorisation alone. `positions` gives each compute rank's process row and column for a solve
    in place, and is None otherwise. `is_benchmark` is copied from the system.
    """

    workload: DenseWorkload
    block: int
    _: KW_ONLY
    positions: tuple[tuple[int, int], ...] | None = None
    is_benchmark: bool = True
    pivoting: str = "tournament"

    def __post_init__(self) -> None:
        if self.pivoting not in PIVOTINGS:
            choices = " or ".join(PIVOTINGS)
            raise InputError(f"the pivoting must be {choices}, not {self.pivoting!r}")
        super().__post_init__()
        require_count("size", self.size)
        require_count("block size", self.block)

    @property
    def is_mixed(self) -> bool:
        return self.precision == "mixed"

    @property
    def is_in_place(self) -> bool:
        return self.positions is not None

    @property
    def is_transposed(self) -> bool:
        """Whether the ranks store the transpose [Aᵀ; bᵀ] instead of [A | b].

        That holds for a solve in place too, since A stored by columns is Aᵀ stored by rows.
        """
        return self.workload.is_transposed or self.is_in_place

    @cached_property
    def steps(self) -> int:
        return -(-self.size // self.block)

    @property
    def group_width(self) -> int:
        """The number of columns in a group of panels, which has one panel per process column."""
        return self.grid[1] * self.block

    @property
    def panel_buffers(self) -> int:
        """The number of panels that a rank holds. With three, it can post a broadcast early."""
        return 3 if self.grid[1] > 2 else 2

    @property
    def keeps_factors(self) -> bool:
        """Whether L is protected and saved, for later right-hand sides or x's error estimate."""
        return self.nrhs == 0 or not self.is_benchmark

    @property
    def keeps_snapshots(self) -> bool:
        return self.workload.keeps_snapshots and self.tolerance > 0

    @property
    def checkpoint_interval_steps(self) -> int:
        return self.checkpointing.every_steps or max(1, self.steps // 4)

    def in_single(self) -> "DensePlan":
        """Return the plan of the single-precision factorisation that a mixed solve tries first.

        The plan has no right-hand sides, so A is factored alone and its factors are kept.
        """
        return replace(self, precision="single", nrhs=0)

    def in_double(self) -> "DensePlan":
        """Return the plan of the double-precision elimination that a mixed solve falls back on."""
        return replace(self, precision="double")

    def panel_columns(self, step: int) -> tuple[int, int]:
        """Return the first global column of a step's panel, and the column after its last."""
        return min(step * self.block, self.size), min((step + 1) * self.block, self.size)

    def work_left_after(self, steps: int) -> float:
        """Return the fraction of the elimination's operations that remains after `steps` steps."""
        return self.workload.work_left(1 - self.panel_columns(steps)[0] / self.size)

    def panels(self) -> list[tuple[int, int]]:
        """Return the start and stop column of every panel, in order."""
        return [self.panel_columns(step) for step in range(self.steps)]

    def position(self, rank: int) -> tuple[int, int] | None:
        if rank < self.compute_ranks:
            return self.positions[rank] if self.positions else divmod(rank, self.grid[1])
        return self.workload.spare_position(self, rank - self.compute_ranks)

    def axes(self, row: int, column: int) -> tuple[Axis, Axis]:
        """Return the row axis and the column axis of the local matrix at a grid position.

        The matrix is [A | b], or its transpose if the plan `is_transposed`.
        """
        height, width = self.size, self.size + self.nrhs
        if self.is_transposed:
            height, width = width, height
        # A spare's checksum is as wide as the widest local matrix, that of process column 0.
        column = column if column < self.grid[1] else 0
        rows = Axis(height, self.block, self.grid[0], row)
        return rows, Axis(width, self.block, self.grid[1], column)

    def choices(self) -> dict[str, Any]:
        pivoting = None if self.pivoting == self.workload.default_pivoting else self.pivoting
        return super().choices() | {"block": self.block, "pivoting": pivoting}

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"block": self.block, "pivot_search": self.pivoting}
