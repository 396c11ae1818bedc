"""Users' programs in C, C++ and Fortran, built with each MPI that is installed."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.commands import ROOT, execute, solvemeter, strict_json

IMBALANCE = ROOT / "benchmarks/figures/programs/imbalance"
PROGRAMS = ROOT / "tests/harness/tracing/programs"
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_COMPILERS = {".c": "mpicc", ".cpp": "mpicxx", ".f90": "mpifort"}


@dataclass(frozen=True)
class Mpi:
    """`pattern` gives the path of each of its programs."""

    name: str
    pattern: str

    def __str__(self):
        return self.name

    def program(self, name):
        if not shutil.which(path := self.pattern.format(name)):
            pytest.skip(f"{path} is not installed")
        return path

    def build(self, source, *options, folder="."):
        program = Path(folder, source.stem).absolute()
        done = execute(self.program(_COMPILERS[source.suffix]), source, "-o", program, *options)
        assert done.returncode == 0, done.stderr
        return program

    @property
    def is_open_mpi(self):
        return "open-mpi" in execute(self.program("mpiexec"), "--version").stdout

    def launcher(self, ranks):
        return [self.program("mpiexec"), "-n", ranks, *["--oversubscribe"] * self.is_open_mpi]

    def trace(self, ranks, *command, options="", output="t.h5", exit_code=0):
        """Returns the JSON."""
        words = "-o", output, "--", *self.launcher(ranks), *command
        return traced(f"trace {options} --json", *words, exit_code=exit_code)


def traced(line, *words, **options):
    return strict_json(solvemeter(line, *words, env=AS_ROOT, **options).stdout)


OWN_MPI = Mpi("own", str(Path(sys.executable).with_name("{}")))
DEBIAN_MPIS = Mpi("openmpi", "/usr/bin/{}.openmpi"), Mpi("mpich", "/usr/bin/{}.mpich")
