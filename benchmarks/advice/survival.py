"""Which failures a protection in memory survives, with the ranks placed as `run` places them."""

from dataclasses import dataclass

import polars as pl

from solvemeter.solvers.distribution.plan import MOST_TOLERANCE, choose_grid
from solvemeter.solvers.methods import METHODS


@dataclass(frozen=True)
class Layout:
    """The compute ranks of a solve, and the most ranks that one node holds.

    A job takes the fewest nodes that hold its ranks and spares. A failure takes one of those
    nodes if `node_fails`, and otherwise one process.
    """

    compute_ranks: int
    ranks_per_node: int
    node_fails: bool = True

    def spare_ranks(self, solver: str, tolerance: int) -> int:
        if not tolerance:
            return 0
        return METHODS[solver].spare_ranks(choose_grid(self.compute_ranks), tolerance)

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
        protection = METHODS[solver].protection
        ranks = self.compute_ranks + self.spare_ranks(solver, tolerance)
        if not tolerance or protection is None or ranks > protection.most_ranks:
            return 0
        return tolerance // self.ranks_lost(solver, tolerance)

    def least_tolerance(self, solver: str) -> int | None:
        """Return the least tolerance that survives a failure, or None if `run` accepts none."""
        tolerances = range(1, MOST_TOLERANCE + 1)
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
