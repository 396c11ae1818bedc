"""Messages of any length. MPI counts are 32-bit, so long buffers travel in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpi4py import MPI
from numpy.typing import NDArray

largest_piece_bytes = 2**30


def pieces(buffer: NDArray[Any]) -> Iterator[NDArray[Any]]:
    flat = buffer.reshape(-1, copy=False)
    length = max(1, largest_piece_bytes // flat.itemsize)
    return (flat[start : start + length] for start in range(0, flat.size, length))


def broadcast(comm: MPI.Intracomm, buffer: NDArray[Any], root: int) -> None:
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Bcast(piece, root)


def start_broadcast(comm: MPI.Intracomm, buffer: NDArray[Any], root: int) -> list[MPI.Request]:
    return [comm.Ibcast(piece, root) for piece in pieces(buffer)] if comm.size > 1 else []


def reduce_to(comm: MPI.Intracomm, buffer: NDArray[Any], root: int, op: MPI.Op = MPI.SUM) -> None:
    """Combine every rank's buffer into the root's."""
    for piece in pieces(buffer) if comm.size > 1 else ():
        if comm.rank == root:
            comm.Reduce(MPI.IN_PLACE, piece, op, root)
        else:
            comm.Reduce(piece, None, op, root)


def reduce_to_all(comm: MPI.Intracomm, buffer: NDArray[Any], op: MPI.Op = MPI.SUM) -> None:
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Allreduce(MPI.IN_PLACE, piece, op)


@contextmanager
def row_datatype(matrix: NDArray[Any]) -> Iterator[MPI.Datatype]:
    """One row as a unit, which keeps the counts and offsets of vector collectives small."""
    element = MPI.Datatype.fromcode(matrix.dtype.char)
    row = element.Create_contiguous(matrix.shape[1]).Commit()
    try:
        yield row
    finally:
        row.Free()
