#include "gaps.h"

#include <dlfcn.h>
#include <string.h>

#include "instruments.h"

enum {
    FORTRAN_NS = 5,  // Fortran's bindings take this long, and as long again for each request.
    LOOP_NS = 15,    // A spin may take this long, and read a clock for a deadline, without working.
    LONGEST_GAP_NS = 10000,  // A longer gap was probably interrupted.
    REMEMBERED_CALLERS = 61,
};

typedef enum { PROGRAM, FORTRAN_BINDINGS, MPI4PY, KINDS = 4 } Kind;

// Returns what kind of code called a poll. A remembered word has an address and its kind.
static Kind kind_of(void *caller) {
    static _Atomic uintptr_t remembered[REMEMBERED_CALLERS];
    uintptr_t address = (uintptr_t)caller, known = remembered[address % REMEMBERED_CALLERS];
    if (LIKELY(known / KINDS == address)) return known % KINDS;
    Dl_info home;
    const char *name = dladdr(caller, &home) ? basename(home.dli_fname) : "";
    Kind kind = strncmp(name, "libmpi", 6) ? PROGRAM : FORTRAN_BINDINGS;
    if (!strncmp(name, "MPI.", 4)) kind = MPI4PY;
    remembered[address % REMEMBERED_CALLERS] = address * KINDS + kind;
    return kind;
}

// Returns how long it takes to read the clock. An interrupt may lengthen any one round.
static float time_clock(void) {
    int64_t least_ns = INT64_MAX;
    for (int round = 0; round < 3; round++) {
        int64_t start_ns = wall_ns(), end_ns = start_ns;
        for (int reading = 0; reading < 8; reading++)
            finish_instructions(), finish_instructions(), end_ns = wall_ns();
        if (end_ns - start_ns < least_ns) least_ns = end_ns - start_ns;
    }
    return least_ns / 8.f;
}

void time_gap(Gaps *gaps, int64_t gap_ns, void *caller, size_t requests) {
    if (gap_ns > LONGEST_GAP_NS) return;
    if (!gaps->clock_ns) gaps->clock_ns = time_clock();
    Kind kind = kind_of(caller);
    int64_t empty_ns = gaps->clock_ns;
    if (kind == FORTRAN_BINDINGS) empty_ns += FORTRAN_NS * (1 + requests);
    // In Python, the interpreter and mpi4py alone fill a gap that is short enough for a wait.
    gaps->last_work_ns = kind == MPI4PY ? 0 : gap_ns - empty_ns;
}

Work take_work(Gaps *gaps, int64_t waited_ns) {
    int64_t on_core_ns = waited_ns - gaps->off_core_ns;
    double spinning_ns = gaps->count * (gaps->clock_ns + LOOP_NS);
    bool has_work = gaps->work_ns > spinning_ns && on_core_ns > 0;
    int64_t cpu_ns = gaps->work_ns < on_core_ns ? gaps->work_ns : on_core_ns;
    gaps->work_ns = gaps->count = gaps->off_core_ns = 0;
    // A preempted thread would have gone on as before, so the work gets its share of that time.
    return has_work ? (Work){(double)cpu_ns / on_core_ns * waited_ns, cpu_ns} : (Work){0};
}
