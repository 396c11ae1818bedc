// Loops in assembly whose counts are known exactly, against which counters and clocks are checked.
#pragma once

#include <stdint.h>

// What one iteration of known_mix executes, on every architecture. The counts and their sums all
// differ, so an event that counts something else, such as all accesses or only the taken branches,
// cannot pass for the right one. No load reads a line that is stored to, and no two accesses are
// adjacent, so a core can neither forward nor fuse them.
enum { MIX_INSTRUCTIONS = 13, MIX_LOADS = 5, MIX_STORES = 3, MIX_BRANCHES = 2, MIX_WORDS = 128 };

// The dependent additions in one iteration of known_chain. Both operands are registers, because
// recent Intel cores add a constant in no time.
enum { CHAIN_ADDITIONS = 100 };

#if defined(__x86_64__)

enum { HAS_KNOWN_LOOPS = 1, CYCLES_PER_ADDITION = 1 };
#define MIX_LOOP                                                                                  \
    "1: mov 0(%[words]), %[a]; mov 128(%[words]), %[a]; mov 256(%[words]), %[a]\n"                \
    "mov 384(%[words]), %[a]; mov 512(%[words]), %[a]\n"                                          \
    "mov %[n], 640(%[words]); mov %[n], 768(%[words]); mov %[n], 896(%[words])\n"                 \
    "add %[n], %[a]; test %[n], %[n]; jz 2f\n"                                                    \
    "sub $1, %[n]; jnz 1b; 2:"
#define CHAIN_LOOP "1: .rept 50; add %[b], %[a]; add %[a], %[b]; .endr; sub $1, %[n]; jnz 1b"

#elif defined(__aarch64__)

enum { HAS_KNOWN_LOOPS = 1, CYCLES_PER_ADDITION = 1 };
#define MIX_LOOP                                                                                  \
    "1: ldr %[a], [%[words]]; ldr %[a], [%[words], 128]; ldr %[a], [%[words], 256]\n"             \
    "ldr %[a], [%[words], 384]; ldr %[a], [%[words], 512]\n"                                      \
    "str %[n], [%[words], 640]; str %[n], [%[words], 768]; str %[n], [%[words], 896]\n"           \
    "add %[a], %[a], %[n]; cmp %[n], 0; b.eq 2f\n"                                                \
    "subs %[n], %[n], 1; b.ne 1b; 2:"
#define CHAIN_LOOP                                                                                \
    "1: .rept 50; add %[a], %[a], %[b]; add %[b], %[b], %[a]; .endr; subs %[n], %[n], 1; b.ne 1b"

#elif defined(__powerpc64__)

// The latency of an addition differs between POWER cores, so 0 says that it is not known.
enum { HAS_KNOWN_LOOPS = 1, CYCLES_PER_ADDITION = 0 };
#define MIX_LOOP                                                                                  \
    "1: ld %[a], 0(%[words]); ld %[a], 128(%[words]); ld %[a], 256(%[words])\n"                   \
    "ld %[a], 384(%[words]); ld %[a], 512(%[words])\n"                                            \
    "std %[n], 640(%[words]); std %[n], 768(%[words]); std %[n], 896(%[words])\n"                 \
    "cmpdi %[n], 0; beq 2f\n"                                                                     \
    "addi %[n], %[n], -1; cmpdi %[n], 0; bne 1b; 2:"
#define CHAIN_LOOP                                                                                \
    "1: .rept 50; add %[a], %[a], %[b]; add %[b], %[b], %[a]; .endr\n"                            \
    "addi %[n], %[n], -1; cmpdi %[n], 0; bne 1b"
// Register 0 would read as the number 0 in an address or in addi.
#define REGISTER "b"

#else

enum { HAS_KNOWN_LOOPS = 0, CYCLES_PER_ADDITION = 0 };
#define MIX_LOOP ""
#define CHAIN_LOOP ""

#endif

#ifndef REGISTER
#define REGISTER "r"
#endif

// Runs a mix of loads, stores and branches, of which one is never taken. `iterations` must be
// positive.
static inline void known_mix(uint64_t iterations) {
    uint64_t words[MIX_WORDS] = {0}, scratch;
    __asm__ volatile(MIX_LOOP
                     : [n] "+&" REGISTER(iterations), [a] "=&r"(scratch)
                     : [words] REGISTER(words)
                     : "cc", "memory");
}

// Runs additions that each wait for the one before. `iterations` must be positive.
static inline void known_chain(uint64_t iterations) {
    uint64_t a = iterations, b = ~iterations;
    __asm__ volatile(CHAIN_LOOP
                     : [n] "+&" REGISTER(iterations), [a] "+&r"(a), [b] "+&r"(b)
                     :
                     : "cc");
}
