"""The large products and triangular solves of an elimination, shared among a rank's threads.

The streamed kernel or BLAS does the arithmetic. A product is cut into passes over its inner terms,
and each pass into pieces of c, so that the threads can share it and MPI can be polled in between.
The rounding errors do not depend on the timing, nor with the streamed kernel on the threads.
"""

import numpy as np

from solvemeter.kernels.arrays import allocate_bytes

from ._dense cimport subtract_with_blas
from ._matrix cimport (
    Matrix, address_of, columns_of, matrix_of, quotient_up, rounded_up, rows_from, rows_of,
    square_of,
)
from ._small cimport MAX_SUBSTITUTED_ROWS, substitute_small
from ._team cimport Team

cdef extern from "streamed_gemms.h" nogil:
    enum:
        MAX_PACKED_BYTES
        TILE_ROWS
    StreamedKernel streamed_kernel(bint with_avx512, Py_ssize_t entry_bytes)
    Py_ssize_t level_2_cache_bytes()

cdef enum:
    # A piece takes about 0.1 ms, which is long beside handing it to a thread or polling MPI.
    PIECE_FLOPS = 4_000_000
    # Each pause is a recorded burst, so even a long product has only a few.
    PIECES_BETWEEN_PAUSES = 2
    MAX_STRETCHES = 8
    # BLAS packs b again for each strip, so its strips are few and tall.
    MAX_BLAS_STRIPS = 6
    BLAS_STRIP_ROWS = 1536
    SOLVED_COLUMNS = 128


cdef struct Substitution:
    # The solve b ← L⁻¹·b, in pieces of `columns` columns.
    Engine *engine
    Matrix lower, b
    Py_ssize_t columns


cdef class Multiplier:
    """Products and triangular solves in one precision, with their threads and scratch space.

    `gemm` is the name of a kernel, as `products.choose_gemm` returns it. BLAS has threads of its
    own, so it takes no notice of `threads`.
    """

    def __init__(self, dtype, str gemm, int threads=1):
        cdef Engine *engine = &self.engine
        cdef int thread
        self.team = Team(1 if gemm == "blas" else threads)
        self.scratch = allocate_bytes(self.team.threads * MAX_PACKED_BYTES)
        self.packings = allocate_bytes(self.team.threads * sizeof(Packing))
        engine.packings = <Packing *> address_of(self.packings)
        for thread in range(self.team.threads):
            engine.packings[thread].data = address_of(self.scratch) + thread * MAX_PACKED_BYTES
        if gemm != "blas":
            engine.kernel = streamed_kernel(gemm == "avx512", np.dtype(dtype).itemsize)
            engine.cached_bytes = engine.kernel.packed_bytes
            if engine.cached_bytes <= level_2_cache_bytes() < 2 * engine.cached_bytes:
                engine.cached_bytes //= 2

    cdef void start(self, Matrix c, Matrix a, Matrix b, bint ends_in_triangle) noexcept nogil:
        """Let the other threads start to subtract a·b from c. The caller must call `finish`.

        `ends_in_triangle` says that the last square block of b is lower triangular, so that its
        zeros can be skipped.
        """
        self.product = Product(c, a, b, b.columns - b.rows if ends_in_triangle else b.columns)
        self.is_busy = True
        self.start_pass(0)

    cdef int finish(self, object pause) except -1:
        """Finish the product that was started, and call `pause` a few times on the way, if given.

        If `pause` raises an exception, the product is left incomplete.
        """
        cdef Py_ssize_t passes = count_passes(&self.engine, self.product), number, piece, pieces
        cdef Py_ssize_t pauses = 0, stretches, due
        cdef bint may_pause = pause is not None
        try:
            with nogil:
                for number in range(passes):
                    if number:
                        self.team.stop()
                        self.start_pass(number)
                    pieces = self.current.parts * self.current.strips
                    stretches = quotient_up(passes * pieces, PIECES_BETWEEN_PAUSES)
                    stretches = min(stretches, MAX_STRETCHES)
                    while (piece := self.team.take_piece()) >= 0:
                        due = stretches * (number * pieces + piece + 1) // (passes * pieces)
                        if may_pause and pauses < due < stretches:
                            pauses = due
                            with gil:
                                pause()
        finally:
            with nogil:
                self.team.stop()
            self.is_busy = False
        return 0

    cdef void subtract(self, Matrix c, Matrix a, Matrix b) noexcept nogil:
        """Subtract a·b from c. The other threads help, unless they have a product to finish."""
        cdef Product product = Product(c, a, b, b.columns)
        cdef Py_ssize_t number
        if self.is_busy or self.team.threads == 1:
            subtract_alone(&self.engine, product, 0)
            return
        self.product = product
        for number in range(count_passes(&self.engine, product)):
            self.start_pass(number)
            self.team.finish()

    cdef void solve_unit_lower(self, Matrix lower, Matrix b) noexcept nogil:
        """Overwrite b with L⁻¹·b, for the unit lower triangle L of `lower`.

        The other threads help, unless they have a product to finish.
        """
        cdef Substitution job = Substitution(&self.engine, lower, b, b.columns)
        cdef Py_ssize_t piece, pieces
        if not (b.rows and b.columns):
            return
        if self.engine.kernel.pack:
            job.columns = rounded_up(quotient_up(PIECE_FLOPS, b.rows * b.rows), SOLVED_COLUMNS)
        pieces = quotient_up(b.columns, job.columns)
        if self.is_busy:
            for piece in range(pieces):
                solve_piece(&job, piece, 0)
        else:
            self.team.run(solve_piece, &job, pieces)

    cdef void start_pass(self, Py_ssize_t number) noexcept nogil:
        cdef int thread
        for thread in range(self.team.threads):
            self.engine.packings[thread].part = -1
        self.current = plan_pass(&self.engine, self.product, number)
        self.team.start(subtract_piece, &self.current, self.current.parts * self.current.strips)

    def subtract_arrays(self, c, a, b, bint ends_in_triangle=False, pause=None):
        """Subtract `a @ b` from `c` in place, for NumPy arrays that are stored by rows."""
        if (len(c), *b.shape) != (*a.shape, c.shape[1]):
            raise ValueError("the shapes do not match")
        self.start(matrix_of(c), matrix_of(a), matrix_of(b), ends_in_triangle)
        self.finish(pause)

    def solve_arrays(self, lower, b):
        """Overwrite `b` with L⁻¹·b, for NumPy arrays that are stored by rows."""
        if lower.shape != (len(b), len(b)):
            raise ValueError("the shapes do not match")
        self.solve_unit_lower(matrix_of(lower), matrix_of(b))


cdef Py_ssize_t count_passes(Engine *engine, Product product) noexcept nogil:
    """Return the number of passes over a product's inner terms, which is at least 1."""
    cdef StreamedKernel *kernel = &engine.kernel
    cdef Py_ssize_t depth = kernel.max_depth, depth_at_whole_width
    if not kernel.pack or product.b.rows <= depth or not product.b.columns:
        return 1
    # A narrow b is packed at its whole width, so that a is read only once.
    depth_at_whole_width = kernel.packed_bytes // (
        rounded_up(product.b.columns, kernel.tile_columns) * product.b.entry_bytes
    )
    if depth // 2 <= depth_at_whole_width < depth:
        depth = depth_at_whole_width
    return quotient_up(product.b.rows, depth)


cdef Pass plan_pass(Engine *engine, Product whole, Py_ssize_t number) noexcept nogil:
    """Cut one pass of a product into pieces. An empty product has none."""
    cdef Py_ssize_t passes = count_passes(engine, whole), rows = whole.c.rows
    cdef Py_ssize_t first = whole.b.rows * number // passes
    cdef Py_ssize_t stop = whole.b.rows * (number + 1) // passes
    cdef Matrix a = columns_of(whole.a, first, stop), b = rows_of(whole.b, first, stop)
    cdef Pass cut = Pass(engine, Product(whole.c, a, b, whole.diagonal + first), 1, 0, 0)
    cdef Py_ssize_t tile = engine.kernel.tile_columns, strips
    if not (rows and b.rows and b.columns):
        return cut
    if engine.kernel.pack:
        cut.parts = quotient_up(
            quotient_up(b.columns, tile), engine.cached_bytes // (b.rows * tile * b.entry_bytes)
        )
    strips = max(1, 2 * rows * b.rows * b.columns // (cut.parts * PIECE_FLOPS))
    if not engine.kernel.pack:
        strips = min(strips, max(MAX_BLAS_STRIPS, rows // BLAS_STRIP_ROWS))
    cut.strip_rows = rounded_up(quotient_up(rows, strips), 2 * TILE_ROWS)
    cut.strips = quotient_up(rows, cut.strip_rows)
    return cut


cdef void subtract_piece(void *job, Py_ssize_t piece, int thread) noexcept nogil:
    cdef Pass *cut = <Pass *> job
    cdef StreamedKernel *kernel = &cut.engine.kernel
    cdef Py_ssize_t part = piece // cut.strips, top = piece % cut.strips * cut.strip_rows
    cdef Py_ssize_t bottom = min(top + cut.strip_rows, cut.product.c.rows)
    cdef Matrix c = rows_of(cut.product.c, top, bottom), a = rows_of(cut.product.a, top, bottom)
    if not kernel.pack:
        subtract_with_blas(c, a, cut.product.b)
        return

    cdef Py_ssize_t tiles = quotient_up(c.columns, kernel.tile_columns)
    cdef Py_ssize_t left = tiles * part // cut.parts * kernel.tile_columns
    cdef Py_ssize_t right = min(tiles * (part + 1) // cut.parts * kernel.tile_columns, c.columns)
    cdef Packing *packing = &cut.engine.packings[thread]
    if packing.part != part:
        kernel.pack(packing.data, columns_of(cut.product.b, left, right))
        packing.part = part
    kernel.subtract(columns_of(c, left, right), a, packing.data, cut.product.diagonal - left)


cdef void subtract_alone(Engine *engine, Product product, int thread) noexcept nogil:
    """Carry out a whole product on one thread."""
    cdef Py_ssize_t number, piece
    cdef Pass cut
    for number in range(count_passes(engine, product)):
        cut = plan_pass(engine, product, number)
        engine.packings[thread].part = -1
        for piece in range(cut.parts * cut.strips):
            subtract_piece(&cut, piece, thread)
    engine.packings[thread].part = -1


cdef void solve_piece(void *job, Py_ssize_t piece, int thread) noexcept nogil:
    cdef Substitution *solve = <Substitution *> job
    cdef Py_ssize_t left = piece * solve.columns, right = min(left + solve.columns, solve.b.columns)
    substitute(solve.engine, solve.lower, columns_of(solve.b, left, right), thread)


cdef void substitute(Engine *engine, Matrix lower, Matrix b, int thread) noexcept nogil:
    """Overwrite b with L⁻¹·b on one thread, by halves, so that most of the work is a product."""
    if b.rows <= MAX_SUBSTITUTED_ROWS:
        substitute_small(lower, b, True)
        return
    cdef Py_ssize_t half = rounded_up(b.rows // 2, 16)
    cdef Matrix b1 = rows_of(b, 0, half), b2 = rows_from(b, half)
    cdef Matrix l21 = columns_of(rows_from(lower, half), 0, half)
    substitute(engine, square_of(lower, 0, half), b1, thread)
    subtract_alone(engine, Product(b2, l21, b1, b.columns), thread)
    substitute(engine, square_of(lower, half, b.rows), b2, thread)
