"""Loading a system for CG, and the facts about it that every rank keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from solvemeter.errors import InputError
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.grid import Grid
from solvemeter.solvers.distribution.mpi import MPI, Comm
from solvemeter.solvers.elimination.equilibration import power_of_two_scales
from solvemeter.solvers.sparse.definiteness import require_symmetric_with_positive_diagonal
from solvemeter.solvers.sparse.matrix import Counts, SparseMatrix
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.sparse_rows import hash_of_rows
from solvemeter.solvers.verification.sparse import OwnEquations

Result = TypeVar("Result")


@dataclass(frozen=True)
class Outline:
    """What every rank knows of the loaded system, and a replacement learns from a survivor.

    `counts` and `checksums` have an entry for each rank. b was multiplied by `scale`, a power of
    two that keeps the iteration's squares in range, and then has the 2-norm `b_norm`.
    """

    counts: list[Counts]
    checksums: list[int]
    scale: float
    b_norm: float
    longest_row: int
    #: The text that identifies the system. It is empty unless checkpoints go to disk.
    fingerprint: str

    @property
    def first_rows(self) -> list[int]:
        return np.cumsum([0, *(counts.rows for counts in self.counts[:-1])]).tolist()

    @property
    def nonzeros(self) -> int:
        return sum(counts.own_entries + counts.boundary_entries for counts in self.counts)


def load_matrix(system: System, grid: Grid, is_fingerprinted: bool) -> tuple[SparseMatrix, Outline]:
    """Read this rank's rows, or raise `InputError` if CG cannot solve the system. Collective."""

    def read(comm: Comm) -> tuple[SparseMatrix, int, str]:
        equations = OwnEquations.read(system, comm)
        if not (system.is_benchmark and system.is_sparse):
            require_symmetric_with_positive_diagonal(equations.a, equations.rows, comm)
        fingerprint = _fingerprint(system, equations, comm) if is_fingerprinted else ""
        matrix = collectively(comm, lambda: SparseMatrix.of(equations))
        return matrix, int(np.diff(equations.a.indptr).max(initial=0)), fingerprint

    comm = grid.comm
    matrix, longest_row, fingerprint = on_compute_ranks(grid, read) or (
        SparseMatrix(Counts()),
        0,
        "",
    )
    sizes = abs(matrix.b) * np.sqrt(matrix.inverse_diagonal)
    largest = comm.allreduce(float(sizes.max(initial=0)), MPI.MAX)
    scale = float(power_of_two_scales(np.array(largest)))
    matrix.b *= scale
    outline = Outline(
        comm.allgather(matrix.counts),
        comm.allgather(matrix.checksum()),
        scale,
        float(np.sqrt(comm.allreduce(matrix.b @ matrix.b))),
        comm.allreduce(longest_row, MPI.MAX),
        comm.bcast(fingerprint),
    )
    return matrix, outline


def on_compute_ranks(grid: Grid, action: Callable[[Comm], Result]) -> Result | None:
    """Run a collective action on the compute ranks, and return its result, or None on a spare.

    An `InputError` of the action is raised on the spares too. Collective.
    """
    result = message = None
    try:
        result = None if grid.is_spare else action(grid.along_row)
    except InputError as error:
        message = str(error)
    if message := next(filter(None, grid.comm.allgather(message)), None):
        raise InputError(message)
    return result


def _fingerprint(system: System, equations: OwnEquations, comm: Comm) -> str:
    if system.is_benchmark:
        return system.fingerprint(comm)
    own = system.own_rows(comm)
    # A b that is computed from the solution could round differently on another CPU.
    given = system.rhs(own)
    vector = system.known_rows(own) if given is None else given
    return hash_of_rows(equations.a, comm, np.asarray(vector).ravel())
