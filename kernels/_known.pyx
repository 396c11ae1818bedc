"""Loops whose counts of instructions and cycles are known, for `solvemeter doctor --check`."""

from libc.stdint cimport uint64_t

cdef extern from "known_loops.h" nogil:
    enum:
        HAS_KNOWN_LOOPS, MIX_INSTRUCTIONS, MIX_LOADS, MIX_STORES, MIX_BRANCHES
        CHAIN_ADDITIONS, CYCLES_PER_ADDITION
    void known_mix(uint64_t iterations)
    void known_chain(uint64_t iterations)

# These are the counts of one iteration. Each is 0 on an architecture for which it is not known.
INSTRUCTIONS_PER_MIX = HAS_KNOWN_LOOPS * MIX_INSTRUCTIONS
LOADS_PER_MIX = HAS_KNOWN_LOOPS * MIX_LOADS
STORES_PER_MIX = HAS_KNOWN_LOOPS * MIX_STORES
BRANCHES_PER_MIX = HAS_KNOWN_LOOPS * MIX_BRANCHES
CYCLES_PER_CHAIN = CHAIN_ADDITIONS * CYCLES_PER_ADDITION


def mix(uint64_t iterations):
    """Run a loop with known numbers of instructions, loads, stores and branches."""
    if iterations:
        with nogil:
            known_mix(iterations)


def chain(uint64_t iterations):
    """Run a loop of dependent additions, which takes a known number of cycles."""
    if iterations:
        with nogil:
            known_chain(iterations)
