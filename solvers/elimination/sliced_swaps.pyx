"""Row interchanges that divide the triangular solve among the process rows.

Each process row gets only one slice of the pivot rows' columns, and solves for it. The slices are
joined afterwards. That is a second exchange, after the matrix has changed, so it suits only a
solver that recovers from a checkpoint.
"""

from solvemeter.kernels._matrix cimport Matrix, address_of, columns_of, quotient_up, rows_of
from solvemeter.kernels._rows cimport copy_block, put_in_order
from solvemeter.kernels._team cimport Team
from solvemeter.solvers.distribution.transfers cimport gather_to_all, whole_buffer
from solvemeter.solvers.elimination.panel cimport Panel
from solvemeter.solvers.elimination.swaps cimport DistributedSwaps, pack_own, padded_rows

from solvemeter.kernels.arrays import allocate_bytes
from solvemeter.solvers.distribution import messages

cdef enum:
    # The second exchange pays if a rank saves this many operations for each entry, and in all.
    MIN_SAVED_FLOPS_PER_ENTRY = 64
    MIN_SAVED_FLOPS = 3_000_000


cdef class SlicedSwaps(DistributedSwaps):
    """Row interchanges that slice the pivot rows, in the steps in which that saves time.

    Every swapped column must be shared, since the outgoing slices take the place of any others.
    """

    def __init__(self, matrix, Team team):
        super().__init__(matrix, team)
        self.arrays.append(allocate_bytes(self.arrays[0].nbytes))
        self.firsts = <Py_ssize_t *> self.allocate_indices(self.rows.processes + 1)

    cdef int fetch_shared(self, object comm) except -1:
        cdef Py_ssize_t count = self.rising.count, processes = self.rows.processes, process
        cdef Py_ssize_t own = self.rows.process, entry_bytes = self.swapped.entry_bytes
        cdef Py_ssize_t width = quotient_up(self.shared, processes)
        cdef Py_ssize_t saved = count - count // processes
        self.slices = padded_rows(address_of(self.arrays[2]), processes * count, width, entry_bytes)
        if (saved < MIN_SAVED_FLOPS_PER_ENTRY or saved * count * self.shared < MIN_SAVED_FLOPS
                or self.slices.rows * self.slices.stride > messages.largest_piece_bytes):
            self.slices.rows = 0
            return DistributedSwaps.fetch_shared(self, comm)

        cdef Py_ssize_t *owned = self.rising.firsts
        cdef Py_ssize_t height = owned[own + 1] - owned[own]
        cdef Matrix outgoing = padded_rows(self.rising_data, processes * height, width, entry_bytes)
        cdef Matrix source, target
        for process in range(processes + 1):
            self.firsts[process] = process * count
        with nogil:
            for process in range(processes):
                source = self.columns_in_slice(self.swapped, process)
                target = rows_of(outgoing, process * height, (process + 1) * height)
                pack_own(columns_of(target, 0, source.columns), &self.rising, own, source)
        sent = [height * outgoing.stride] * processes
        received = [(owned[p + 1] - owned[p]) * outgoing.stride for p in range(processes)]
        comm.Alltoallv((whole_buffer(outgoing), sent), (whole_buffer(self.slice_of(own)), received))
        return 0

    cdef Matrix place_shared(self, Panel panel) noexcept nogil:
        if not self.slices.rows:
            return DistributedSwaps.place_shared(self, panel)
        put_in_order(self.slice_of(self.rows.process), self.rising.in_top)
        return self.slice_of(self.rows.process)

    cdef bint is_sliced(self) noexcept:
        return self.slices.rows > 0

    cdef Matrix join_slices(self, object comm, Panel panel) except *:
        cdef Matrix whole = self.rising_shared
        cdef Py_ssize_t process
        gather_to_all(comm, self.slices, self.firsts)
        if self.rows.owns(panel.start):
            whole = columns_of(self.top_of(panel), 0, self.shared)
        with nogil:
            for process in range(self.rows.processes):
                copy_block(self.columns_in_slice(whole, process), self.slice_of(process))
        return whole

    cdef Matrix slice_of(self, Py_ssize_t process) noexcept nogil:
        cdef Matrix rows = rows_of(self.slices, self.firsts[process], self.firsts[process + 1])
        return columns_of(rows, 0, self.columns_in_slice(self.swapped, process).columns)

    cdef Matrix columns_in_slice(self, Matrix rows, Py_ssize_t process) noexcept nogil:
        """Return those of the shared columns of some rows that are in a process row's slice."""
        cdef Py_ssize_t left = min(process * self.slices.columns, self.shared)
        return columns_of(rows, left, min(left + self.slices.columns, self.shared))
