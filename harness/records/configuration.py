"""The records of a run's settings, with the help text of their command-line options.

The options, a campaign's dimensions, the configuration in a run's file and the job table's columns
are all derived from these records.
"""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from solvemeter.errors import HarnessError
from solvemeter.harness.records.settings import Dimension, Flag, between, declarations

DEFAULT_SIZE = 4000
_PRESETS = ("TOT_INS", "TOT_CYC", "LD_INS", "SR_INS", "L1_DCM", "L3_TCM", "BR_INS")
DEFAULT_EVENTS = tuple(f"PAPI_{name}" for name in _PRESETS)
#: The environment variables that name a PAPI's library, its libpfm, and the prefix that has both.
PAPI_VARIABLES = (
    "SOLVEMETER_LIBPAPI",
    "SOLVEMETER_LIBPFM",
    "PAPI_DIR",
    "PAPI_ROOT",
    "PAPI_HOME",
    "EBROOTPAPI",
)
#: The energy meters, by priority. If two measure the same component, the earlier meter is used.
METERS = ("site", "cray", "nvml", "rapl", "rapl-perf", "hwmon", "ipmi", "redfish")
#: Two values of `fault_moment`. `SPREAD` moves the fault from one repetition to the next. `HALFWAY`
#: applies to a campaign whose journal names no moment.
SPREAD, HALFWAY = "spread", "0.5"
#: The prefixes of the dimensions and columns for the user's parameters and environment variables.
PARAMETER_PREFIX, ENVIRONMENT_PREFIX = "parameter_", "env_"
#: The options of hardware counters, which apply only to a process that records bursts.
COUNTER_OPTIONS = ("events", "counter_source")
#: The options that say how a node is metered. All commands within one job share their values.
METERING_OPTIONS = ("meters", "meter_command", "sample_seconds", "idle_seconds", "watts_per_core")

Count = Annotated[int, between(1, 10**8)]
Positive = Annotated[float, Meta(gt=0, le=1e300, description="a positive number")]
Line = Annotated[str, Meta(pattern=r"^[^\x00-\x08\x0a-\x1f]+\Z", description="one line of text")]
Names = tuple[str, ...]
Events = Annotated[Names, Meta(max_length=64, description="at most 64 names of events")]
Precision = Literal["single", "double", "mixed"]
PlacementPolicy = Literal["fill", "span"]
LauncherName = Literal["openmpi", "mpich", "intel", "pals", "srun"]
CpuFrequency = Annotated[
    Annotated[float, between(100.0, 20_000)] | None,
    Flag(
        "Hold every CPU at this frequency during the run. It needs write access to cpufreq. By "
        "default the frequency is left unchanged.",
        "MHZ",
        "--cpu-frequency",
    ),
]
PowerCap = Annotated[
    Annotated[float, between(1.0, 10_000)] | None,
    Flag(
        "Limit each CPU package to this power during the run. It needs write access to RAPL's "
        "powercap files. By default the cap is left unchanged.",
        "WATTS",
        "--power-cap",
    ),
]


def parse_grid(text: str) -> tuple[int, int]:
    """Parse a process grid such as "2x3" into its numbers of rows and columns."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*[x×]\s*(\d{1,9})\s*", text.lower())
    if not match:
        raise HarnessError(f"{text!r} is not a grid; write PxQ, such as 2x3")
    return int(match[1]), int(match[2])


class MeasurementOptions(Struct, frozen=True, kw_only=True):
    """The options that say which counters and energy meters to read, and how often.

    If `meters` is None, every meter that is found is used. An empty tuple means no meter.
    """

    events: Annotated[
        Events,
        Flag(
            "The hardware counters to record, by their PAPI names and separated by commas. The "
            f"default is {', '.join(DEFAULT_EVENTS)}.",
            "EVENT,...",
        ),
    ] = DEFAULT_EVENTS
    counter_source: Annotated[
        Literal["auto", "papi", "perf", "clocks"],
        Flag(
            "How counters are read: through PAPI, through Linux's perf, or not at all (clocks "
            "records only wall and CPU time). With auto, the source that counts the most of "
            "the events is used."
        ),
    ] = "auto"
    meters: Annotated[
        Names | None,
        Flag(
            f"The energy meters to use, separated by commas: any of {', '.join(METERS)}. Give "
            "none to use no meter. By default, every meter that is found is used.",
            "METER,...",
            "--meters --meter",
        ),
    ] = None
    meter_command: Annotated[
        str | None,
        Flag(
            "A command that reads your site's own meter, and prints one reading per line, such as "
            "'node 412 W'. By default there is no site meter.",
            "COMMAND",
        ),
    ] = None
    sample_seconds: Annotated[
        float,
        between(0.001, 60),
        Flag(
            "The time between readings of the meters. Slow meters are read less often, and the "
            "interval grows during a long run.",
            "SECONDS",
            "--sample-interval",
        ),
    ] = 0.05
    idle_seconds: Annotated[
        float,
        between(0.0, 3600),
        Flag(
            "Measure the idle power for this long before the work starts. This time is not part "
            "of the job's time or energy.",
            "SECONDS",
            "--idle",
        ),
    ] = 0.0
    watts_per_core: Annotated[
        Positive,
        Flag(
            "The power of one busy core. Where there is no meter, energy is estimated as CPU time "
            "multiplied by this.",
            "WATTS",
        ),
    ] = 10.0

    def measurement_options(self) -> "MeasurementOptions":
        """Return a copy that is a plain `MeasurementOptions`, without a subclass's fields."""
        names = MeasurementOptions.__struct_fields__
        return MeasurementOptions(**{name: getattr(self, name) for name in names})

    def __post_init__(self) -> None:
        for meter in set(self.meters or ()) - set(METERS):
            raise HarnessError(f"there is no meter {meter!r}; choose from {', '.join(METERS)}")
        if "site" in (self.meters or ()) and not self.meter_command:
            raise HarnessError("the site meter needs a meter command; give one, or leave site out")
        try:
            shlex.split(self.meter_command or "")
        except ValueError as error:
            raise HarnessError(f"cannot read the meter command: {error}") from None


class LaunchOptions(MeasurementOptions, frozen=True, kw_only=True):
    """The options that say how ranks are launched and placed, and how they are measured.

    If the user has started the ranks with their own launcher, `placement` and `nodes` are only
    checked against the actual placement.
    """

    placement: Annotated[
        PlacementPolicy | None,
        Flag(
            "How ranks are placed on nodes: fill takes each node's cores in order, and span "
            "spreads the ranks evenly over nodes and sockets. By default they are spread evenly."
        ),
    ] = None
    nodes: Annotated[
        Count | None,
        Flag(
            "The number of nodes to use. By default, all nodes of the allocation are used.", "COUNT"
        ),
    ] = None
    cores_per_node: Annotated[
        Count | None,
        Flag(
            "The number of cores on each node. By default it is taken from the allocation, or "
            "from this machine.",
            "CORES",
        ),
    ] = None
    launcher: Annotated[
        LauncherName | None,
        Flag("Which MPI launcher this is. By default it is detected from its version."),
    ] = None
    launcher_options: Annotated[
        Names,
        Flag(
            "Pass one more argument to the MPI launcher. It replaces solvemeter's own option of "
            "the same name. Repeat this option for each argument.",
            "ARGUMENT",
            "--launcher-option",
            is_repeated=True,
        ),
    ] = ()


class RunConfig(LaunchOptions, frozen=True, kw_only=True):
    """The settings of one measured solve, which are the options of `solvemeter run`.

    A size, grid or block size of None is chosen when the run starts.
    """

    solver: Annotated[
        str,
        Flag(
            "The solver: lu, ime (the inhibition method), scalapack if that library is installed, "
            "or cg (conjugate gradients). Give your own as FILE.py:NAME or MODULE:NAME, or by the "
            "name under which its package offers it.",
            "NAME",
        ),
        Dimension(),
    ] = "lu"
    precision: Annotated[
        Precision,
        Flag(
            "The floating-point precision. With mixed, the matrix is factorised in single "
            "precision and the solution is refined to double precision."
        ),
        Dimension(),
    ] = "double"
    grid: Annotated[
        tuple[int, int] | None,
        Flag(
            "The grid of compute ranks, with P rows and Q columns. Spare ranks are additional. "
            "By default there is one compute rank per core or, under your own launcher, as many as "
            "the spares leave, and a model of the solve's time chooses the grid's shape. CG uses "
            "only the number of ranks.",
            "PxQ",
        ),
        Dimension("squarest"),
    ] = None
    block: Annotated[
        Count | None,
        Flag(
            "The block size of the block-cyclic distribution. By default, a model of the solve's "
            "time chooses one from 32 to 384.",
            "NB",
        ),
        Dimension("auto"),
    ] = None
    pivoting: Annotated[
        Literal["tournament", "partial"] | None,
        Flag(
            "How the ranks of a process column search for pivots. A tournament needs one exchange "
            "for 32 columns, and partial pivoting one for each column. The default is tournament, "
            "but ScaLAPACK has only partial."
        ),
        Dimension("auto"),
    ] = None
    threads: Annotated[
        int, between(1, 1024), Flag("The number of threads on each rank.", "COUNT"), Dimension()
    ] = 1

    size: Annotated[
        Count | None,
        Flag(
            "The number of equations of the generated system. A percentage such as 60% makes the "
            f"matrix fill that much of the nodes' memory.  [default: {DEFAULT_SIZE}]",
            "N|P%",
        ),
        Dimension(),
    ] = None
    #: The fraction of memory that the matrix is to fill, if `--size` was a percentage.
    memory_share: float | None = None
    seed: Annotated[
        int,
        Flag(
            "The random seed of the generated system. A seed gives the same system on every grid."
        ),
    ] = 0
    condition: Annotated[
        float | None,
        Flag(
            "Generate a matrix with this condition number. By default, the entries are random and "
            "uniform in (-1, 1).",
            "NUMBER",
        ),
        Dimension("random"),
    ] = None
    nrhs: Annotated[
        Count, Flag("The number of right-hand sides to generate.", "COUNT"), Dimension()
    ] = 1
    poisson: Annotated[
        Annotated[int, between(1, 10_000)] | None,
        Flag(
            "Solve HPCG's sparse 27-point Poisson problem on a cube with this many points along "
            "each edge. By default a dense matrix is generated.",
            "SIDE",
        ),
        Dimension(),
    ] = None
    matrix: Annotated[
        str | None,
        Flag(
            "Read the matrix from this file: Matrix Market (plain or compressed), NumPy's .npy, "
            "SciPy's sparse .npz, HDF5, MATLAB's -v7.3, Octave's -hdf5, or Julia's JLD2 and JLD. "
            "Write FILE:NAME to choose a dataset or variable. By default a matrix is generated.",
            "FILE",
        ),
        Dimension(),
    ] = None
    rhs: Annotated[
        str | None,
        Flag(
            "Read the right-hand sides for --matrix from this file, in any of the same formats. "
            "By default they are computed from a known solution.",
            "FILE",
        ),
    ] = None
    rtol: Annotated[
        Annotated[float, Meta(ge=1e-16, lt=1, description="at least 1e-16 and below 1")] | None,
        Flag(
            "The relative residual ‖b - A·x‖₂ / ‖b‖₂ that an iterative solver must reach. The "
            "default is 1e-8.",
            "NUMBER",
        ),
        Dimension("auto"),
    ] = None
    max_iterations: Annotated[
        Annotated[int, between(1, 10**7)] | None,
        Flag(
            "The number of iterations after which CG gives up. The default is ten times the "
            "number of equations, but from 1,000 to 100,000.",
            "COUNT",
        ),
        Dimension("auto"),
    ] = None

    tolerance: Annotated[
        int,
        between(0, 64),
        Flag(
            "The number of ranks that the solve can lose at the same time and still finish. LU "
            "and CG need that many spare ranks. IMe needs that many for each process row, and "
            "survives that many losses in each.",
            "COUNT",
        ),
        Dimension(),
    ] = 0
    protection: Annotated[
        Literal["checkpoints", "reconstruction"] | None,
        Flag(
            "How CG with a tolerance recovers: from checkpoints in memory, which is the default, "
            "or by exact state reconstruction, which repeats no iteration."
        ),
        Dimension("auto"),
    ] = None
    copy_every: Annotated[
        Annotated[int, between(1, 10**4)] | None,
        Flag(
            "The number of iterations between the copies of CG's search directions that exact "
            "state reconstruction starts from. The default is 32.",
            "STEPS",
        ),
        Dimension("auto"),
    ] = None
    faults: Annotated[
        Names,
        Flag(
            "Inject a fault in which these ranks are lost. 0,3@0.5 loses ranks 0 and 3 after half "
            "of the steps, 1@step:12 loses rank 1 after 12 steps, 2@checkpoint:1 loses rank 2 "
            "during the first periodic checkpoint, and 0@catch-up:3 loses rank 0 during IMe's "
            "third catch-up. Repeat this option for more faults. By default there are none.",
            "RANKS@WHEN",
            "--fault",
            is_repeated=True,
        ),
    ] = ()
    random_faults: Annotated[
        int,
        Flag(
            "The number of faults to inject at random moments. Each loses one random rank.", "COUNT"
        ),
        Dimension(),
    ] = 0
    flips: Annotated[
        Names,
        Flag(
            "Inject a silent error, by flipping one bit of an entry that the rank still needs. "
            "0@0.5 flips a random bit on rank 0 after half of the steps, and 1@step:12:63 flips "
            "the sign bit on rank 1 after 12 steps. Bit 0 is the lowest. Repeat this option for "
            "more flips. By default there are none.",
            "RANK@WHEN[:BIT]",
            "--flip",
            is_repeated=True,
        ),
    ] = ()
    fault_seed: Annotated[
        int, Flag("The seed that chooses the random faults, and the entries and bits to flip.")
    ] = 0
    fault_mode: Annotated[
        Literal["wipe", "kill"],
        Flag(
            "How a rank is lost: wipe overwrites its data with NaN, and kill sends it SIGKILL. "
            "Kill mode also survives kills from outside, and needs an MPI with user-level failure "
            "mitigation (ULFM), such as Open MPI 5."
        ),
        Dimension(),
    ] = "wipe"
    recovery_timeout_seconds: Annotated[
        Positive,
        Flag(
            "The time limit for a recovery. A process that stays stopped for half of this time, "
            "or a host that stays silent for 80% of it, is treated as lost. Raise it if one step "
            "takes this long.",
            "SECONDS",
            "--recovery-timeout",
        ),
    ] = 20.0
    checkpoint_every: Annotated[
        Count | None,
        Flag(
            "The number of steps between checkpoints. By default, a checkpoint is taken after "
            "each quarter of the steps.",
            "STEPS",
        ),
        Dimension("auto"),
    ] = None
    mtbf_seconds: Annotated[
        Positive | None,
        Flag(
            "Take checkpoints at Daly's optimal interval for this mean time between failures. It "
            "injects no faults. By default, --checkpoint-every sets the interval.",
            "SECONDS",
            "--mtbf",
        ),
        Dimension("none"),
    ] = None
    checkpoint_dir: Annotated[
        str | None,
        Flag(
            "Write checkpoints to this directory, so that the solve can be restarted or resumed "
            "from them. Every node must see the directory. By default, no checkpoint is written "
            "to disk.",
            "DIR",
        ),
        Dimension("none"),
    ] = None
    resume: Annotated[
        bool,
        Flag(
            "Resume from the newest intact checkpoint in --checkpoint-dir, or start from the "
            "beginning if there is none."
        ),
    ] = False

    cpu_frequency_mhz: CpuFrequency = None
    power_cap_watts: PowerCap = None
    repeat: Annotated[
        int,
        between(1, 1000),
        Flag(
            "Solve the system this many times, and report the median time and its spread.", "COUNT"
        ),
    ] = 1
    solution: Annotated[
        str | None,
        Flag(
            "Save the solution x in this NumPy file, if it passes verification. By default it is "
            "not saved.",
            "FILE.npy",
        ),
    ] = None
    output: str = ""
    force: Annotated[
        bool,
        Flag(
            "Replace existing output files. Without --resume, also discard the checkpoints in "
            "--checkpoint-dir."
        ),
    ] = False

    @property
    def kills(self) -> bool:
        """Whether the fault mode is `kill`, in which processes really die and ULFM is needed."""
        return self.fault_mode == "kill"

    @property
    def limits(self) -> "PowerLimits":
        return PowerLimits(self.cpu_frequency_mhz, self.power_cap_watts)


class PowerLimits(Struct, frozen=True):
    """The CPU frequency and the power cap to apply to every node of a job.

    A value of None leaves that setting of the nodes unchanged.
    """

    cpu_frequency_mhz: Annotated[CpuFrequency, Dimension("default")] = None
    power_cap_watts: Annotated[PowerCap, Dimension("default")] = None


NO_LIMITS = PowerLimits()


class JobSettings(PowerLimits, frozen=True):
    """The dimensions that a campaign's job has in addition to those of `RunConfig`.

    Here `faults` is the number of ranks that are lost together, and not a schedule of faults.
    `flips` is a number of seeded flips, or the values of `--flip` separated by spaces.
    """

    kernel: Annotated[str | None, Dimension()] = None
    compute_ranks: Annotated[Annotated[int, between(1, 10**6)] | None, Dimension()] = None
    nodes: Annotated[Count | None, Dimension("fewest")] = None
    faults: Annotated[Annotated[int, between(0, 10**4)] | None, Dimension("tolerance")] = 0
    fault_moment: Annotated[str | None, Dimension()] = None
    flips: Annotated[str | None, Dimension("none")] = None
    placement: Annotated[PlacementPolicy, Dimension()] = "fill"
    command: Annotated[str | None, Dimension()] = None
    recording: Annotated[Literal["measure", "trace"], Dimension()] = "measure"


#: The settings that a campaign can sweep. They are all that is known about a job before it runs.
DIMENSIONS = {
    name: declaration
    for record in (RunConfig, JobSettings)
    for name, declaration in declarations(record).items()
    if declaration.dimension
}


class NodeChoice(Struct, frozen=True):
    """The options of `measure` and `trace` that say which nodes to meter, and with which limits.

    `count` is the number of nodes, or None to detect it. `launcher` is a command that starts one
    process on each node, or is empty to use srun or mpiexec.
    """

    count: int | None = None
    launcher: Sequence[str] = ()
    limits: PowerLimits = NO_LIMITS


class CodeSampling(Struct, frozen=True):
    """The option of `trace` that says how often to sample the code that each thread runs."""

    # The default is a prime, so that the samples do not fall in step with a periodic program.
    code_sample_hertz: Annotated[
        int,
        between(0, 10_000),
        Flag(
            "How many times in each second of a thread's CPU time to sample which function it "
            "runs. Give 0 to take no samples.",
            "HERTZ",
            "--code-sample-rate",
        ),
    ] = 97


class CommandConfig(MeasurementOptions, frozen=True, kw_only=True):
    """The configuration of a user's command that ran under `solvemeter measure`."""

    command: Names


class TracedCommandConfig(CommandConfig, frozen=True, kw_only=True):
    """The configuration of a user's command that ran under `solvemeter trace`.

    `code_sample_hertz` is 0 if the code was not sampled, as in a file that lacks the setting.
    """

    code_sample_hertz: int = 0


class ProgramConfig(CommandConfig, frozen=True, kw_only=True):
    """The configuration of a user's Python program that measured itself with a `Session`."""

    parameters: dict[str, str | int | float | bool]
    #: The command with OUTPUT in place of the session's own file, if an argument names that.
    command_without_output: Names | None = None


class ImportedTraceConfig(Struct, frozen=True):
    """The configuration of a run that was imported from a Paraver trace.

    `trace` is the name of the trace file, and `application` is the name of the traced program.
    """

    trace: str
    application: str


class ImportedCountersConfig(Struct, frozen=True):
    """The configuration of a run that was imported from tables of hardware counters.

    `tables` has the files' names. Each row names its application, and `applications` counts them.
    """

    tables: Names
    applications: int
