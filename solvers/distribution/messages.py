"""MPI operations on buffers of any length. Counts are 32-bit, so long buffers travel in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from solvemeter.solvers.distribution.mpi import MPI, Comm

#: The limit on one message. Tests lower it, so that small buffers are split too.
largest_piece_bytes = 2**30


def pieces(buffer: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Split a contiguous buffer into flat views that are each small enough for one MPI call."""
    flat = buffer.reshape(-1, copy=False)
    length = max(1, largest_piece_bytes // flat.itemsize)
    return (flat[start : start + length] for start in range(0, flat.size, length))


def broadcast(comm: Comm, buffer: NDArray[Any], root: int) -> None:
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Bcast(piece, root)


def start_broadcast(comm: Comm, buffer: NDArray[Any], root: int) -> "list[MPI.Request]":
    return [comm.Ibcast(piece, root) for piece in pieces(buffer)] if comm.size > 1 else []


def start_send(comm: Comm, buffer: NDArray[Any], target: int, tag: int) -> "list[MPI.Request]":
    return [comm.Isend(piece, target, tag) for piece in pieces(buffer)]


def start_receive(comm: Comm, buffer: NDArray[Any], source: int, tag: int) -> "list[MPI.Request]":
    return [comm.Irecv(piece, source, tag) for piece in pieces(buffer)]


def progress(requests: "list[MPI.Request]") -> None:
    """Test pending requests so that MPI advances them, and remove the finished ones from the list.

    MPI need not move a message unless it is called.
    """
    requests[:] = [request for request in requests if not request.Test()]


def complete(requests: "list[MPI.Request]") -> None:
    """Wait for all the requests, and empty the list."""
    while requests:
        requests.pop().Wait()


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


@contextmanager
def row_datatype(matrix: NDArray[Any]) -> "Iterator[MPI.Datatype]":
    """Provide a temporary MPI datatype for one row of `matrix`.

    Counting in rows keeps the counts and offsets of vector collectives within 32 bits.
    """
    element = MPI.Datatype.fromcode(matrix.dtype.char)
    row = element.Create_contiguous(matrix.shape[1]).Commit()
    try:
        yield row
    finally:
        row.Free()
