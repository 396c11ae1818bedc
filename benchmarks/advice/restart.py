"""What it costs to start a solve again after a failure has ended its job."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from solvemeter.benchmarks.advice.evidence import Evidence
from solvemeter.benchmarks.advice.laws import DRAWS, Law, between, constant_terms, share_terms

#: The bounds of a launch that no job has timed.
LAUNCH_SECONDS = (0.4, 10.0)
#: The bounds of the time to read a checkpoint, as multiples of the time to write it.
_READING_FACTORS = (0.25, 4.0)


@dataclass(frozen=True)
class Restart:
    """The laws of one strategy's restart. A law is None if no job has measured it.

    `launch` and `load` come from ordinary starts. A strategy that restarts from a checkpoint on
    disk has the time of `writing` one. `whole` comes from jobs that really were started again.
    """

    launch: Law | None
    load: Law | None
    writing: Law | None
    whole: Law | None = None

    @classmethod
    def measure(cls, evidence: Evidence, solver: str, writing: Law | None = None) -> "Restart":
        jobs = pl.concat(own for each, own in evidence.jobs.items() if each.solver == solver)
        launch = Law.fit("launch", jobs, pl.col("launch_seconds"), constant_terms)
        load = Law.fit("load", jobs, pl.col("load_seconds"), share_terms)
        from_parts = cls(launch, load, writing)

        def terms(size: np.ndarray, ranks: np.ndarray) -> list[np.ndarray]:
            """Restarted jobs are few, so the parts say how their cost grows."""
            return [np.vectorize(lambda *point: from_parts.at(*point)[0])(size, ranks)]

        restarted = evidence.restarted.filter(solver=solver, has_resumed=writing is not None)
        whole = Law.fit("restart", restarted, pl.col("restart_seconds"), terms)
        return replace(from_parts, whole=whole)

    @property
    def source(self) -> str:
        """Say where the figure comes from, in words that follow it."""
        if self.whole:
            return "measured on jobs that were started again"
        if self.launch and not self.load:
            return "the measured time of a job outside its solve"
        if self.launch:
            return "the measured time to launch a job and load its matrix"
        least, most = LAUNCH_SECONDS
        return (
            f"with an assumed launch of {least:g} to {most:g} s, since only a campaign times that"
        )

    def at(self, size: int, ranks: int, given_seconds: float | None = None) -> np.ndarray:
        """Return the uncertain seconds. `given_seconds` takes the place of launch and load."""
        if given_seconds is not None:
            seconds = np.full(1 + DRAWS, float(given_seconds))
        elif self.whole:
            return self.whole.at(size, ranks)
        else:
            seconds = between("launch", *LAUNCH_SECONDS)
            seconds = self.launch.at(size, ranks) if self.launch else seconds
            seconds += self.load.at(size, ranks) if self.load else 0
        if self.writing:
            seconds += self.writing.at(size, ranks) * between("reading", *_READING_FACTORS)
        return seconds
