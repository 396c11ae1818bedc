"""What the process that has claimed a run's outputs tells its ranks."""

from msgspec import Struct

from solvemeter.harness.spool.directory import Header
from solvemeter.harness.storage.output import Output


class Briefing(Struct, frozen=True):
    """The launch settings of a rank: where it records, and which attempt it belongs to.

    `asked` has the processes that each host was to get, and `allocated` every host of the job.

    The ranks are guests in the spool if another process writes the file. `attempt` counts from 0,
    and the earlier attempts took `earlier_seconds` in all.
    """

    spool: Header
    solution: Output | None
    is_supervised: bool
    is_guest: bool
    allocated: tuple[str, ...]
    asked: dict[str, int]
    attempt: int = 0
    earlier_seconds: float = 0.0
