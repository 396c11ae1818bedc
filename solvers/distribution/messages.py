"""Messages of any length. MPI counts are 32-bit, so long buffers travel in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from solvemeter.solvers.distribution.mpi import MPI, Comm

largest_piece_bytes = 2**30


def pieces(buffer: NDArray[Any]) -> Iterator[NDArray[Any]]:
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
    """MPI need not move a message unless it is called. Finished requests leave the list."""
    requests[:] = [request for request in requests if not request.Test()]


def complete(requests: "list[MPI.Request]") -> None:
    while requests:
        requests.pop().Wait()


def reduce_to(comm: Comm, buffer: NDArray[Any], root: int, op: "MPI.Op | None" = None) -> None:
    """Combine every rank's buffer into the root's. The default is their sum."""
    for piece in pieces(buffer) if comm.size > 1 else ():
        if comm.rank == root:
            comm.Reduce(MPI.IN_PLACE, piece, op or MPI.SUM, root)
        else:
            comm.Reduce(piece, None, op or MPI.SUM, root)


def reduce_to_all(comm: Comm, buffer: NDArray[Any], op: "MPI.Op | None" = None) -> None:
    for piece in pieces(buffer) if comm.size > 1 else ():
        comm.Allreduce(MPI.IN_PLACE, piece, op or MPI.SUM)


@contextmanager
def row_datatype(matrix: NDArray[Any]) -> "Iterator[MPI.Datatype]":
    """One row as a unit, which keeps the counts and offsets of vector collectives small."""
    element = MPI.Datatype.fromcode(matrix.dtype.char)
    row = element.Create_contiguous(matrix.shape[1]).Commit()
    try:
        yield row
    finally:
        row.Free()
