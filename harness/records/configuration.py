"""What was asked of a run, declared once. Flags, campaigns, files and the job table follow it."""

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
# Where two meters see the same component, the earlier one is believed.
METERS = ("site", "cray", "nvml", "rapl", "rapl-perf", "hwmon", "ipmi")
#: The options that only a process with bursts can use.
COUNTER_OPTIONS = ("events", "counter_source")
#: The options that say how a node is metered, which one job can have only once.
METERING_OPTIONS = ("meters", "meter_command", "sample_seconds", "idle_seconds", "watts_per_core")

Count = Annotated[int, between(1, 10**8)]
Positive = Annotated[float, Meta(gt=0, le=1e300, description="a positive number")]
Line = Annotated[str, Meta(pattern=r"^[^\x00-\x08\x0a-\x1f]+\Z", description="one line of text")]
Names = tuple[str, ...]
Events = Annotated[Names, Meta(max_length=64, description="at most 64 names of events")]
Precision = Literal["single", "double", "mixed"]
Policy = Literal["fill", "span"]
LauncherMake = Literal["openmpi", "mpich", "intel", "pals", "srun"]


def parse_grid(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*[x×]\s*(\d{1,9})\s*", text.lower())
    if not match:
        raise HarnessError(f"{text!r} is not a grid; write PxQ, such as 2x3")
    return int(match[1]), int(match[2])


class MeasurementOptions(Struct, frozen=True, kw_only=True):
    """`meters` of None means every meter found; an empty tuple means none."""

    events: Annotated[Events, Flag("Counters, by their PAPI names.", "A,B")] = DEFAULT_EVENTS
    counter_source: Annotated[Literal["auto", "papi", "perf", "clocks"], Flag()] = "auto"
    meters: Annotated[
        Names | None,
        Flag(f"Any of {', '.join(METERS)}; or none.  [default: all]", "A,B", "--meters --meter"),
    ] = None
    meter_command: Annotated[str | None, Flag("Prints lines like 'node 412 W'.", "COMMAND")] = None
    sample_seconds: Annotated[
        float, between(0.001, 60), Flag(metavar="SECONDS", names="--sample-interval")
    ] = 0.05
    idle_seconds: Annotated[
        float, between(0.0, 3600), Flag("Measure idle power first.", "SECONDS", "--idle")
    ] = 0.0
    watts_per_core: Annotated[Positive, Flag("For estimates without a meter.")] = 10.0

    def measurement_options(self) -> "MeasurementOptions":
        """Return only these options, of a record that has others too."""
        names = MeasurementOptions.__struct_fields__
        return MeasurementOptions(**{name: getattr(self, name) for name in names})

    def __post_init__(self) -> None:
        for meter in set(self.meters or ()) - set(METERS):
            raise HarnessError(f"there is no meter {meter!r}; choose from {', '.join(METERS)}")
        if "site" in (self.meters or ()) and not self.meter_command:
            raise HarnessError("the site meter needs a meter command")
        try:
            shlex.split(self.meter_command or "")
        except ValueError as error:
            raise HarnessError(f"cannot read the meter command: {error}") from None


class LaunchOptions(MeasurementOptions, frozen=True, kw_only=True):
    """Under the user's own launcher, `placement` and `nodes` are only checked."""

    placement: Annotated[Policy | None, Flag("Of ranks on nodes.  [default: evenly]")] = None
    nodes: Annotated[Count | None, Flag("[default: all of the allocation]")] = None
    cores_per_node: Annotated[Count | None, Flag("[default: as allocated]", "CORES")] = None
    launcher: Annotated[LauncherMake | None, Flag("The make of mpiexec.  [default: asked]")] = None
    launcher_options: Annotated[
        Names, Flag("One more word for the launcher.", "WORD", "--launcher-option", True)
    ] = ()


class RunConfig(LaunchOptions, frozen=True, kw_only=True):
    """A solve. A size, grid or block of None is chosen when the run starts."""

    solver: Annotated[str, Flag(), Dimension()] = "lu"
    precision: Annotated[Precision, Flag(), Dimension()] = "double"
    grid: Annotated[
        tuple[int, int] | None, Flag("Compute ranks; spares follow.", "PxQ"), Dimension("squarest")
    ] = None
    block: Annotated[Count | None, Flag("[default: by size]", "NB"), Dimension("auto")] = None
    threads: Annotated[int, between(1, 1024), Flag("BLAS threads on each rank."), Dimension()] = 1

    size: Annotated[
        Count | None,
        Flag(f"Of a generated system, or its share of memory.  [default: {DEFAULT_SIZE}]", "N|P%"),
        Dimension(),
    ] = None
    memory_share: float | None = None
    seed: Annotated[int, Flag("Of a generated system.")] = 0
    condition: Annotated[float | None, Flag("A condition number."), Dimension("random")] = None
    nrhs: Annotated[Count, Flag("Right-hand sides.")] = 1
    matrix: Annotated[str | None, Flag("Matrix Market, .npy or HDF5 (FILE:DATASET).", "FILE")] = (
        None
    )
    rhs: Annotated[str | None, Flag("[default: made from a known solution]", "FILE")] = None

    tolerance: Annotated[
        int, between(0, 64), Flag("Rank losses to survive at once."), Dimension()
    ] = 0
    faults: Annotated[
        Names,
        Flag(
            "Such as 0,3@0.5, 1@step:12, 2@checkpoint:1 or 0@catch-up:3.",
            "RANKS@WHEN",
            "--fault",
            True,
        ),
    ] = ()
    random_faults: Annotated[int, Flag("Losses of one rank each.", "COUNT"), Dimension()] = 0
    fault_seed: Annotated[int, Flag("Of the random faults.")] = 0
    fault_mode: Annotated[
        Literal["wipe", "kill"], Flag("Simulated, or by SIGKILL."), Dimension()
    ] = "wipe"
    recovery_timeout_seconds: Annotated[
        Positive, Flag("For noticing silence, and regrouping.", "SECONDS", "--recovery-timeout")
    ] = 20.0
    checkpoint_every: Annotated[
        Count | None, Flag("[default: a quarter]", "STEPS"), Dimension("auto")
    ] = None
    mtbf_seconds: Annotated[
        Positive | None,
        Flag("Mean time between failures, for Daly's interval.", "SECONDS", "--mtbf"),
        Dimension("none"),
    ] = None
    checkpoint_dir: Annotated[
        str | None,
        Flag("Also keep checkpoints on disk, to restart from.", "DIR"),
        Dimension("none"),
    ] = None
    resume: Annotated[bool, Flag("Go on from the newest sound checkpoint there.")] = False

    repeat: Annotated[int, between(1, 1000), Flag("Solves, for a median and a spread.")] = 1
    solution: Annotated[str | None, Flag("Save x, if it passes.", "FILE.npy")] = None
    output: str = ""
    force: Annotated[bool, Flag("Replace what exists.")] = False

    @property
    def kills(self) -> bool:
        return self.fault_mode == "kill"


class PowerLimits(Struct, frozen=True):
    """What a command's nodes are held to. None leaves a node as it is."""

    cpu_frequency_mhz: Annotated[
        Annotated[float, between(100.0, 20_000)] | None,
        Flag("Hold every CPU at this.", "MHZ", "--cpu-frequency"),
        Dimension("default"),
    ] = None
    power_cap_watts: Annotated[
        Annotated[float, between(1.0, 10_000)] | None,
        Flag("Cap each CPU package.", "WATTS", "--power-cap"),
        Dimension("default"),
    ] = None


NO_LIMITS = PowerLimits()


class JobSettings(PowerLimits, frozen=True):
    """What a campaign decides for a job, beside the dimensions of `RunConfig`."""

    kernel: Annotated[str | None, Dimension()] = None
    compute_ranks: Annotated[Annotated[int, between(1, 10**6)] | None, Dimension()] = None
    nodes: Annotated[Count | None, Dimension("fewest")] = None
    faults: Annotated[Annotated[int, between(0, 10**4)] | None, Dimension("tolerance")] = 0
    fault_moment: Annotated[str | None, Dimension()] = None
    placement: Annotated[Policy, Dimension()] = "fill"
    command: Annotated[str | None, Dimension()] = None
    recording: Annotated[Literal["measure", "trace"], Dimension()] = "measure"


#: The `fault_moment` that differs from one repetition to the next, and that of older campaigns.
SPREAD, HALFWAY = "spread", "0.5"
#: These begin the names of the user's own dimensions and columns.
PARAMETER, VARIABLE = "parameter_", "env_"
#: What a campaign can vary, and so all that is known of a job before it runs.
DIMENSIONS = {
    name: declaration
    for record in (RunConfig, JobSettings)
    for name, declaration in declarations(record).items()
    if declaration.dimension
}


class NodeChoice(Struct, frozen=True):
    """The user's own count of nodes, command that starts a process on each, and their limits."""

    count: int | None = None
    launcher: Sequence[str] = ()
    limits: PowerLimits = NO_LIMITS


class CommandConfig(MeasurementOptions, frozen=True, kw_only=True):
    command: Names


class TracedConfig(CommandConfig, frozen=True, kw_only=True):
    """A command whose MPI calls were traced."""


class ProgramConfig(CommandConfig, frozen=True, kw_only=True):
    """A user's own program, in a `Session`."""

    parameters: dict[str, str | int | float | bool]
    #: The command with OUTPUT in place of the session's own file, if an argument names that.
    command_without_output: Names | None = None


class TraceConfig(Struct, frozen=True):
    """Another tool's trace, imported."""

    trace: str
    application: str


class CountersConfig(Struct, frozen=True):
    """Tables of counters, imported. Each of their rows names its application."""

    tables: Names
    applications: int
