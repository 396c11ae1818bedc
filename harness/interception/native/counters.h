// Counting events on all threads of this process. Every source's counters are opened here.
//
// Each thread that exists at the start gets a group of perf events. The kernel copies that group to
// each thread that is created later, and adds the copies' counts to it, also after they have ended.
//
// What the reading thread counts inside MPI must be told from what the other threads compute
// meanwhile. A second group on that thread would not fit the PMU. So once it has created threads,
// they get groups of their own in place of the copies, and its group again counts only itself.
//
// Unless the PMU is contested from the start, the groups are not pinned, so a program that uses it
// itself takes precedence. The counts of a burst are unknown if a group gave way during it.
#pragma once
#include <sys/types.h>

#include "log.h"
#include "mpi_library.h"

// A function that reads counters, and returns 0 on success. After the values it stores the time for
// which they were not counted, as when a thread of a hybrid CPU ran on another kind of core.
typedef int (*Reader)(int handle, long long *values);

typedef struct {
    Reader read;
    int handle, events;
} Counters;

typedef struct {
    int64_t cpu_ns;  // the CPU time of the counted threads, or UNKNOWN
    long long values[MAX_EVENTS];
} Sums;

typedef struct {
    bool is_known;
    bool is_mixed;     // `others` includes the reading thread, since they could not be separated.
    Sums all, others;  // `others` is the part of `all` that is not the reading thread's
} Counted;

static inline void copy_sums(Sums *to, const Sums *from, int events) {
    to->cpu_ns = from->cpu_ns;
    for (int value = 0; value <= events; value++) to->values[value] = from->values[value];
}

// Starts counting. Returns a handle, or a negated errno, which is ENOSPC if the events do not fit
// the CPU's counters together.
//
// Each value is a weighted sum of perf events. `terms` has "value,weight,type,config,config1,
// config2,excluded;" for each term, where bits 0 to 2 of `excluded` leave out user, kernel and
// hypervisor mode. `left_out` lists the threads that are not to be counted, and ends with 0.
EXPORTED int solvemeter_open_counters(const char *terms, const pid_t *left_out);
EXPORTED int solvemeter_read_counters(int handle, long long *values);
EXPORTED void solvemeter_close_counters(int handle);
// Returns whether child processes are counted too. Before Linux 5.13, the kernel cannot tell them
// from threads.
EXPORTED bool solvemeter_counts_children(void);

// Returns the counters that `solvemeter_open_counters` opened with this handle.
Counters counters_of(int handle);
void read_counters(const Counters *counters, Counted *counted, int64_t now_ns);
