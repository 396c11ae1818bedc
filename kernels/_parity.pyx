"""Multiplication of byte strings by a constant of GF(2¹⁶), for Reed-Solomon parity.

A stripe is 16 packets, and packet b holds bit b of every element in the stripe. Multiplying is
then XOR of whole packets, which any compiler vectorises.
"""

from libc.stdint cimport uint8_t, uint32_t, uint64_t

cdef enum:
    BITS = 16
    MODULUS = 0x1100B  # x¹⁶ + x¹² + x³ + x + 1
    PACKET_WORDS = 16
    STRIPE_WORDS = BITS * PACKET_WORDS

STRIPE_BYTES = STRIPE_WORDS * 8
FIELD_SIZE = 1 << BITS


cpdef uint32_t multiply(uint32_t a, uint32_t b) noexcept nogil:
    """Return the product of two elements of GF(2¹⁶)."""
    cdef uint32_t product = 0
    while b:
        if b & 1:
            product ^= a
        a <<= 1
        if a >> BITS:
            a ^= MODULUS
        b >>= 1
    return product


def invert(uint32_t a):
    """Return the reciprocal of a non-zero element of GF(2¹⁶), which is a to the power 2¹⁶ - 2."""
    cdef uint32_t inverse = 1
    if a == 0:
        raise ZeroDivisionError("0 has no inverse")
    for _ in range(BITS - 1):
        a = multiply(a, a)
        inverse = multiply(inverse, a)
    return inverse


def scale_stripes(uint8_t[::1] target, const uint8_t[::1] source, uint32_t factor):
    """Set `target` to `factor` times `source`, element by element in GF(2¹⁶).

    Both must hold the same whole number of stripes, and they must not overlap.
    """
    cdef int terms[BITS][BITS]
    cdef int term_count[BITS]
    cdef uint64_t total[PACKET_WORDS]
    cdef Py_ssize_t stripes = source.shape[0] // (STRIPE_WORDS * 8), _, bit, term, word
    if target.shape[0] != source.shape[0] or source.shape[0] % STRIPE_BYTES:
        raise ValueError("the lengths must be the same whole number of stripes")
    if stripes == 0:
        return
    cdef const uint64_t *stripe = <const uint64_t *> &source[0]
    cdef const uint64_t *packet
    cdef uint64_t *out = <uint64_t *> &target[0]
    with nogil:
        for bit in range(BITS):
            term_count[bit] = 0
            for term in range(BITS):
                if multiply(factor, 1 << term) >> bit & 1:
                    terms[bit][term_count[bit]] = term * PACKET_WORDS
                    term_count[bit] += 1
        for _ in range(stripes):
            for bit in range(BITS):
                for word in range(PACKET_WORDS):
                    total[word] = 0
                for term in range(term_count[bit]):
                    packet = stripe + terms[bit][term]
                    for word in range(PACKET_WORDS):
                        total[word] ^= packet[word]
                for word in range(PACKET_WORDS):
                    out[word] = total[word]
                out += PACKET_WORDS
            stripe += STRIPE_WORDS
