"""A system whose matrix the caller's ranks already hold, in ScaLAPACK's block-cyclic layout."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from solvemeter.errors import InputError
from solvemeter.kernels.arrays import Doubles, Indices, Reals
from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.layout import Axis, as_slice_if_run
from solvemeter.solvers.distribution.local_matrix import strips
from solvemeter.solvers.distribution.mpi import Comm
from solvemeter.solvers.distribution.plan import require_count
from solvemeter.solvers.systems.arrays import real_matrix_shape
from solvemeter.solvers.systems.base import Block, System
from solvemeter.solvers.systems.loading import require_finite
from solvemeter.solvers.systems.rhs import shared_rhs


@dataclass(frozen=True)
class Descriptor:
    """The global shape, block sizes and source process from a ScaLAPACK array descriptor."""

    shape: tuple[int, int]
    blocks: tuple[int, int]
    source: tuple[int, int]

    def position(self, rank: int, grid: tuple[int, int], order: str) -> tuple[int, int]:
        """Return a rank's process row and column, relative to the owner of the first entry.

        `order` is "row" if the ranks fill the grid row by row, and "column" otherwise.
        """
        place = divmod(rank, grid[1]) if order == "row" else divmod(rank, grid[0])[::-1]
        return (place[0] - self.source[0]) % grid[0], (place[1] - self.source[1]) % grid[1]


class DistributedSystem(System):
    """A system whose matrix is already distributed in ScaLAPACK's block-cyclic layout.

    Construction is collective. By default, `solve` and `factor` copy the matrix to the solver's own
    grid and leave your arrays unchanged.

    Parameters
    ----------
    local : numpy.ndarray or None
        This rank's local array as ScaLAPACK holds it, either flat or with two dimensions. Ranks
        beyond the grid, such as spare ranks, pass None.
    descriptor : array_like or None
        ScaLAPACK's nine integers: 1, context, M, N, MB, NB, RSRC, CSRC and LLD. The context is not
        read. Ranks beyond the grid pass None.
    comm : mpi4py.MPI.Intracomm
        The ranks that hold the matrix, followed by any further ranks. Solve on the same ranks.
    grid : tuple of int
        The numbers of process rows and process columns, as given to `BLACS_GRIDINIT`.
    rhs : array_like, optional
        The right-hand sides: all of b on every rank, or a local array if `rhs_descriptor` is given.
        `solve` needs them, and `factor` does not.
    rhs_descriptor : array_like, optional
        ScaLAPACK's descriptor of a distributed `rhs`.
    order : {"row", "column"}, default "row"
        The order of the ranks in the grid, as given to `BLACS_GRIDINIT`.

    Attributes
    ----------
    size : int
        The order n of the matrix.
    nrhs : int
        The number of right-hand sides, or 1 if none was given.

    Raises
    ------
    InputError
        On every rank, if the matrix is not square and real, if an array does not match its
        descriptor, or if the ranks disagree on the descriptor, the grid or the right-hand sides.

    Notes
    -----
    With `in_place=True`, `solve` and `factor` work in your local arrays. These conditions apply:

    - The array must be writable, in Fortran order and of the solve's type, which is `float64` for
      mixed precision. The blocks must be square.
    - The communicator, the grid and the block size must be those of the system.
    - The array is overwritten, and not with ScaLAPACK's factors. Leave it unchanged while `Factors`
      use it.
    - x is checked against random projections of the matrix, and cannot be refined.
    - Checkpoints on disk are refused, since resuming needs the input.
    - The solver works on the transposed grid, so IMe's spare ranks and tolerance are for each of
      your process columns.

    Examples
    --------
    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> from solvemeter import DistributedSystem, solve
    >>> comm, n, nb = MPI.COMM_WORLD, 200, 50
    >>> columns = np.flatnonzero(np.arange(n) // nb % comm.size == comm.rank)
    >>> local = np.asfortranarray(np.random.default_rng(comm.rank).random((n, len(columns))))
    >>> descriptor = [1, 0, n, n, nb, nb, 0, 0, n]
    >>> system = DistributedSystem(local, descriptor, comm, grid=(1, comm.size), rhs=np.ones(n))
    >>> solve(system, comm, in_place=True).x.shape
    (200, 1)
    """

    is_in_file = True

    def __init__(
        self,
        local: NDArray[Any] | None,
        descriptor: ArrayLike | None,
        comm: Comm,
        *,
        grid: tuple[int, int],
        rhs: ArrayLike | None = None,
        rhs_descriptor: ArrayLike | None = None,
        order: str = "row",
    ) -> None:
        self.comm, self.grid, self.order = comm, grid, order
        collectively(comm, self._require_grid)
        self._matrix = _LocalPart(self, "the matrix", local, descriptor)
        self.descriptor = self._matrix.descriptor
        self.size, columns = self.descriptor.shape
        if self.size != columns:
            raise InputError(f"the matrix is {self.size} x {columns}; it must be square")
        if comm.bcast(rhs_descriptor is not None):
            rhs = _LocalPart(self, "the right-hand side", rhs, rhs_descriptor).gathered(comm)
        self._rhs = shared_rhs(rhs, self.size, comm) if comm.bcast(rhs is not None) else None
        self.nrhs = 1 if self._rhs is None else self._rhs.shape[1]

    def entries(self, rows: Indices, columns: Indices) -> Doubles:
        """Return the block of A at global `rows` and `columns`, all of which this rank must own.

        The indices must be ascending. The result may be a view of the local array.
        """
        part = self._matrix
        block = part.array[:, as_slice_if_run(part.columns.locate(columns)[1])]
        if len(rows) < len(block):
            block = block[part.rows.locate(rows)[1]]
        return np.asarray(block, np.float64)

    def rhs(self, rows: Indices) -> Doubles:
        """Return the given rows of b, or raise `InputError` if no `rhs` was given."""
        if self._rhs is None:
            raise InputError("the system has no right-hand side; give it rhs, or use factor")
        return self._rhs[rows]

    def divide(self, comm: Comm) -> list[Block]:
        """Return this rank's own part of the matrix as strips, each as global rows and columns."""
        if comm.size != self.comm.size:
            raise InputError("a distributed system must be used on the ranks that made it")
        part = self._matrix
        rows, columns = part.rows.owned(), part.columns.owned()
        cuts = strips(len(columns), len(rows)) if part.array.size else []
        return [(rows, columns[strip]) for strip in cuts]

    def fingerprint(self, comm: Comm) -> str:
        """Return a hash of the matrix, its layout and b, to identify checkpoints. Collective."""
        digest = hashlib.sha256(repr((self.descriptor, self.grid, self.order)).encode())
        for block in self.divide(comm):
            digest.update(self.entries(*block).astype("<f8").tobytes())
        if self._rhs is not None:
            digest.update(self._rhs.astype("<f8").tobytes())
        digests = comm.allgather(digest.digest())[: self.grid[0] * self.grid[1]]
        return f"sha256 by ranks {hashlib.sha256(b''.join(digests)).hexdigest()}"

    def transposed_positions(self) -> tuple[tuple[int, int], ...]:
        """Return each grid rank's process row and column in the distribution of Aᵀ."""
        ranks = range(self.grid[0] * self.grid[1])
        places = (self.descriptor.position(rank, self.grid, self.order) for rank in ranks)
        return tuple((column, row) for row, column in places)

    def transposed_share(self, dtype: DTypeLike) -> Reals | None:
        """Return a view of the local array as this rank's part of Aᵀ, or None outside the grid.

        The method raises `InputError` unless the array is writable, finite, in Fortran order
        and of the type `dtype`.
        """
        part, array = self._matrix, self._matrix.array
        if self.comm.rank >= self.grid[0] * self.grid[1]:
            return None
        if not array.size:
            return np.empty(array.shape[::-1], dtype)
        if array.dtype != dtype or not array.flags.writeable:
            raise InputError(
                f"to solve in place, the local array must be writable {np.dtype(dtype)}"
            )
        rows_apart, columns_apart = array.strides
        if (len(array) > 1 and rows_apart != array.itemsize) or (
            array.shape[1] > 1 and columns_apart < len(array) * array.itemsize
        ):
            raise InputError(
                "to solve in place, the local array must be in Fortran order, as ScaLAPACK's is"
            )
        require_finite("matrix", array, part.rows.owned(), part.columns.owned(), np.dtype(dtype))
        return array.T

    def _require_grid(self) -> None:
        rows, columns = self.grid
        require_count("grid's height", rows)
        require_count("grid's width", columns)
        if rows * columns > self.comm.size:
            needs = f"needs {rows * columns} ranks, but the job has {self.comm.size}"
            raise InputError(f"the grid {rows}x{columns} {needs}")
        if self.order not in ("row", "column"):
            raise InputError(f"the order must be row or column, not {self.order!r}")


class _LocalPart:
    """A rank's part of a matrix with a ScaLAPACK descriptor, without the padding.

    Construction is collective.
    """

    def __init__(
        self,
        system: DistributedSystem,
        name: str,
        local: ArrayLike | None,
        fields: ArrayLike | None,
    ) -> None:
        comm, grid, self._name = system.comm, system.grid, name
        self.array: NDArray[Any] = np.empty((0, 0))
        self.rows = self.columns = Axis(0, 1, 1, 0)

        def take_own() -> Descriptor | None:
            if comm.rank >= grid[0] * grid[1]:
                return None
            descriptor, leading = self._read_descriptor(fields, grid)
            position = descriptor.position(comm.rank, grid, system.order)
            self.rows, self.columns = map(Axis, descriptor.shape, descriptor.blocks, grid, position)
            self.array = self._without_padding(np.asarray(local), leading, comm.rank)
            return descriptor

        found = set(comm.allgather((collectively(comm, take_own), tuple(grid), system.order)))
        descriptors = {descriptor for descriptor, *_ in found if descriptor}
        if len(descriptors) > 1 or len({each[1:] for each in found}) > 1:
            raise InputError(f"the ranks disagree on the descriptor or the grid of {name}")
        self.descriptor: Descriptor = descriptors.pop()

    def gathered(self, comm: Comm) -> Doubles:
        """Return the whole matrix on every rank. Collective."""
        whole = np.zeros(self.descriptor.shape)
        whole[np.ix_(self.rows.owned(), self.columns.owned())] = self.array
        messages.reduce_to_all(comm, whole)
        return whole

    def _read_descriptor(
        self, given: ArrayLike | None, grid: tuple[int, int]
    ) -> tuple[Descriptor, int]:
        """Validate ScaLAPACK's nine integers, and return the descriptor and leading dimension."""
        fields, what = np.asarray(given), f"the descriptor of {self._name}"
        if fields.shape != (9,) or fields.dtype.kind not in "iu" or fields[0] != 1:
            raise InputError(
                f"{what} must be nine integers: 1, context, M, N, MB, NB, RSRC, CSRC, LLD"
            )
        _, _, m, n, mb, nb, row, column, leading = fields.tolist()
        for field, value in {"M": m, "N": n, "MB": mb, "NB": nb, "LLD": leading}.items():
            require_count(f"{field} in {what}", value)
        if not (0 <= row < grid[0] and 0 <= column < grid[1]):
            raise InputError(f"{what} starts at process ({row}, {column}), outside the grid")
        return Descriptor((m, n), (mb, nb), (row, column)), leading

    def _without_padding(self, local: NDArray[Any], leading: int, rank: int) -> NDArray[Any]:
        rows, columns = self.rows.count, self.columns.count
        if not rows * columns:
            return np.empty((rows, columns))
        name = f"rank {rank}'s part of {self._name}"
        real_matrix_shape(name, local.shape, local.dtype)
        if local.ndim == 1 and len(local) >= leading * columns:
            local = local[: leading * columns].reshape(columns, leading).T
        if (
            local.ndim == 1
            or len(local) not in (rows, leading)
            or leading < rows
            or local.shape[1] < columns
        ):
            raise InputError(
                f"{name} has the shape {local.shape}, but its descriptor gives it "
                f"{rows} x {columns} entries, in columns of {leading}"
            )
        return local[:rows, :columns]
