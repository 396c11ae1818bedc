"""Synthetic loops for the training benchmarks, each of which stresses one part of a core."""

from libc.math cimport sqrt
from libc.stdint cimport int64_t


def triad(double[::1] a, const double[::1] b, const double[::1] c, int passes):
    """Compute a = b + 3c, `passes` times, which stresses memory bandwidth."""
    cdef Py_ssize_t i
    cdef int _
    if not a.shape[0] == b.shape[0] == c.shape[0]:
        raise ValueError("the shapes do not match")
    with nogil:
        for _ in range(passes):
            for i in range(a.shape[0]):
                a[i] = b[i] + 3 * c[i]


def relax(double[:, ::1] plate, int passes):
    """Run Gauss-Seidel sweeps over a 2D grid, in which each point waits for its neighbour."""
    cdef Py_ssize_t i, j
    cdef int _
    with nogil:
        for _ in range(passes):
            for i in range(1, plate.shape[0] - 1):
                for j in range(1, plate.shape[1] - 1):
                    plate[i, j] = 0.25 * (
                        plate[i - 1, j] + plate[i + 1, j] + plate[i, j - 1] + plate[i, j + 1]
                    )


def chase(const int64_t[::1] successors, int64_t place, Py_ssize_t hops):
    """Follow a permutation, which stresses memory latency, and return the index reached."""
    cdef Py_ssize_t _
    with nogil:
        for _ in range(hops):
            if not 0 <= place < successors.shape[0]:
                break
            place = successors[place]
    return place


def sum_roots_below(const double[::1] values, double threshold, int passes):
    """Sum the square roots of the values below `threshold`, which stresses branch prediction.

    The nearer the threshold is to the median, the harder the branch is to predict.
    """
    cdef Py_ssize_t i
    cdef int _
    cdef double total = 0
    with nogil:
        for _ in range(passes):
            for i in range(values.shape[0]):
                if values[i] < threshold:
                    total += sqrt(values[i])
    return total
