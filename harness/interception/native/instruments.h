// A thread's clocks, and the system calls by which every perf event of solvemeter is opened.
#pragma once
#include <linux/perf_event.h>
#include <time.h>

#include "log.h"
#include "mpi_library.h"

// The first page of a ring buffer to which perf appends records.
typedef struct perf_event_mmap_page Ring;

// The attributes of a perf event that counts nothing, and only makes records.
#define DUMMY_EVENT(...)                                                                 \
    ((struct perf_event_attr){.type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY, \
                              .exclude_kernel = true, .exclude_hv = true, __VA_ARGS__})

// A clock for a thread's CPU time that avoids asking the kernel.
//
// Asking makes the kernel check the thread's time slice. On a contended core it then preempts the
// thread inside the MPI call, which looks like time in MPI. So the CPU time is computed from perf's
// record of the thread's last context switch, with no system call. Without perf, the kernel is
// asked only after a context switch.
typedef struct {
    clockid_t clock;
    const volatile Ring *page;
    int64_t switches;            // a count that changes at each context switch, as last seen
    int64_t checked_at_ns;       // when that count was last checked
    int64_t off_core_ns;         // the wall clock minus the CPU clock
} CpuClock;

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static inline int64_t wall_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

void open_cpu_clock(CpuClock *cpu, bool of_whole_process);
void close_cpu_clock(CpuClock *cpu);
// Returns the CPU time at `*now_ns`, from an arbitrary origin. If the thread may have lost its core
// since then, `*now_ns` is read again, so that the lost time falls in the interval that is ending.
int64_t cpu_ns_at(CpuClock *cpu, int64_t *now_ns);

// Calls perf_event_open. Returns the descriptor, or a negated errno.
int open_event(struct perf_event_attr attributes, pid_t thread, int cpu, int leader);
// Opens an event on a thread, or on the calling one for 0, and returns its ring buffer or NULL. New
// records overwrite old ones.
const volatile Ring *open_ring(struct perf_event_attr attributes, pid_t thread);
void close_ring(const volatile Ring *ring);
// Opens an event of a whole CPU, such as its energy. Returns the descriptor, or a negated errno.
EXPORTED int solvemeter_open_cpu_event(uint32_t type, uint64_t config, int cpu);
