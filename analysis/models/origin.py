"""The implementation and machine that a model was trained on, and the checks of `--stand-in`.

A model applies to another implementation or machine only if the user names the model's source with
`--stand-in`.
"""

import shlex
from dataclasses import dataclass

from solvemeter.errors import InputError

#: The implementations that a job model can describe. `STUDY` is also the value of the `source`
#: column in the jobs of the C6EnPLS study.
STUDY, SOLVEMETER, OWN_PROGRAM = "c6enpls", "solvemeter", "own program"
#: The study's files name no CPU. All of its jobs ran on this cluster.
STUDY_MACHINE = "CRESCO6"
#: The name that `--stand-in` takes for a machine that the training data did not record.
UNKNOWN_MACHINE = "unknown"
_DESCRIPTIONS = {
    STUDY: "the C6EnPLS study's solvers",
    SOLVEMETER: "solvemeter's solvers",
    OWN_PROGRAM: "your own program",
}


@dataclass(frozen=True)
class Origin:
    """The implementation and the machine that a model's training data came from.

    `machine` is the name of the CPU, or None if the data did not record it.
    """

    implementation: str
    machine: str | None

    def __post_init__(self) -> None:
        if self.implementation not in _DESCRIPTIONS:
            raise ValueError(f"there is no implementation {self.implementation!r}")

    @property
    def name(self) -> str:
        """The value of `--stand-in` that names this origin."""
        return STUDY if self.implementation == STUDY else self.machine or UNKNOWN_MACHINE

    def describe(self) -> str:
        return f"{_DESCRIPTIONS[self.implementation]} on {describe_machine(self.machine)}"


def describe_machine(machine: str | None) -> str:
    return machine or "a machine that is not recorded"


def require_stand_in_name(source: str, stand_in: str | None) -> None:
    """Raise `InputError` if `--stand-in` was given and does not name the model's source."""
    if stand_in is not None and stand_in.casefold().split() != source.casefold().split():
        raise InputError(f"--stand-in names {stand_in!r}, but the model's source is {source!r}")


def require_stand_in(mismatch: str, source: str, stand_in: str | None) -> str:
    """Return the warning for using a mismatched model, or raise `InputError` if not permitted.

    The user permits it with a `--stand-in` that names the model's `source`. `mismatch` describes
    how the model's training data differs from what is to be predicted.
    """
    require_stand_in_name(source, stand_in)
    if stand_in is None:
        raise InputError(
            f"{mismatch}; train a matching model, or use this one anyway with "
            f"--stand-in {shlex.quote(source)}"
        )
    return f"stand-in: {mismatch}"
