"""The job's phases, as intervals on its clock."""

from dataclasses import dataclass, field

import numpy as np

from solvemeter.harness.energy.curve import Floats


@dataclass
class Timeline:
    """Each interval lasts until the next begins, so the intervals add up to the whole run."""

    origin_unix_seconds: float
    phases: list[str] = field(default_factory=list)
    repetitions: list[int] = field(default_factory=list)
    starts_seconds: list[float] = field(default_factory=list)
    end_seconds: float | None = None
    idle_span: tuple[float, float] | None = None

    @property
    def boundaries(self) -> Floats:
        return np.array([*self.starts_seconds, self.end_seconds or 0.0])

    @property
    def seconds(self) -> float | None:
        return float(self.boundaries[-1] - self.boundaries[0]) if self.phases else None

    def begin(self, phase: str, repetition: int, seconds: float) -> None:
        if (self.phases[-1:], self.repetitions[-1:]) != ([phase], [repetition]):
            self.phases.append(phase)
            self.repetitions.append(repetition)
            self.starts_seconds.append(max([seconds, *self.starts_seconds[-1:]]))
