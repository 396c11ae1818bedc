"""What a run writes, claimed before it starts and named when it has ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.hdf5 import LEAST_SOLVE_BYTES
from solvemeter.harness.storage.output import Kept, Output, claiming, require_not_input
from solvemeter.solvers.resilience.disk import checkpoints_in, locking_checkpoints


class RunOutputs(Struct, frozen=True):
    """The ranks write drafts, so a file of another's is never taken for this run's."""

    result: Output
    solution: Output | None = None

    def drafted(self) -> Kept | None:
        return Kept(str(self.result.draft)) if self.result.draft.exists() else None

    def draft_version(self) -> tuple[int, int] | None:
        """It changes whenever a try is recorded."""
        return file_version(self.result.draft)

    def publish(self, kept: Kept) -> Kept:
        """It ends the claims too, since the process that holds them may have died."""
        kept = self.result.publish(kept)
        if self.solution and self.solution.draft.exists():
            solution = self.solution.publish(Kept(str(self.solution.draft)))
            kept = replace(kept, problems=kept.problems + solution.problems)
        for output in filter(None, (self.result, self.solution)):
            output.release()
        return kept


@contextmanager
def claiming_outputs(config: RunConfig) -> Iterator[RunOutputs]:
    """And the directory of the checkpoints."""
    path, solution, directory = Path(config.output), None, config.checkpoint_dir
    inputs = [Path(name) for name in (config.matrix, config.rhs) if name is not None]
    with ExitStack() as claims:
        require_not_input(path, inputs)
        result = claims.enter_context(claiming(path, config.force, LEAST_SOLVE_BYTES))
        if config.solution is not None:
            require_not_input(Path(config.solution), [*inputs, path])
            # Without room for x, the measurements are still worth having.
            solution = claims.enter_context(claiming(Path(config.solution), config.force, 0))
        claims.enter_context(locking_checkpoints(directory))
        if directory and not (config.resume or config.force) and checkpoints_in(Path(directory)):
            remedy = "pass --resume to use them, or --force to start again"
            raise InputError(f"{directory} holds checkpoints; {remedy}")
        yield RunOutputs(result, solution)


def file_version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
