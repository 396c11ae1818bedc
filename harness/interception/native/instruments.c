#include "instruments.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// With the page, only a hypervisor can take time unnoticed. Without it, this is the error's bound.
enum { TRUSTED_WITH_PAGE_NS = 1000000, TRUSTED_WITHOUT_PAGE_NS = 10000 };

static int open_event(Event event, int leader) {
    struct perf_event_attr attributes = {
        .type = event.type,
        .size = sizeof attributes,
        .config = event.config,
        .read_format =
            PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING,
        .pinned = leader < 0,
        .exclude_kernel = true,
        .exclude_hv = true,
    };
    int descriptor = syscall(SYS_perf_event_open, &attributes, 0, -1, leader, PERF_FLAG_FD_CLOEXEC);
    return descriptor < 0 ? -errno : descriptor;
}

void open_cpu_clock(CpuClock *cpu, bool of_whole_process) {
    *cpu = (CpuClock){
        .clock = of_whole_process ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_THREAD_CPUTIME_ID,
        .trusted_for_ns = TRUSTED_WITHOUT_PAGE_NS,
    };
    if (of_whole_process) return;
    int descriptor = open_event((Event){PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY}, -1);
    if (descriptor < 0) return;
    void *page = mmap(NULL, getpagesize(), PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (page != MAP_FAILED) cpu->page = page, cpu->trusted_for_ns = TRUSTED_WITH_PAGE_NS;
}

void close_cpu_clock(CpuClock *cpu) {
    if (cpu->page) munmap((void *)cpu->page, getpagesize());
    cpu->page = NULL;
}

int64_t cpu_ns_at(CpuClock *cpu, int64_t now_ns) {
    uint32_t lock = cpu->page ? cpu->page->lock : 0;
    if (lock != cpu->lock || now_ns - cpu->asked_at_ns > cpu->trusted_for_ns) {
        cpu->lock = lock, cpu->asked_at_ns = now_ns;
        cpu->answer_ns = clock_ns(cpu->clock);
    }
    return cpu->answer_ns + (now_ns - cpu->asked_at_ns);
}

void read_counters(const Counters *counters, Counted *counted) {
    counted->values[counters->events] = 0;
    counted->is_known = counters->events && counters->read(counters->handle, counted->values) == 0;
}

int solvemeter_read_perf_group(int descriptor, long long *values) {
    struct {
        uint64_t events, enabled_ns, running_ns, values[MOST_EVENTS];
    } group;
    // The C library's read also lets the thread be cancelled, which takes time.
    if (syscall(SYS_read, descriptor, &group, sizeof group) < 3 * (long)sizeof(uint64_t)) return -1;
    memcpy(values, group.values, group.events * sizeof *values);
    values[group.events] = group.enabled_ns - group.running_ns;
    return 0;
}

// A pinned group that the CPU has no room for stops, and reads as empty.
static bool restarts(int leader) {
    long long values[MOST_EVENTS + 1];
    ioctl(leader, PERF_EVENT_IOC_DISABLE, 0);
    ioctl(leader, PERF_EVENT_IOC_ENABLE, 0);
    return solvemeter_read_perf_group(leader, values) == 0;
}

Counters open_perf_group(const Event *events, int count, int *descriptors) {
    Counters group = {solvemeter_read_perf_group, .handle = -1};
    for (int event = 0; event < count; event++) {
        int descriptor = descriptors[event] = open_event(events[event], group.handle);
        if (descriptor < 0) continue;
        if (restarts(group.events ? group.handle : descriptor)) {
            if (!group.events++) group.handle = descriptor;
            continue;
        }
        close(descriptor);
        descriptors[event] = -ENOSPC;
        if (group.events) restarts(group.handle);
    }
    return group;
}
