// A thread's clocks and counters.
#pragma once
#include <linux/perf_event.h>
#include <time.h>

#include "log.h"
#include "mpi_library.h"

// The signature of PAPI_read: 0 on success. After the values, a reader may put the time for which
// they were not counted. On a hybrid CPU, a group counts only on its own kind of core.
typedef int (*Reader)(int handle, long long *values);

typedef struct {
    Reader read;
    int handle, events;
} Counters;

typedef struct {
    bool is_known;
    long long values[MOST_EVENTS + 1];
} Counted;

// Asking for CPU time is a system call, which can take a microsecond. But a thread that has not
// left its core has used just the time that passed, so it need not ask again.
typedef struct {
    clockid_t clock;
    const volatile struct perf_event_mmap_page *page;  // Its lock changes at each context switch.
    uint32_t lock;
    int64_t asked_at_ns, answer_ns, trusted_for_ns;
} CpuClock;

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static inline int64_t wall_ns(void) { return clock_ns(CLOCK_MONOTONIC); }

void open_cpu_clock(CpuClock *cpu, bool of_whole_process);
void close_cpu_clock(CpuClock *cpu);
int64_t cpu_ns_at(CpuClock *cpu, int64_t now_ns);

void read_counters(const Counters *counters, Counted *counted);
EXPORTED int solvemeter_read_perf_group(int descriptor, long long *values);

typedef struct {
    uint32_t type;
    uint64_t config;
} Event;

// Opens as many of the events as fit together, as one pinned group in user mode. Each gets its
// descriptor, or a negated errno.
Counters open_perf_group(const Event *events, int count, int *descriptors);
