"""Everything that defines one run. It serves the flags, campaign files and the stored record."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from solvemeter.harness.faults.schedule import Fault, parse_fault, schedule_faults
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.solvers.distribution.plan import (
    PRECISIONS,
    Checkpointing,
    Plan,
    count_spares,
    make_plan,
    require_count,
)
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.systems.generated import GeneratedSystem
from solvemeter.solvers.systems.stored import StoredSystem

SOLVERS = ("lu", "ime", "scalapack")
FAULT_MODES = ("wipe", "kill")
DEFAULT_SIZE = 4000
MOST_REPETITIONS = 1000


@dataclass(frozen=True)
class RunConfig:
    """A size, grid or block of None is chosen when the run starts."""

    output: str
    solver: str = "lu"
    size: int | None = None
    memory_share: float | None = None
    seed: int = 0
    condition: float | None = None
    nrhs: int = 1
    matrix: str | None = None
    rhs: str | None = None
    precision: str = "double"
    grid: tuple[int, int] | None = None
    block: int | None = None
    threads: int = 1
    tolerance: int = 0
    faults: tuple[str, ...] = ()
    random_faults: int = 0
    fault_seed: int = 0
    fault_mode: str = "wipe"
    recovery_timeout_seconds: float = 20.0
    checkpoint_every: int | None = None
    mtbf_seconds: float | None = None
    checkpoint_dir: str | None = None
    resume: bool = False
    repeat: int = 1
    solution: str | None = None
    force: bool = False
    measurement: MeasurementOptions = MeasurementOptions()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        _require_choice("solver", self.solver, SOLVERS)
        _require_choice("precision", self.precision, tuple(PRECISIONS))
        _require_choice("fault mode", self.fault_mode, FAULT_MODES)
        require_count("the number of threads", self.threads, 1, 1024)
        require_count("the number of repetitions", self.repeat, 1, MOST_REPETITIONS)
        if not 0 < self.recovery_timeout_seconds < math.inf:
            raise InputError("the recovery time-out must be a positive number of seconds")
        for text in self.faults:
            parse_fault(text)
        self.checkpointing()
        self._refuse_conflicts()

    @property
    def kills(self) -> bool:
        return self.fault_mode == "kill"

    def ranks_on(self, grid: tuple[int, int]) -> int:
        """The grid's ranks and their spares."""
        return grid[0] * grid[1] + count_spares(self.solver, grid, self.tolerance)

    def checkpointing(self) -> Checkpointing:
        return Checkpointing(
            self.checkpoint_every, self.mtbf_seconds, self.checkpoint_dir, self.resume
        )

    def open_system(self) -> GeneratedSystem | StoredSystem:
        if self.matrix is not None:
            return StoredSystem(self.matrix, self.rhs, nrhs=self.nrhs, seed=self.seed)
        size = DEFAULT_SIZE if self.size is None else self.size
        return GeneratedSystem(size, seed=self.seed, condition=self.condition, nrhs=self.nrhs)

    def plan(self, size: int, nrhs: int, ranks: int) -> Plan:
        return make_plan(
            self.solver,
            size,
            nrhs,
            ranks,
            precision=self.precision,
            grid=self.grid,
            block=self.block,
            tolerance=self.tolerance,
            checkpointing=self.checkpointing(),
        )

    def schedule(self, plan: Plan) -> list[Fault]:
        """The faults in order. One that could never strike is refused."""
        faults = schedule_faults(self.faults, self.random_faults, self.fault_seed, plan.ranks)
        checkpoints = (plan.steps - 1) // (
            1 if self.mtbf_seconds else plan.checkpoint_interval_steps
        )
        checkpoints *= plan.takes_checkpoints
        for fault in faults:
            if fault.unit == "step" and fault.when > plan.steps:
                raise InputError(f"a fault is due at step {fault.when}, but there are {plan.steps}")
            if fault.unit == "checkpoint" and not 1 <= fault.when <= checkpoints:
                raise InputError(
                    f"a fault is due in checkpoint {fault.when}, "
                    f"but this run takes {checkpoints}, counted from 1"
                )
        return faults

    def record(self) -> dict[str, Any]:
        """The flat form that a run's file keeps."""
        fields = asdict(self)
        return fields | fields.pop("measurement")

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "RunConfig":
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}

        fields = json.loads(text, object_hook=with_tuples)
        return cls(**fields | {"measurement": MeasurementOptions(**fields["measurement"])})

    def _refuse_conflicts(self) -> None:
        is_generated = (self.size, self.memory_share, self.condition) != (None, None, None)
        is_protected = self.tolerance or self.faults or self.random_faults or self.kills
        conflicts = {
            "--matrix brings its own system; leave out --size and --condition": (
                self.matrix is not None and is_generated
            ),
            "--rhs needs --matrix": self.rhs is not None and self.matrix is None,
            "--rhs brings its own right-hand sides; leave out --nrhs": self.rhs and self.nrhs != 1,
            "ScaLAPACK has no fault tolerance or checkpoints; use --solver lu or ime": (
                self.solver == "scalapack" and (is_protected or self.checkpoint_dir)
            ),
            "--repeat cannot be used with --fault-mode kill or --checkpoint-dir": (
                self.repeat > 1 and (self.kills or self.checkpoint_dir)
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise InputError(message)


def _require_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"the {what} must be one of {', '.join(choices)}, not {value!r}")
