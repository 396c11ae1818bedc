"""Which failures a protection in memory survives, with the ranks placed as `run` places them.

What `advise` is asked, and the protections that it chooses from.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import polars as pl

from solvemeter.analysis.models.advice.planner import Planner

MOST_SIZE = 50_000_000
#: `checkpoints` are LU's in memory, `checksums` are IMe's, and `disk` is `--checkpoint-dir`.
PROTECTIONS = ("none", "checkpoints", "checksums", "disk")
#: The protection that a tolerance gives each solver.
IN_MEMORY = {"lu": "checkpoints", "ime": "checksums"}


@dataclass(frozen=True)
class Question:
    """One solve, and the failures that threaten it.

    `ranks` counts the compute ranks; spares come on top. A `failure` takes all ranks of one node,
    or one process. A field that is None is taken from the measured jobs.
    """

    size: int
    ranks: int
    mtbf_seconds: float
    restart_seconds: float | None = None
    tolerance: int | None = None
    ranks_per_node: int | None = None
    failure: Literal["node", "process"] = "node"


class Strategy(NamedTuple):
    """One way to run a solve: a protection, with the solver and tolerance that provide it."""

    protection: str
    solver: str
    tolerance: int

    @property
    def is_in_memory(self) -> bool:
        return self.protection in IN_MEMORY.values()

    @property
    def is_on_disk(self) -> bool:
        return self.protection == "disk"

    def __str__(self) -> str:
        words = [f"a tolerance of {self.tolerance}"] if self.tolerance else []
        words += ["checkpoints on disk"] if self.is_on_disk else []
        return (
            f"{self.solver} with {' and '.join(words)}" if words else f"unprotected {self.solver}"
        )


@dataclass(frozen=True)
class Layout:
    """The compute ranks of a solve, and the most ranks that one node holds.

    A job takes the fewest nodes that hold its ranks and spares. A failure takes one of those
    nodes if `node_fails`, and otherwise one process.
    """

    planner: Planner
    compute_ranks: int
    ranks_per_node: int
    node_fails: bool = True

    def spare_ranks(self, solver: str, tolerance: int) -> int:
        if not tolerance:
            return 0
        return self.planner.spare_ranks(solver, self.compute_ranks, tolerance)

    def nodes(self, solver: str, tolerance: int) -> int:
        ranks = self.compute_ranks + self.spare_ranks(solver, tolerance)
        return -(-ranks // self.ranks_per_node)

    def ranks_lost(self, solver: str, tolerance: int) -> int:
        """Return the most ranks that one failure takes from a protected group.

        LU protects all ranks as one group, and IMe each process row. `hosts.order_processes`
        deals a group's ranks over the nodes in turn, which is the best that can be done.
        """
        if not self.node_fails:
            return 1
        spare_ranks = self.spare_ranks(solver, tolerance)
        groups = spare_ranks // tolerance
        group_ranks = (self.compute_ranks + spare_ranks) // groups
        return -(-group_ranks // self.nodes(solver, tolerance))

    def failures_survived(self, solver: str, tolerance: int) -> int:
        """Return how many failures at once the tolerance covers, wherever they strike."""
        ranks = self.compute_ranks + self.spare_ranks(solver, tolerance)
        if not tolerance or not self.planner.can_protect(solver, ranks):
            return 0
        return tolerance // self.ranks_lost(solver, tolerance)

    def least_tolerance(self, solver: str) -> int | None:
        """Return the least tolerance that survives a failure, or None if `run` accepts none."""
        tolerances = range(1, self.planner.max_tolerance + 1)
        return next((each for each in tolerances if self.failures_survived(solver, each)), None)


def measured_ranks_per_node(jobs: pl.DataFrame) -> tuple[int, str]:
    """Return the most ranks that the jobs show a node to hold, and the words for that source.

    Jobs on one node show nothing of how a larger job would be spread, so their node counts as
    full where its cores are known.
    """
    nodes = pl.col("nodes").fill_null(1)
    counts = pl.col("ranks_by_host").str.extract_all(r"\d+(,|$)")
    fullest = counts.list.eval(pl.element().str.strip_chars(",").cast(pl.Int64)).list.max()
    evenly = (pl.coalesce("ranks", "compute_ranks") + nodes - 1) // nodes
    placed, cores, most_nodes = jobs.select(
        placed=pl.coalesce(fullest, evenly).max(),
        cores=(pl.col("cores_per_node") // pl.col("threads")).max(),
        most_nodes=nodes.max(),
    ).row(0)
    if most_nodes == 1 and (cores or 0) > placed:
        return cores, "as many as the measured node has cores for"
    return placed, "the most that a measured job had on one node"
