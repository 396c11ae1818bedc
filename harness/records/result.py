"""The records of a run's results, and the rows of the small tables in its file.

The output of `--json`, the file's attributes and the job table are derived from these records.
Field names end in their unit, and None means unknown. docs/reference/results.md,
docs/reference/meters.md and docs/reference/formats.md describe the fields.
"""

from typing import ClassVar

from msgspec import Struct

#: The statuses of a successful solve, and of any other successful job.
SUCCEEDED = ("passed", "completed")
#: The status of a job that was terminated from outside, or lost a host.
INTERRUPTED = "interrupted"
#: The statuses of a job that has not finished yet.
NOT_ENDED = ("planned", "queued", "running")
#: The start of the note on a solve that had too few cores, by which such runs are recognised.
TOO_FEW_CORES = "more threads than cores"
#: The start of a note on why ranks lack counters.
COUNTERS_OF = "counters of"
#: The end of the note on ranks whose threads were not all recorded.
THREADS_LOST = "the record of the OpenMP threads is incomplete, so no parallel efficiency is given"
#: The note on an imported trace of a run that had threads.
THREADS_NOT_IMPORTED = "the exported run had threads, so only the efficiencies of MPI are given"
#: The value in the `part` column for a burst that has no label.
NO_PART = "other"
#: The column of the bursts with the CPU time of all the threads that the counts cover. In a file
#: without it, a burst's counts are those of its own thread.
COUNTED_CPU = "counted_cpu_seconds"
#: The phases that every trace has.
STARTUP, MAIN, SHUTDOWN = "startup", "main", "shutdown"
#: The phases that make up a solve's time, energy and efficiencies.
SOLVING_PHASES = ("encode", "solve", "checkpoint", "recover", "restart", "refine", "repair")
#: The outcomes of a flipped bit. One that is harmless led to no alarm, and x passed.
FLIP_OUTCOMES = HARMLESS, REPAIRED, ROLLED_BACK, FAILED = (
    "harmless",
    "repaired",
    "rolled back",
    "failed",
)


class Blas(Struct, frozen=True, kw_only=True):
    """The BLAS library in use, the CPU kernel that it selected, and its number of threads."""

    blas: str | None = None
    blas_kernel: str | None = None
    blas_threads: int | None = None


class Provenance(Blas, frozen=True, kw_only=True):
    """The machine, user and software versions that produced a run.

    `clock_origin` is the date and time, in ISO 8601, from which the run's times are counted.
    """

    clock_origin: str | None = None
    hosts: tuple[str, ...] = ()
    user: str | None = None
    cpu: str | None = None
    system: str | None = None
    mpi: str | None = None
    python_version: str | None = None
    solvemeter_version: str | None = None
    numpy_version: str | None = None
    scipy_version: str | None = None
    mpi4py_version: str | None = None
    h5py_version: str | None = None
    python_papi_version: str | None = None


class Energy(Struct, frozen=True, kw_only=True):
    """The energy and power of a run. The energy is an estimate unless `energy_measured` is true."""

    energy_source: str | None = None
    energy_measured: bool = False
    energy_joules: float | None = None
    energy_complete: bool | None = None
    energy_scope: str | None = None
    estimate_watts_per_core: float | None = None
    component_joules: dict[str, float | None] = {}
    mean_power_watts: float | None = None
    peak_power_watts: float | None = None
    idle_power_watts: float | None = None
    energy_above_idle_joules: float | None = None
    node_shared: bool | None = None


class Result(Energy, frozen=True, kw_only=True):
    """The result fields that every kind of run has.

    If a CPU frequency or a power cap was requested, its field holds the value that was read back
    from the nodes.
    """

    status: str
    error: str | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    cpu_frequency_mhz: float | None = None
    power_cap_watts: float | None = None
    mean_cpu_celsius: float | None = None
    peak_cpu_celsius: float | None = None
    mean_gpu_celsius: float | None = None
    peak_gpu_celsius: float | None = None
    mean_inlet_celsius: float | None = None
    mean_exhaust_celsius: float | None = None
    mean_fan_rpm: float | None = None
    mean_cpu_percent: float | None = None
    mean_gpu_percent: float | None = None
    mean_memory_percent: float | None = None
    notes: tuple[str, ...] = ()


#: The result fields that summarise the nodes' temperatures, fan speeds and utilisation.
CLIMATE_FIELDS = [n for n in Result.__struct_fields__ if n.endswith(("celsius", "rpm", "percent"))]


class CommandResult(Result, frozen=True, kw_only=True):
    """The result of a command that ran under `solvemeter measure`."""

    exit_code: int | None


class ParallelResult(Result, frozen=True, kw_only=True):
    """The result fields of a run with MPI ranks, such as the rank count and the efficiencies.

    Only a trace has `threads`, the most threads that computed in one rank. Its
    `parallel_efficiency` covers all threads, and both are estimates if `threads_estimated` is true.
    """

    ranks: int | None = None
    ranks_by_host: dict[str, int] | None = None
    bursts: int | None = None
    counter_source: str | None = None
    counter_version: str | None = None
    counter_scope: str | None = None
    peak_rank_memory_bytes: int | None = None
    load_balance: float | None = None
    communication_efficiency: float | None = None
    parallel_efficiency: float | None = None
    mpi_parallel_efficiency: float | None = None
    file_io_efficiency: float | None = None
    threads: int | None = None
    threads_estimated: bool | None = None
    openmp_parallel_efficiency: float | None = None
    openmp_serial_efficiency: float | None = None
    openmp_load_balance: float | None = None
    openmp_scheduling_efficiency: float | None = None


class TracedResult(ParallelResult, frozen=True, kw_only=True):
    """The result of an MPI program that ran under `solvemeter trace`.

    `program` is the command line of the first rank, without the launcher and its options.
    """

    exit_code: int | None
    program: tuple[str, ...] = ()


class SolveResult(ParallelResult, frozen=True, kw_only=True):
    """The result of a measured solve: its shape, accuracy, speed, energy and faults.

    The record names its solver in full, so that reading it never needs the solver's code.
    """

    solver: str
    solver_title: str | None = None
    solver_hash: str | None = None
    size: int | None = None
    nrhs: int | None = None
    precision: str | None = None
    grid: str | None = None
    block: int | None = None
    steps: int | None = None
    tolerance: int | None = None
    compute_ranks: int | None = None
    spare_ranks: int | None = None
    pivot_search: str | None = None
    gemm: str | None = None
    matrix_hash: str | None = None
    nonzeros: int | None = None
    rtol: float | None = None
    protection: str | None = None

    iterations: int | None = None
    relative_residual: float | None = None
    residual: float | None = None
    backward_error: float | None = None
    row_backward_error: float | None = None
    relative_error: float | None = None
    error_estimate: float | None = None
    pivot_growth: float | None = None
    refinement_steps: int | None = None
    factor_precision: str | None = None
    repetitions: int | None = None
    solve_seconds: float | None = None
    solve_seconds_spread: float | None = None
    gigaflop: float | None = None
    gflops: float | None = None
    solve_energy_joules: float | None = None
    solve_energy_too_short: bool | None = None
    gflops_per_watt: float | None = None

    faults_injected: int | None = None
    faults_from_outside: int | None = None
    faults_recovered: int | None = None
    flips_injected: int | None = None
    flips_detected: int | None = None
    checkpoints_missed: int | None = None
    resumed_from_step: int | None = None
    restarts: int | None = None
    restart_lost_seconds: float | None = None
    ranks_with_lost_measurements: tuple[int, ...] | None = None
    #: The phases that a user's solver named itself.
    own_phases: tuple[str, ...] = ()

    @property
    def solving_phases(self) -> tuple[str, ...]:
        """The phases that make up this solve's time, energy and efficiencies."""
        return (*SOLVING_PHASES, *self.own_phases)


class ImportCounts(Struct, frozen=True):
    """The numbers of input records that `import` read, kept, merged and dropped.

    `merged` and `dropped` map each reason to a count.
    """

    records: int
    kept: int
    merged: dict[str, int]
    dropped: dict[str, int]


class DatasetInfo(Struct, frozen=True):
    """A dataset's description: its source, its job counts and its notes.

    `time_zone` is the zone of the site where the jobs ran.
    """

    source: str
    time_zone: str
    jobs: int
    statuses: dict[str, int]
    notes: tuple[str, ...]


class Row(Struct, frozen=True):
    """The base class of rows in a run file's small tables. `table` names the table in the file."""

    table: ClassVar[str]


class PhaseRow(Row, frozen=True):
    """The times and the energy of one uninterrupted interval of a phase."""

    table = "phases"
    phase: str
    repetition: int
    start_seconds: float
    end_seconds: float
    energy_joules: float | None
    measured: bool
    too_short: bool


class RankRow(Row, frozen=True):
    """The role, location and resource use of one MPI process.

    `threads` and `threads_estimated` are as in the result of a trace, but for this process alone.
    """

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
    threads: int | None = None
    threads_estimated: bool = False


class RankPhaseRow(Row, frozen=True):
    """The time that one rank spent computing and in MPI during one phase.

    `file_io_seconds` is the part of `mpi_seconds` in which the rank accessed files.
    """

    table = "rank_phases"
    rank: int
    phase: str
    useful_seconds: float
    useful_cpu_seconds: float
    mpi_seconds: float
    mpi_calls: int
    mpi_buffer_bytes: int
    file_io_seconds: float | None = None


class SiteRow(Row, frozen=True):
    """A place in a program's code, such as one that calls MPI.

    `offset` is the address within `library`, which may be the executable. Text is empty if it is
    unknown, as the function, file and line of a stripped program are.
    """

    table = "sites"
    function: str = ""
    file: str = ""
    line: int | None = None
    library: str = ""
    offset: int | None = None


class EventRow(Row, frozen=True):
    """A counter event, and whether a source counted it. If not, `reason` says why.

    For a counted event, `definition` has the CPU's events behind the name, `version` the software
    that defined it, and `scope` what the counts cover. For an event that the CPU lacks, `similar`
    names the closest one.
    """

    table = "events"
    event: str
    source: str
    counted: bool
    reason: str
    definition: str = ""
    version: str = ""
    scope: str = ""
    similar: str = ""


class FaultRow(Row, frozen=True):
    """A loss of one or more ranks during a solve, and the cost of recovering from it."""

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
    operation: str | None = None


class FlipRow(Row, frozen=True):
    """A flipped bit, what became of it, and the time and energy that its removal took.

    `value` is the entry before the flip. A silent error that was found, but not `injected`, has the
    step and the time of its detection. `outcome` is empty if the solve did not end.
    """

    table = "flips"
    repetition: int
    injected: bool
    rank: float | None
    step: int
    time_seconds: float
    bit: float | None
    value: float | None
    detected: bool
    detected_step: float | None
    outcome: str
    cost_seconds: float | None
    cost_joules: float | None


class RepetitionRow(Row, frozen=True):
    """The result of one of the solves that `--repeat` asks for."""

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


def counter_column(event: str) -> str:
    """Return the name of the column that holds a counter event in the table of bursts.

    Slashes become underscores, because HDF5 would read them as group separators.
    """
    return event.replace("/", "_")
