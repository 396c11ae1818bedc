"""The rows of a run's small tables. docs/formats.md describes them."""

from typing import ClassVar

from msgspec import Struct

#: The part of a burst that has no label.
NO_PART = "other"


def counter_column(event: str) -> str:
    """An event's column of the bursts. HDF5 would take a slash for a group."""
    return event.replace("/", "_")


class Row(Struct, frozen=True):
    table: ClassVar[str]


class PhaseRow(Row, frozen=True):
    table = "phases"
    phase: str
    repetition: int
    start_seconds: float
    end_seconds: float
    energy_joules: float | None
    measured: bool
    too_short: bool


class RankRow(Row, frozen=True):
    table = "ranks"
    rank: int
    role: str
    node: str
    pid: int
    binding: str
    cpu: str
    blas_kernel: str
    counter_source: str
    cpu_seconds: float | None
    mean_memory_bytes: float | None
    peak_memory_bytes: int | None


class RankPhaseRow(Row, frozen=True):
    table = "rank_phases"
    rank: int
    phase: str
    useful_seconds: float
    useful_cpu_seconds: float
    mpi_seconds: float
    mpi_calls: int
    mpi_buffer_bytes: int


class EventRow(Row, frozen=True):
    table = "events"
    event: str
    source: str
    counted: bool
    reason: str


class FaultRow(Row, frozen=True):
    table = "faults"
    repetition: int
    ranks: str
    step: int
    time_seconds: float
    injected: bool
    during_checkpoint: bool
    during_catch_up: bool | None
    recovered: bool
    recovery_seconds: float | None
    redone_steps: float | None
    redone_seconds: float | None


class RepetitionRow(Row, frozen=True):
    table = "repetitions"
    repetition: int
    status: str
    residual: float | None
    backward_error: float | None
    row_backward_error: float | None
    relative_error: float | None
    error_estimate: float | None
    solve_seconds: float | None
    gflops: float | None
    solve_energy_joules: float | None
    measured: bool
    too_short: bool
