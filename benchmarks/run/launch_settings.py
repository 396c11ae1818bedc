"""The settings that the process which reserved a run's outputs passes to the ranks."""

from msgspec import Struct

from solvemeter.harness.spool.directory import Header
from solvemeter.harness.storage.output import Output


class LaunchSettings(Struct, frozen=True):
    """What a rank is told at launch: where to record, and which attempt of the run this is.

    The user's own options are not here, but in `RunConfig`.
    """

    spool: Header
    #: Where to save x, if the user asked for it.
    solution: Output | None
    #: Whether a supervisor started the ranks, as opposed to the user's own launcher.
    is_supervised: bool
    #: Whether a process other than the ranks owns the spool and writes the result file.
    is_guest: bool
    #: Every host of the job's allocation, including any that gets no rank.
    allocated_hosts: tuple[str, ...]
    #: The number of processes requested on each host. It is empty if nothing was requested.
    requested_ranks: dict[str, int]
    #: The number of this attempt, counted from 0.
    attempt: int = 0
    #: The total time of the earlier attempts.
    earlier_seconds: float = 0.0
