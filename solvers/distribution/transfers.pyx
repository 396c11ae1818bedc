"""The messages of the compiled elimination steps, which go through mpi4py like all others.

A message is a range of rows of a buffer, with any gaps between them. Empty ones are not sent, and
long ones travel in pieces, as in `messages.py`.
"""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from solvemeter.kernels._matrix cimport Matrix, rows_of

from solvemeter.solvers.distribution import messages
from solvemeter.solvers.distribution.mpi import MPI

# An exception or a death can leave transfers under way, whose memory MPI may then use at any time.
cdef list abandoned_buffers = []


@cython.final
@cython.no_gc_clear
cdef class Transfers:
    """Nonblocking transfers that are completed together, from and to the memory of `buffers`."""

    def __cinit__(self, buffers):
        self.requests, self.buffers = [], buffers

    def __dealloc__(self):
        if self.requests:
            abandoned_buffers.append(self.buffers)

    cdef int send(self, object comm, Matrix rows, int target, Tag tag) except -1:
        for piece in pieces(rows):
            self.requests.append(comm.Isend(piece, target, <int> tag))
        return 0

    cdef int receive(self, object comm, Matrix rows, int source, Tag tag) except -1:
        for piece in pieces(rows):
            self.requests.append(comm.Irecv(piece, source, <int> tag))
        return 0

    cdef int broadcast(self, object comm, Matrix rows, int root) except -1:
        for piece in pieces(rows):
            self.requests.append(comm.Ibcast(piece, root))
        return 0

    cdef int add_up(self, object comm, Matrix rows, int root) except -1:
        """Start to overwrite the root's rows with the sum of all ranks' rows."""
        for piece in pieces(rows):
            self.requests.append(comm.Ireduce(*summands(comm, piece, rows, root), MPI.SUM, root))
        return 0

    cdef int progress(self) except -1:
        """Let MPI advance all transfers if one of these is unfinished, and return whether it is.

        MPI need not move a message unless it is called. Only `complete` ends the requests, so that
        a trace shows the wait for each where its data is needed.
        """
        while self.finished < len(self.requests):
            if not self.requests[self.finished].Get_status():
                return True
            self.finished += 1
        return False

    cdef int complete(self) except -1:
        self.finished = 0
        while self.requests:
            self.requests[len(self.requests) - 1].Wait()
            self.requests.pop()
        return 0


cdef int broadcast(object comm, Matrix rows, int root) except -1:
    for piece in pieces(rows) if comm.size > 1 else ():
        comm.Bcast(piece, root)
    return 0


cdef int add_up(object comm, Matrix rows, int root) except -1:
    """Overwrite the root's rows with the sum of all ranks' rows."""
    for piece in pieces(rows) if comm.size > 1 else ():
        comm.Reduce(*summands(comm, piece, rows, root), MPI.SUM, root)
    return 0


cdef tuple summands(object comm, object piece, Matrix rows, int root):
    """Return the two buffers of a reduction in place, for a piece of `rows`."""
    entries = piece.cast("f" if rows.entry_bytes == sizeof(float) else "d")
    return (MPI.IN_PLACE, entries) if comm.rank == root else (entries, None)


cdef int gather_to_all(object comm, Matrix rows, const Py_ssize_t *firsts) except -1:
    """Give every rank all rows, of which rank i has those from `firsts[i]` to `firsts[i + 1]`."""
    cdef int rank, ranks = comm.size
    if ranks == 1 or not rows.rows * rows.stride:
        return 0
    counts = [(firsts[rank + 1] - firsts[rank]) * rows.stride for rank in range(ranks)]
    # An Allgatherv would pass a single rank's rows around a ring, one hop after the other.
    if counts.count(0) < ranks - 1 and rows.rows * rows.stride <= messages.largest_piece_bytes:
        comm.Allgatherv(MPI.IN_PLACE, (whole_buffer(rows), counts))
        return 0
    for rank in range(ranks):
        broadcast(comm, rows_of(rows, firsts[rank], firsts[rank + 1]), rank)
    return 0


cdef object whole_buffer(Matrix rows):
    return PyMemoryView_FromMemory(rows.data, rows.rows * rows.stride, PyBUF_WRITE)


cdef list pieces(Matrix rows):
    cdef Py_ssize_t start, total = rows.rows * rows.stride, length = messages.largest_piece_bytes
    return [
        PyMemoryView_FromMemory(rows.data + start, min(length, total - start), PyBUF_WRITE)
        for start in range(0, total, length)
    ]
