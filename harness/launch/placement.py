"""Where a launcher is to put a job's ranks."""

from dataclasses import dataclass, field
from typing import Literal

from solvemeter.harness.launch.allocation import count_nodes
from solvemeter.harness.machine import usable_cores


@dataclass(frozen=True)
class Placement:
    """The defaults describe this allocation, and leave the mapping to the launcher.

    `fill` takes the cores of each node in order, and `span` shares the ranks over all sockets.
    `agents` puts one unbound process on each node.
    """

    ranks: int
    policy: Literal["fill", "span", "agents"] | None = None
    nodes: int = field(default_factory=count_nodes)
    cores_per_node: int = field(default_factory=usable_cores)
    sockets_per_node: int = 1
    threads: int = 1
    ulfm: bool = False

    @property
    def ranks_per_node(self) -> int:
        """On more nodes than it needs, even `fill` shares the ranks evenly."""
        if self.policy == "fill" and self.nodes == -(-self.ranks // self.cores_per_node):
            return min(self.cores_per_node, self.ranks)
        return -(-self.ranks // self.nodes)

    @property
    def is_oversubscribed(self) -> bool:
        return self.ranks_per_node * self.threads > self.cores_per_node
