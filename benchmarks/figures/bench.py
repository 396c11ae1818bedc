"""Building and running the MPI programs with which the scripts measure tracing."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement

PROGRAMS = Path(__file__).with_name("programs")


class Bench:
    """A scratch directory in which MPI programs are built and run.

    `suffix` selects an MPI by the ending of its commands, such as ".mpich" for mpicc.mpich.
    """

    def __init__(self, folder: Path, suffix: str) -> None:
        self.folder, self._suffix, self.trace = folder, suffix, folder / "trace.h5"

    def build(self, source: str, *options: str) -> str:
        """Compile a C or Fortran file in programs/, and return the executable's path."""
        compiler = ("mpicc" if source.endswith(".c") else "mpifort") + self._suffix
        program = self.folder / source.replace(".", "-")
        words = compiler, "-O2", str(PROGRAMS / source), *options, "-o", str(program)
        output = processes.output_of(words)
        if not program.exists():
            raise click.ClickException(f"{compiler} failed: {processes.output_tail(output)}")
        return str(program)

    def run(
        self,
        ranks: int,
        command: Sequence[str],
        options: Sequence[str] | None,
        prefix: Sequence[str] = (),
    ) -> str:
        """Run a command on this many ranks, and return its output.

        The command is traced into `self.trace` with `options`, unless that is None. A Python
        command gets the launcher of the MPI that Python loads, instead of the mpiexec that the
        bench's `suffix` selects. `prefix` is put before all of that.
        """
        mpiexec = [] if command[0] == sys.executable else [f"mpiexec{self._suffix}"]
        plan = Launcher.find(program=mpiexec).plan(Placement(ranks))
        trace = [*processes.SOLVEMETER, "trace", "--force", "-o", str(self.trace), *(options or ())]
        words = [*([] if options is None else [*trace, "--"]), *plan.command, *command]
        return processes.output_of([*prefix, *words], plan.environment, cwd=self.folder)
