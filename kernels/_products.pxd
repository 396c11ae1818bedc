from ._matrix cimport Matrix
from ._team cimport Team

cdef extern from "streamed_gemms.h" nogil:
    ctypedef struct StreamedKernel:
        void (*pack)(char *packed, Matrix b) noexcept nogil
        void (*subtract)(Matrix c, Matrix a, char *packed, Py_ssize_t diagonal) noexcept nogil
        Py_ssize_t tile_columns, max_depth, packed_bytes


cdef struct Packing:
    # One thread's space for a packed part of b, and the part of the team's job that is in it.
    char *data
    Py_ssize_t part


cdef struct Engine:
    # `kernel.pack` is NULL if BLAS computes the products. `packings` has an entry for each thread.
    StreamedKernel kernel
    Py_ssize_t cached_bytes
    Packing *packings


cdef struct Product:
    # The product c -= a·b. From column `diagonal` on, b has zeros above its diagonal.
    Matrix c, a, b
    Py_ssize_t diagonal


cdef struct Pass:
    # Some of a product's inner terms, in pieces: `parts` of the columns, each in `strips` of rows.
    Engine *engine
    Product product
    Py_ssize_t parts, strips, strip_rows


cdef class Multiplier:
    cdef readonly Team team
    cdef readonly object scratch
    cdef object packings
    cdef Engine engine
    cdef Product product
    cdef Pass current
    cdef bint is_busy

    cdef void start(self, Matrix c, Matrix a, Matrix b, bint ends_in_triangle) noexcept nogil
    cdef int finish(self, object pause) except -1
    cdef void subtract(self, Matrix c, Matrix a, Matrix b) noexcept nogil
    cdef void solve_unit_lower(self, Matrix lower, Matrix b) noexcept nogil
    cdef void start_pass(self, Py_ssize_t number) noexcept nogil
