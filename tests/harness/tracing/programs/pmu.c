// A preloaded stand-in for a PMU with six counters. Software events take the place of hardware
// events: Zen's and Intel's loads count page faults, and all others count nothing.
//
// With OLD_KERNEL set, it also refuses the flag inherit_thread, as Linux did before 5.13.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <sys/syscall.h>

enum { COUNTERS = 6, ZEN_LOADS = 0x529, INTEL_LOADS = 0x81d0 };

long syscall(long number, long first, long second, long third, long fourth, long fifth,
             long sixth) {
    static long (*next)(long, ...);
    static int used;
    if (!next) next = dlsym(RTLD_NEXT, "syscall");
    if (number != SYS_perf_event_open)
        return next(number, first, second, third, fourth, fifth, sixth);

    struct perf_event_attr event = *(struct perf_event_attr *)first;
    if (event.inherit_thread && getenv("OLD_KERNEL")) return errno = EINVAL, -1;
    if ((int)fourth < 0) used = 0;
    if (event.type != PERF_TYPE_SOFTWARE) {
        // This is the error of x86_schedule_events in Linux.
        if (++used > COUNTERS) return errno = EINVAL, -1;
        int is_loads = event.config == ZEN_LOADS || event.config == INTEL_LOADS;
        event.type = PERF_TYPE_SOFTWARE;
        event.config = is_loads ? PERF_COUNT_SW_PAGE_FAULTS : PERF_COUNT_SW_DUMMY;
    }
    return next(number, &event, second, third, fourth, fifth);
}
