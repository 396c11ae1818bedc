"""Random matrix entries that depend on their position, so that any rank can generate any block."""

from libc.stdint cimport int32_t, int64_t, uint64_t

cdef uint64_t GOLDEN_STEP = 0x9E3779B97F4A7C15ULL


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    """Scramble 64 bits with the output function of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


def fill_uniform(
    double[:, ::1] out, const int64_t[::1] rows, const int64_t[::1] columns,
    uint64_t seed, uint64_t stream,
):
    """Fill `out` with the seeded random entries at the given global rows and columns.

    The entries are odd multiples of 2⁻²⁴ in (-1, 1), so never zero and exact in single precision.
    """
    cdef Py_ssize_t i, j
    cdef uint64_t key = mix(mix(seed + GOLDEN_STEP) + stream), row_key
    cdef int32_t bits
    if out.shape[0] != rows.shape[0] or out.shape[1] != columns.shape[0]:
        raise ValueError("the shapes do not match")
    with nogil:
        for i in range(rows.shape[0]):
            row_key = mix(key + GOLDEN_STEP * <uint64_t> (rows[i] + 1))
            for j in range(columns.shape[0]):
                bits = <int32_t> (mix(row_key + GOLDEN_STEP * <uint64_t> (columns[j] + 1)) >> 39)
                out[i, j] = ((bits | 1) - 16777216) / 16777216.0
