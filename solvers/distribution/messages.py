"""Collective operations on NumPy arrays. MPI's counts are 32-bit, so long ones travel in pieces."""

from typing import Any

from numpy.typing import NDArray

from solvemeter.solvers.distribution.mpi import MPI, Comm

#: The limit on one message. Tests lower it, so that small buffers are split too.
largest_piece_bytes = 2**30


def pieces(buffer: NDArray[Any]) -> list[NDArray[Any]]:
    """Split a contiguous buffer into views that are each small enough for one MPI call."""
    if 0 < buffer.nbytes <= largest_piece_bytes and buffer.flags.c_contiguous:
        return [buffer]
    flat = buffer.reshape(-1, copy=False)
    length = max(1, largest_piece_bytes // flat.itemsize)
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def broadcast(comm: Comm, buffer: NDArray[Any], root: int) -> None:
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Bcast(piece, root)


def reduce_to(comm: Comm, buffer: NDArray[Any], root: int, op: "MPI.Op | None" = None) -> None:
    """Reduce every rank's buffer into the root's buffer, in place. The default `op` is the sum."""
    for piece in pieces(buffer) if comm.size > 1 else ():
        if comm.rank == root:
            comm.Reduce(MPI.IN_PLACE, piece, op or MPI.SUM, root)
        else:
            comm.Reduce(piece, None, op or MPI.SUM, root)


def reduce_to_all(comm: Comm, buffer: NDArray[Any], op: "MPI.Op | None" = None) -> None:
    """Reduce the buffers of all ranks in place, on every rank. The default `op` is the sum."""
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Allreduce(MPI.IN_PLACE, piece, op or MPI.SUM)
