"""What passes from the process that starts a run to its ranks, and from one try to the next."""

from pathlib import Path

from msgspec import Struct

from solvemeter.benchmarks.run.outputs import RunOutputs
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.recording.logbook import Logbook
from solvemeter.harness.storage.configuration import RunConfig


class Briefing(Struct, frozen=True):
    """`asked` has the processes that each host was to get, and `allocated` every host of the job.

    `restarts` has why each earlier try ended. They took `earlier_seconds` in all.
    """

    outputs: RunOutputs
    logbook: Logbook
    is_supervised: bool
    allocated: tuple[str, ...]
    asked: dict[str, int]
    restarts: tuple[str, ...] = ()
    earlier_seconds: float = 0.0


class Progress(Struct):
    """How far a try has come. Its first process keeps this in the logbook."""

    timeline: Timeline
    nodes: list[str]
    ranks_by_host: dict[str, int]
    faults: FaultLog

    @classmethod
    def load(cls, logbook: Logbook) -> "Progress | None":
        """With its timeline open again."""
        if progress := logbook.load_progress(cls):
            timeline = progress.timeline
            # Another thread saved it, perhaps in the middle of a change of phase.
            count = len(timeline.starts_seconds)
            del timeline.phases[count:], timeline.repetitions[count:]
            timeline.end_seconds = None
        return progress if progress and progress.timeline.phases else None


def new_logbook(config: RunConfig, hosts: int) -> Logbook:
    """A lost host takes its own files with it, so several share one beside the output."""
    return Logbook.within(Path(config.output).parent if hosts > 1 else None)
