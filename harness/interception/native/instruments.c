#include "instruments.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    TRUSTED_NS = 10000,  // Without perf, a CPU time may be off by this much.
    MAX_NAPS = 20,
};

// The record that perf appends to its ring buffer at a context switch.
typedef struct {
    struct perf_event_header header;
    int64_t time_ns;
} Switch;

int open_event(struct perf_event_attr attributes, pid_t thread, int cpu, int leader) {
    attributes.size = sizeof attributes;
    int descriptor =
        syscall(SYS_perf_event_open, &attributes, thread, cpu, leader, PERF_FLAG_FD_CLOEXEC);
    return descriptor < 0 ? -errno : descriptor;
}

const volatile Ring *open_ring(struct perf_event_attr attributes, pid_t thread) {
    int descriptor = open_event(attributes, thread, -1, -1);
    if (descriptor < 0) return NULL;
    // The mapping keeps the event alive. Since it is read-only, new records overwrite old ones.
    void *ring = mmap(NULL, 2 * getpagesize(), PROT_READ, MAP_SHARED, descriptor, 0);
    close(descriptor);
    return ring == MAP_FAILED ? NULL : ring;
}

void close_ring(const volatile Ring *ring) {
    if (ring) munmap((void *)ring, 2 * getpagesize());
}

void open_cpu_clock(CpuClock *cpu, bool of_whole_process) {
    *cpu = (CpuClock){of_whole_process ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_THREAD_CPUTIME_ID};
    cpu->switches = UNKNOWN;
    if (of_whole_process) return;
    struct perf_event_attr switches = DUMMY_EVENT(
        .context_switch = true, .sample_id_all = true, .sample_type = PERF_SAMPLE_TIME,
        .use_clockid = true, .clockid = CLOCK_MONOTONIC);
    if (!(cpu->page = open_ring(switches, 0))) return;
    // The clock needs one context switch to start from, so sleep until perf has recorded one.
    for (int nap = 0; nap < MAX_NAPS && !cpu->page->data_head; nap++) usleep(1 + nap);
    if (!cpu->page->data_head) close_cpu_clock(cpu);
}

void close_cpu_clock(CpuClock *cpu) {
    close_ring(cpu->page);
    cpu->page = NULL;
}

// Updates the offset between wall and CPU time after context switches. perf's page has the thread's
// CPU time when it last got a core, and the ring buffer has the wall time of that moment.
static void follow_switches(CpuClock *cpu, int64_t *now_ns) {
    const volatile Ring *page = cpu->page;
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

int solvemeter_open_cpu_event(uint32_t type, uint64_t config, int cpu) {
    return open_event((struct perf_event_attr){.type = type, .config = config}, -1, cpu, -1);
}
