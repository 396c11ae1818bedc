"""What `advise` is asked, and the protections that it chooses from."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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

    def __str__(self) -> str:
        words = [f"a tolerance of {self.tolerance}"] if self.tolerance else []
        words += ["checkpoints on disk"] if self.protection == "disk" else []
        return (
            f"{self.solver} with {' and '.join(words)}" if words else f"unprotected {self.solver}"
        )
