"""The question that `advise` answers, the strategies to compare, and what each survives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import polars as pl

from solvemeter.analysis.models.advice.planner import Planner

MAX_SIZE = 10**12
#: The protections to compare for direct and for iterative solves. `disk` is `--checkpoint-dir`.
DIRECT_PROTECTIONS = ("none", "checkpoints", "checksums", "disk")
ITERATIVE_PROTECTIONS = ("none", "checkpoints", "reconstruction", "disk")
#: The protections after which no step is repeated.
WITHOUT_ROLLBACK = ("checksums", "reconstruction")


@dataclass(frozen=True)
class Question:
    """The solve that the user wants advice on, and the failures that it must expect.

    `ranks` counts the compute ranks, without spares. A `failure` kills either all ranks of one node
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
    """A way to run a solve: a protection, with the solver and tolerance that provide it."""

    protection: str
    solver: str
    tolerance: int

    @property
    def is_in_memory(self) -> bool:
        return self.protection not in ("none", "disk")

    @property
    def is_on_disk(self) -> bool:
        return self.protection == "disk"

    def __str__(self) -> str:
        words = [f"a tolerance of {self.tolerance}"] if self.tolerance else []
        words += ["checkpoints on disk"] if self.is_on_disk else []
        words += [self.protection] if self.protection == "reconstruction" else []
        return (
            f"{self.solver} with {' and '.join(words)}" if words else f"unprotected {self.solver}"
        )


@dataclass(frozen=True)
class Layout:
    """The placement of a solve's ranks on nodes, which decides the failures that it survives.

    A job takes the fewest nodes that hold its compute ranks and spares, with at most
    `ranks_per_node` on each. A failure kills one of those nodes if `node_fails`, and otherwise one
    process.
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
        """Return the most ranks that one failure kills in a protected group.

        A failure kills a node if `node_fails`, and otherwise one process. LU and CG protect all
        ranks as one group, and IMe each process row. `solvemeter run` distributes a group's ranks
        over the nodes round-robin, which minimises that number. The tolerance must be positive.
        """
        if not self.node_fails:
            return 1
        spare_ranks = self.spare_ranks(solver, tolerance)
        groups = spare_ranks // tolerance
        group_ranks = (self.compute_ranks + spare_ranks) // groups
        return -(-group_ranks // self.nodes(solver, tolerance))

    def failures_survived(self, solver: str, tolerance: int) -> int:
        """Return how many simultaneous failures the tolerance covers, wherever they occur.

        They are failures of nodes if `node_fails`, and otherwise of processes. The result is 0 if
        the solver cannot protect that many ranks.
        """
        ranks = self.compute_ranks + self.spare_ranks(solver, tolerance)
        if not tolerance or not self.planner.can_protect(solver, ranks):
            return 0
        return tolerance // self.ranks_lost(solver, tolerance)

    def least_tolerance(self, solver: str) -> int | None:
        """Return the least tolerance that survives a failure, or None if no allowed one does.

        The failure is that of a node if `node_fails`, and otherwise of one process.
        """
        tolerances = range(1, self.planner.max_tolerance + 1)
        return next((each for each in tolerances if self.failures_survived(solver, each)), None)


def measured_ranks_per_node(jobs: pl.DataFrame) -> tuple[int, str]:
    """Return the ranks per node that the measured jobs suggest, and a phrase naming the source.

    The number is the most ranks that a job had on one node. Jobs that all ran on one node do not
    show how a larger job would be spread, so for those it is the ranks that the node has cores for,
    if that is known and larger.
    """
    nodes = pl.col("nodes").fill_null(1)
    counts = pl.col("ranks_by_host").str.extract_all(r"\d+(,|$)")
    fullest = counts.list.eval(pl.element().str.strip_chars(",").cast(pl.Int64)).list.max()
    evenly = (pl.coalesce("ranks", "compute_ranks") + nodes - 1) // nodes
    placed, cores, max_nodes = jobs.select(
        placed=pl.coalesce(fullest, evenly).max(),
        cores=(pl.col("cores_per_node") // pl.col("threads")).max(),
        max_nodes=nodes.max(),
    ).row(0)
    if max_nodes == 1 and (cores or 0) > placed:
        return cores, "as many as the measured node has cores for"
    return placed, "the most that a measured job had on one node"
