#include "instruments.h"

#include <errno.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "descriptors.h"

enum {
    TRUSTED_NS = 10000,  // Without perf, a CPU time may be off by this much.
    // A counter's descriptor is checked again after this long. In less time, no program can close
    // it and open enough files to reuse its number.
    HANDLE_TRUSTED_NS = 200000,
    MAX_NAPS = 20,
};

// The record that perf appends to its ring buffer at a context switch.
typedef struct {
    struct perf_event_header header;
    int64_t time_ns;
} Switch;

static int open_event(struct perf_event_attr attributes, int cpu, int leader) {
    attributes.size = sizeof attributes;
    int thread = cpu < 0 ? 0 : -1;
    int descriptor =
        syscall(SYS_perf_event_open, &attributes, thread, cpu, leader, PERF_FLAG_FD_CLOEXEC);
    return descriptor < 0 ? -errno : descriptor;
}

static bool is_perf_event(int descriptor) {
    uint64_t id;
    int earlier_errno = errno;
    bool has_id = !ioctl(descriptor, PERF_EVENT_IOC_ID, &id);
    errno = earlier_errno;
    return has_id;
}

void open_cpu_clock(CpuClock *cpu, bool of_whole_process) {
    *cpu = (CpuClock){of_whole_process ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_THREAD_CPUTIME_ID};
    cpu->switches = UNKNOWN;
    if (of_whole_process) return;
    struct perf_event_attr switches = {
        .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY,
        .context_switch = true, .sample_id_all = true, .sample_type = PERF_SAMPLE_TIME,
        .use_clockid = true, .clockid = CLOCK_MONOTONIC,
        .exclude_kernel = true, .exclude_hv = true,
    };
    int descriptor = open_event(switches, -1, -1);
    if (descriptor < 0) return;
    // The mapping keeps the event alive. Since it is read-only, new records overwrite old ones.
    void *page = mmap(NULL, 2 * getpagesize(), PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (page == MAP_FAILED) return;
    cpu->page = page;
    // The clock needs one context switch to start from, so sleep until perf has recorded one.
    for (int nap = 0; nap < MAX_NAPS && !cpu->page->data_head; nap++) usleep(1 + nap);
    if (!cpu->page->data_head) close_cpu_clock(cpu);
}

void close_cpu_clock(CpuClock *cpu) {
    if (cpu->page) munmap((void *)cpu->page, 2 * getpagesize());
    cpu->page = NULL;
}

// Updates the offset between wall and CPU time after context switches. perf's page has the thread's
// CPU time when it last got a core, and the ring buffer has the wall time of that moment.
static void follow_switches(CpuClock *cpu, int64_t *now_ns) {
    const volatile struct perf_event_mmap_page *page = cpu->page;
    while (cpu->switches != (int64_t)page->data_head) {
        cpu->switches = page->data_head;
        size_t last = page->data_offset + (cpu->switches - sizeof(Switch)) % page->data_size;
        const volatile Switch *arrival = (const volatile Switch *)((const char *)page + last);
        cpu->off_core_ns = arrival->time_ns - page->time_enabled;
        *now_ns = wall_ns();
    }
}

// Returns whether the thread may have been switched out since the last call. Unlike reading the CPU
// clock, getrusage does not make the kernel check the thread's time slice.
static bool may_have_switched(CpuClock *cpu) {
    struct rusage usage;
    if (cpu->clock != CLOCK_THREAD_CPUTIME_ID || getrusage(RUSAGE_THREAD, &usage)) return true;
    int64_t earlier_switches = cpu->switches;
    cpu->switches = usage.ru_nvcsw + usage.ru_nivcsw;
    return cpu->switches != earlier_switches;
}

int64_t cpu_ns_at(CpuClock *cpu, int64_t *now_ns) {
    if (LIKELY(cpu->page)) {
        follow_switches(cpu, now_ns);
    } else if (*now_ns - cpu->checked_at_ns > TRUSTED_NS) {
        if (may_have_switched(cpu)) {
            int64_t cpu_ns = clock_ns(cpu->clock);
            *now_ns = wall_ns();
            cpu->off_core_ns = *now_ns - cpu_ns;
        }
        cpu->checked_at_ns = *now_ns;
    }
    return *now_ns - cpu->off_core_ns;
}

Counters counters_of(Reader read, int handle, int events) {
    bool is_perf_group = events && read == solvemeter_read_perf_group && is_perf_event(handle);
    return (Counters){read, handle, events, is_perf_group};
}

void read_counters(Counters *counters, Counted *counted, int64_t now_ns) {
    if (counters->is_perf_group && now_ns - counters->checked_at_ns > HANDLE_TRUSTED_NS) {
        counters->checked_at_ns = now_ns;
        if (!is_perf_event(counters->handle)) *counters = (Counters){0};
    }
    counted->values[counters->events] = 0;
    counted->is_known = counters->events && counters->read(counters->handle, counted->values) == 0;
}

int solvemeter_read_perf_group(int descriptor, long long *values) {
    struct {
        uint64_t events, enabled_ns, running_ns, values[MAX_EVENTS];
    } group;
    // The C library's read is slower than a raw system call, since it is a cancellation point.
    if (syscall(SYS_read, descriptor, &group, sizeof group) < 3 * (long)sizeof(uint64_t)) return -1;
    memcpy(values, group.values, group.events * sizeof *values);
    values[group.events] = group.enabled_ns - group.running_ns;
    return 0;
}

// Restarts a group, and returns whether it counts. A pinned group for which the CPU has too few
// counters stops, and reads as empty.
static bool restarts(int leader) {
    long long values[MAX_EVENTS + 1];
    ioctl(leader, PERF_EVENT_IOC_DISABLE, 0);
    ioctl(leader, PERF_EVENT_IOC_ENABLE, 0);
    return solvemeter_read_perf_group(leader, values) == 0;
}

static int add_to_group(Event event, int leader) {
    struct perf_event_attr counter = {
        .type = event.type, .config = event.config, .pinned = leader < 0,
        .read_format =
            PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING,
        .exclude_kernel = true, .exclude_hv = true,
    };
    int opened = open_event(counter, -1, leader);
    if (opened < 0) return opened;
    int descriptor = move_aside(opened);
    if (descriptor < 0) return close(opened), -EMFILE;
    if (restarts(leader < 0 ? descriptor : leader)) return descriptor;
    close(descriptor);
    if (leader >= 0) restarts(leader);
    return -ENOSPC;
}

int solvemeter_open_perf_group(const Event *events, int count, int *descriptors) {
    int leader = -1;
    for (int event = 0; event < count; event++) {
        descriptors[event] = add_to_group(events[event], leader);
        if (leader < 0 && descriptors[event] >= 0) leader = descriptors[event];
    }
    return leader;
}

void solvemeter_close_perf_group(const int *descriptors, int count) {
    while (count--)
        if (descriptors[count] >= 0 && is_perf_event(descriptors[count])) close(descriptors[count]);
}

int solvemeter_open_cpu_event(uint32_t type, uint64_t config, int cpu) {
    return open_event((struct perf_event_attr){.type = type, .config = config}, cpu, -1);
}
