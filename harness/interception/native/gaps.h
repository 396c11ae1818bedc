// Estimating the work that a program does in the short gaps between its polls; see polls.h.
//
// One gap in each batch is timed, and stands for all of that batch. The time of an empty gap is
// subtracted: that of reading the clock, and that of the language's bindings to MPI.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The gaps of a wait that are not logged yet.
typedef struct {
    int64_t began_ns;        // when the gap that is being timed began
    float clock_ns;          // the time that it takes to read the clock
    int64_t last_work_ns;    // the work in the last gap that was timed
    int64_t work_ns, count;  // the work in all gaps, and their number
    int64_t off_core_ns;     // the time that the thread was preempted meanwhile
} Gaps;

typedef struct {
    int64_t ns, cpu_ns;
} Work;

// Keeps the CPU from starting later instructions before the earlier ones have finished. Without
// this at both ends of a timed gap, its work would overlap with the readings of the clock.
static inline void finish_instructions(void) {
#if defined(__x86_64__)
    __asm__ volatile("lfence" ::: "memory");
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory");
#elif defined(__powerpc64__)
    __asm__ volatile("isync" ::: "memory");
#endif
}

// Records the length of a gap. The poll that ends it came from `caller`, with `requests` requests.
void time_gap(Gaps *gaps, int64_t gap_ns, void *caller, size_t requests);

// Adds some gaps that are taken to be like the last one that was timed.
static inline void count_gaps(Gaps *gaps, int count) {
    gaps->work_ns += count * gaps->last_work_ns, gaps->count += count;
}

// Returns the work in the gaps that were counted during the last `waited_ns`, and forgets them.
Work take_work(Gaps *gaps, int64_t waited_ns);
