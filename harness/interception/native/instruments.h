// A thread's clocks and counters. Every perf event of solvemeter is opened here.
#pragma once
#include <linux/perf_event.h>
#include <time.h>

#include "log.h"
#include "mpi_library.h"

// A function that reads counters. It has the signature of PAPI_read, and returns 0 on success.
// After the values it may store the time for which they were not counted, since on a hybrid CPU a
// group counts only on one kind of core.
typedef int (*Reader)(int handle, long long *values);

typedef struct {
    Reader read;
    int handle, events;
    bool is_perf_group;
    int64_t checked_at_ns;  // when the handle was last confirmed to be a perf event
} Counters;

typedef struct {
    bool is_known;
    long long values[MAX_EVENTS + 1];
} Counted;

// A clock for a thread's CPU time that avoids asking the kernel.
//
// Asking makes the kernel check the thread's time slice. On a contended core it then preempts the
// thread inside the MPI call, which looks like time in MPI. So the CPU time is computed from perf's
// record of the thread's last context switch, with no system call. Without perf, the kernel is
// asked only after a context switch.
typedef struct {
    clockid_t clock;
    const volatile struct perf_event_mmap_page *page;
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

Counters counters_of(Reader read, int handle, int events);
void read_counters(Counters *counters, Counted *counted, int64_t now_ns);
EXPORTED int solvemeter_read_perf_group(int descriptor, long long *values);

typedef struct {
    uint32_t type;
    uint64_t config;
} Event;

// Opens as many of the events as fit together, as one pinned group that counts user mode. Stores
// each event's descriptor, or a negated errno. Returns the descriptor of the group, or -1.
EXPORTED int solvemeter_open_perf_group(const Event *events, int count, int *descriptors);
EXPORTED void solvemeter_close_perf_group(const int *descriptors, int count);
// Opens an event of a whole CPU, such as its energy. Returns the descriptor, or a negated errno.
EXPORTED int solvemeter_open_cpu_event(uint32_t type, uint64_t config, int cpu);
