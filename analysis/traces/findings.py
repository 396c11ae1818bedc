"""The records that hold the analysis of a run's bursts, which `breakdown` fills in."""

from typing import Any

from msgspec import Struct, field

from solvemeter.analysis.traces.hotspots import Hotspot
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.places import Place
from solvemeter.analysis.traces.traffic import Route, SizeClass


class CallSite(Struct, frozen=True):
    """The calls of one MPI function from one place, summed over all ranks.

    `wait_seconds` is the part of `seconds` in which the calls waited for other ranks.
    `caused_wait_seconds` are the waits of all ranks that were charged to the computation before
    the calls, or to the calls themselves. `critical_path_seconds` is the time of those two on the
    critical path.
    """

    call: str
    function: str | None
    file: str | None
    line: int | None
    library: str | None
    offset: int | None
    calls: int
    seconds: float
    wait_seconds: float | None
    caused_wait_seconds: float | None
    critical_path_seconds: float | None

    @property
    def place(self) -> Place:
        return Place(self.function, self.file, self.line, self.library, self.offset)


class RankTotal(Struct, frozen=True):
    """One rank's time and traffic. Only the time in MPI and its waits cover all of its threads."""

    rank: int
    node: str
    useful_seconds: float
    mpi_seconds: float
    wait_seconds: float | None
    caused_wait_seconds: float | None
    critical_path_seconds: float | None
    messages_sent: int | None
    bytes_sent: int | None
    bytes_received: int | None


class Extent(Struct, frozen=True):
    """The part of a run that a `Breakdown` covers, with its elapsed time and its energy.

    Energy is recorded by phase, so that of a window is its share of the phases' time. It is None
    if the run's energy is partial.
    `is_partial` says that the record stops early, or lacks earlier attempts.
    """

    phase: str | None
    start_seconds: float
    end_seconds: float
    seconds: float
    energy_joules: float | None
    is_partial: bool


class Breakdown(Struct):
    """The analysis of a run's bursts. The fields are keys of `show --json`.

    A figure that the file cannot give is None, and `unanswered` has the reason by the figure's
    name. `efficiencies` has all of POP's by name, and `threads`.
    """

    efficiencies: dict[str, Any]
    span: Extent | None = None
    losses: list[Loss] | None = None
    waits: dict[str, float] | None = None
    mpi_time: dict[str, float] | None = None
    call_sites: list[CallSite] | None = None
    hotspots: list[Hotspot] | None = None
    critical_path: dict[str, float] | None = None
    by_rank: list[RankTotal] | None = None
    messages: list[Route] | None = None
    message_sizes: list[SizeClass] | None = None
    unanswered: dict[str, str] = field(default_factory=dict)

    def withhold(self, reason: str, *figures: str) -> None:
        """Record why some figures are not given, unless they already have a reason."""
        self.unanswered = dict.fromkeys(figures, reason) | self.unanswered
