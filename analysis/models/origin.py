"""Whose code and which machine a model's data came from, and when it may speak for others."""

import shlex
from dataclasses import dataclass

from solvemeter.errors import InputError

#: The implementations that a model of jobs can be of. The study's is also the `source` of its jobs.
STUDY, SOLVEMETER, OWN_PROGRAM = "c6enpls", "solvemeter", "own program"
#: The study's files name no CPU. All of its jobs ran on this cluster.
STUDY_MACHINE = "CRESCO6"
#: What `--stand-in` calls a machine that the training data did not record.
UNKNOWN_MACHINE = "unknown"
_CODES = {
    STUDY: "the C6EnPLS study's solvers",
    SOLVEMETER: "solvemeter's solvers",
    OWN_PROGRAM: "your own program",
}


@dataclass(frozen=True)
class Origin:
    """The implementation and the machine of a model's training data.

    A machine is known by its CPU's name, and is None if the data did not record that.
    """

    implementation: str
    machine: str | None

    def __post_init__(self) -> None:
        if self.implementation not in _CODES:
            raise ValueError(f"there is no implementation {self.implementation!r}")

    @property
    def name(self) -> str:
        """The value of `--stand-in` that names this origin."""
        return STUDY if self.implementation == STUDY else self.machine or UNKNOWN_MACHINE

    def describe(self) -> str:
        return f"{_CODES[self.implementation]} on {describe_machine(self.machine)}"


def describe_machine(machine: str | None) -> str:
    return machine or "a machine that is not recorded"


def require_right_name(source: str, stand_in: str | None) -> None:
    """Refuse a `--stand-in` that names anything but the model's source."""
    if stand_in is not None and stand_in.casefold().split() != source.casefold().split():
        raise InputError(f"--stand-in names {stand_in!r}, but the model's source is {source!r}")


def require_stand_in(mismatch: str, source: str, stand_in: str | None) -> str:
    """Refuse to apply a model across a `mismatch`, unless the user has named the model's source.

    Returns the warning that the predictions must carry.
    """
    require_right_name(source, stand_in)
    if stand_in is None:
        raise InputError(
            f"{mismatch}; train a model on those, or let this one stand in with "
            f"--stand-in {shlex.quote(source)}"
        )
    return f"stand-in: {mismatch}"
