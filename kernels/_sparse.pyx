"""The kernels of conjugate gradients on one rank: sparse products and fused vector updates."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from ._team cimport Team

import numpy as np

cdef extern from "sparse_loops.h" nogil:
    enum:
        GROUP_ROWS

    ctypedef struct Grouped:
        const int32_t *starts
        const int32_t *group_starts
        const int32_t *columns
        const double *values

    ctypedef struct Csr:
        const int32_t *rows
        const int32_t *starts
        const int32_t *columns
        const double *values

    double multiply_rows(Grouped, const double *p, double *q, Py_ssize_t first, Py_ssize_t last)
    double add_boundary_rows(
        Csr, const double *ghosts, const double *p, double *q, Py_ssize_t first, Py_ssize_t last
    )
    void update_residual_rows(
        double alpha, const double *q, const double *inverse_diagonal, double *r, double *sums,
        Py_ssize_t first, Py_ssize_t last,
    )
    void update_direction_rows(
        double alpha, double beta, const double *r, const double *inverse_diagonal, double *x,
        double *p, Py_ssize_t first, Py_ssize_t last,
    )

ctypedef fused index_t:
    int32_t
    int64_t

cdef enum:
    # Sums are taken piece by piece, so they do not depend on the number of threads.
    PIECE_ROWS = 8192

cdef enum Kind:
    MULTIPLY, ADD_BOUNDARY, UPDATE_RESIDUAL, UPDATE_DIRECTION


cdef struct Job:
    Kind kind
    Py_ssize_t first, last
    Grouped own
    Csr boundary
    double alpha, beta
    const double *ghosts
    const double *inverse_diagonal
    double *x
    double *r
    double *p
    double *q
    double *sums  # Two for each piece.


@cython.final
cdef class SparseKernels:
    """The kernels for one rank's rows of a matrix, with the threads that run them.

    `own` has the four arrays that `copy_own_block` fills. `boundary` has the rows, starts, columns
    and values of the rest, whose columns number the ghost entries. The caller keeps the indices
    valid, and passes vectors with an entry for each row.
    """

    cdef Team team
    cdef Grouped own
    cdef Csr boundary
    cdef const double *inverse_diagonal
    cdef Py_ssize_t rows, boundary_rows
    cdef double[::1] sums
    cdef object arrays

    def __init__(self, own, boundary, const double[::1] inverse_diagonal, int threads):
        self.arrays = own, boundary, inverse_diagonal
        self.rows, self.boundary_rows = len(inverse_diagonal), len(boundary[0])
        cdef const double[::1] own_values = own[3], boundary_values = boundary[3]
        self.own = Grouped(indices(own[0]), indices(own[1]), indices(own[2]), &own_values[0])
        self.boundary = Csr(
            indices(boundary[0]), indices(boundary[1]), indices(boundary[2]), &boundary_values[0]
        )
        self.inverse_diagonal = &inverse_diagonal[0]
        self.team = Team(min(threads, self.rows // PIECE_ROWS + 1))
        self.sums = np.zeros(2 * (self.rows // PIECE_ROWS + 1))

    def multiply_own(self, double[::1] p, double[::1] q, Py_ssize_t part, Py_ssize_t parts):
        """Set one of some equal parts of q to the own block times p, and return its p·q."""
        cdef Job job
        cdef Py_ssize_t height = (self.rows // (parts * GROUP_ROWS) + 1) * GROUP_ROWS
        job.kind, job.own, job.p, job.q = MULTIPLY, self.own, self.whole(p), self.whole(q)
        return self.run(&job, max(0, part) * height, min((part + 1) * height, self.rows))[0]

    def add_boundary(self, const double[::1] ghosts, double[::1] p, double[::1] q):
        """Add the boundary block times `ghosts` to q, and return what that adds to p·q."""
        cdef Job job
        job.kind, job.boundary, job.ghosts = ADD_BOUNDARY, self.boundary, &ghosts[0]
        job.p, job.q = self.whole(p), self.whole(q)
        return self.run(&job, 0, self.boundary_rows)[0]

    def update_residual(self, double alpha, double[::1] q, double[::1] r):
        """Subtract alpha·q from r, and return r·z and r·r for the preconditioned residual z."""
        cdef Job job
        job.kind, job.alpha, job.q, job.r = UPDATE_RESIDUAL, alpha, self.whole(q), self.whole(r)
        return self.run(&job, 0, self.rows)

    def update_direction(
        self, double alpha, double beta, double[::1] r, double[::1] x, double[::1] p
    ):
        """Add alpha·p to x, and then set p to z + beta·p for the preconditioned residual z."""
        cdef Job job
        job.kind, job.alpha, job.beta = UPDATE_DIRECTION, alpha, beta
        job.r, job.x, job.p = self.whole(r), self.whole(x), self.whole(p)
        self.run(&job, 0, self.rows)

    cdef double *whole(self, double[::1] vector) except? NULL:
        if vector.shape[0] != self.rows:
            raise ValueError("a vector must have an entry for each row")
        return &vector[0]

    cdef (double, double) run(self, Job *job, Py_ssize_t first, Py_ssize_t last) noexcept:
        """Carry out a job on some rows, and return its two sums."""
        cdef Py_ssize_t piece, pieces = max(0, last - first + PIECE_ROWS - 1) // PIECE_ROWS
        cdef double first_sum = 0, second_sum = 0
        job.first, job.last, job.sums = first, last, &self.sums[0]
        job.inverse_diagonal = self.inverse_diagonal
        with nogil:
            self.team.run(carry_out, job, pieces)
        for piece in range(pieces):
            first_sum += job.sums[2 * piece]
            second_sum += job.sums[2 * piece + 1]
        return first_sum, second_sum


cdef const int32_t *indices(const int32_t[::1] array) noexcept:
    return &array[0]


cdef void carry_out(void *address, Py_ssize_t piece, int thread) noexcept nogil:
    cdef Job *job = <Job *> address
    cdef Py_ssize_t first = job.first + piece * PIECE_ROWS, last = min(first + PIECE_ROWS, job.last)
    cdef double *sums = job.sums + 2 * piece
    sums[0] = sums[1] = 0
    if job.kind == MULTIPLY:
        sums[0] = multiply_rows(job.own, job.p, job.q, first, last)
    elif job.kind == ADD_BOUNDARY:
        sums[0] = add_boundary_rows(job.boundary, job.ghosts, job.p, job.q, first, last)
    elif job.kind == UPDATE_RESIDUAL:
        update_residual_rows(job.alpha, job.q, job.inverse_diagonal, job.r, sums, first, last)
    else:
        update_direction_rows(
            job.alpha, job.beta, job.r, job.inverse_diagonal, job.x, job.p, first, last
        )


def count_groups(Py_ssize_t rows):
    """Return the number of groups in which `copy_own_block` stores this many rows."""
    return (rows + GROUP_ROWS - 1) // GROUP_ROWS


cdef bint is_banded(
    const index_t[::1] starts, const index_t[::1] columns, Py_ssize_t top, int64_t first_row
) noexcept:
    """Return whether each row of a group is the one above moved right, within the own columns."""
    cdef Py_ssize_t row, k, length, rows = starts.shape[0] - 1
    if top + GROUP_ROWS > rows:
        return False
    length = starts[top + 1] - starts[top]
    for row in range(top + 1, top + GROUP_ROWS):
        if starts[row + 1] - starts[row] != length:
            return False
        for k in range(starts[row], starts[row + 1]):
            if columns[k] != columns[k - length] + 1 or columns[k] - first_row in (0, rows):
                return False
    return True


def count_own_columns(const index_t[::1] starts, const index_t[::1] columns, int64_t first_row):
    """Return the number of column indices that `copy_own_block` stores."""
    cdef Py_ssize_t top, k, end, count = 0, rows = starts.shape[0] - 1
    for top in range(0, rows, GROUP_ROWS):
        end = top + 1 if is_banded(starts, columns, top, first_row) else min(top + GROUP_ROWS, rows)
        for k in range(starts[top], starts[end]):
            count += first_row <= columns[k] < first_row + rows
    return count


@cython.boundscheck(True)
def copy_own_block(
    const index_t[::1] starts, const index_t[::1] columns, const double[::1] values,
    int64_t first_row, int32_t[::1] own_starts, int32_t[::1] group_starts, int32_t[::1] own_columns,
    double[::1] own_values,
):
    """Copy the square diagonal block of some consecutive CSR rows into the form `Grouped`.

    `first_row` is the global index of the first row. The other arrays must fit the block exactly.
    """
    cdef Py_ssize_t top, row, k, place, entries = 0, stored = 0, rows = starts.shape[0] - 1
    cdef bint has_band
    own_starts[0] = group_starts[0] = 0
    for top in range(0, rows, GROUP_ROWS):
        has_band = is_banded(starts, columns, top, first_row)
        for row in range(top, min(top + GROUP_ROWS, rows)):
            place = own_starts[top] + row - top if has_band else entries
            for k in range(starts[row], starts[row + 1]):
                if first_row <= columns[k] < first_row + rows:
                    own_values[place] = values[k]
                    place += GROUP_ROWS if has_band else 1
                    entries += 1
                    if row == top or not has_band:
                        own_columns[stored] = columns[k] - first_row
                        stored += 1
            own_starts[row + 1] = entries
        group_starts[top // GROUP_ROWS + 1] = stored


def fill_poisson_rows(
    int64_t side, int64_t first_row, const index_t[::1] starts, index_t[::1] columns,
    double[::1] values,
):
    """Fill consecutive rows of the 27-point Poisson matrix in CSR form, given their `starts`."""
    cdef int64_t row, x, y, z, i, j, k, point, place = 0
    for row in range(starts.shape[0] - 1):
        point = first_row + row
        x, y, z = point % side, point // side % side, point // (side * side)
        for k in range(max(0, z - 1), min(side, z + 2)):
            for j in range(max(0, y - 1), min(side, y + 2)):
                for i in range(max(0, x - 1), min(side, x + 2)):
                    if place >= min(values.shape[0], columns.shape[0]):
                        raise ValueError("the rows have more entries than their arrays")
                    columns[place] = (k * side + j) * side + i
                    values[place] = 26 if columns[place] == point else -1
                    place += 1
