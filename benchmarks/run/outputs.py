"""Reserving a run's output files before it starts, and protecting its inputs from them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording
from solvemeter.harness.records.configuration import NO_LIMITS, RunConfig
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.spool.events import LimitsAsked
from solvemeter.harness.storage.input_files import files_read_through, is_inside, paths_named_in
from solvemeter.harness.storage.output import Output, require_not_input, reserving
from solvemeter.solvers.own.finding import file_of
from solvemeter.solvers.resilience.disk import checkpoints_in, locking_checkpoints
from solvemeter.solvers.systems.stored import split_file_name

# The patterns of the checkpoints in a checkpoint directory; see docs/reference/formats.md.
_CHECKPOINT_FOLDERS = ("step-[0-9]*", "step-partial", "double/step-[0-9]*", "double/step-partial")


class RunOutputs(NamedTuple):
    """A run's reserved outputs: the spool of its measurements, and the file for x, if any."""

    spool: Spool
    solution: Output | None


@contextmanager
def reserving_outputs(config: RunConfig) -> Iterator[RunOutputs]:
    """Reserve a run's result file, solution file and checkpoint directory during the block.

    Raises `InputError` if the directory holds checkpoints, unless the run may resume from them or
    discard them.
    """
    solution, directory = None, config.checkpoint_dir
    require_inputs_kept(config)
    with ExitStack() as reservations:
        spool = reservations.enter_context(recording(Path(config.output), config.force, config))
        if config.limits != NO_LIMITS:
            if spool.is_guest:
                raise InputError(
                    "give the frequency and the power cap to the measure around this run"
                )
            spool.record(LimitsAsked(config.limits))
        if config.solution is not None:
            # No free space is required for x, since the measurements are useful without it.
            solution = reservations.enter_context(reserving(Path(config.solution), config.force, 0))
        reservations.enter_context(locking_checkpoints(directory))
        if directory and not (config.resume or config.force) and checkpoints_in(Path(directory)):
            remedy = "pass --resume to use them, or --force to start again"
            raise InputError(f"{directory} holds checkpoints; {remedy}")
        yield RunOutputs(spool, solution)


def require_inputs_kept(config: RunConfig) -> None:
    """Raise `InputError` if the run would replace or delete a file that it reads.

    The same applies if the result and the solution would share a file, or if either lies inside a
    checkpoint.
    """
    inputs = [split_file_name(name)[0] for name in (config.matrix, config.rhs) if name is not None]
    inputs += filter(None, [file_of(config.solver)])
    launcher = os.environ.get("SOLVEMETER_MPIEXEC", "")
    named = paths_named_in([config.meter_command or "", launcher, *config.launcher_options])
    inputs += [path for path in named if path.is_file()]
    outputs = [Path(name) for name in (config.output, config.solution) if name is not None]
    for number, output in enumerate(outputs):
        require_not_input(output, [*inputs, *outputs[:number]])
    if config.checkpoint_dir is not None:
        _require_outside_checkpoints(Path(config.checkpoint_dir), inputs, outputs)


def _require_outside_checkpoints(directory: Path, inputs: list[Path], outputs: list[Path]) -> None:
    """Raise `InputError` if an input or output lies inside one of the directory's checkpoints.

    A solve deletes an old checkpoint's directory together with everything in it.
    """
    folders = [folder for pattern in _CHECKPOINT_FOLDERS for folder in directory.glob(pattern)]
    if not folders:
        return
    for path in [*(file for given in inputs for file in files_read_through(given)), *outputs]:
        for folder in folders:
            if is_inside(path, folder):
                cause = f"{path} is inside the checkpoint {folder}, which the run would delete"
                raise InputError(f"{cause}; move the file, or choose another --checkpoint-dir")
