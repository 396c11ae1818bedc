#include "bursts.h"

#include "polls.h"

// After a call shorter than this, the counters are not read a second time, since that would take
// several times as long as the call. The call's counts then go to the next burst.
enum { SHORT_CALL_NS = 250 };

void begin_burst(Thread *thread) {
    int64_t now_ns = wall_ns();
    if (thread->counters.events && now_ns - thread->counted_at_ns > SHORT_CALL_NS) {
        read_counters(&thread->counters, &thread->start_counts, now_ns);
        now_ns = wall_ns();
    }
    thread->start_cpu_ns = cpu_ns_at(&thread->cpu, &now_ns);
    thread->start_ns = now_ns;
}

static int64_t cpu_ns_of_burst(Thread *thread, int64_t *now_ns) {
    int64_t cpu_ns = cpu_ns_at(&thread->cpu, now_ns) - thread->start_cpu_ns;
    bool is_of_thread = thread->cpu.clock == CLOCK_THREAD_CPUTIME_ID;
    if (is_of_thread && cpu_ns > *now_ns - thread->start_ns) return *now_ns - thread->start_ns;
    return cpu_ns < 0 ? 0 : cpu_ns;
}

// Stores the counters' increments in the row, and after them the CPU time of the counted threads.
static void store_counts(const Thread *thread, const Counted *end, Row *row) {
    const Counted *start = &thread->start_counts;
    int events = thread->counters.events, column = 0;
    bool is_known = events && start->is_known && end->is_known;
    if (is_known && end->values[events] == start->values[events]) {
        for (; column < events; column++)
            row->counts[column] = end->values[column] - start->values[column];
        if (end->cpu_ns != UNKNOWN) row->counts[column++] = end->cpu_ns - start->cpu_ns;
    }
    while (column < thread->log.head->events) row->counts[column++] = UNKNOWN;
}

void end_burst(Thread *thread, int call, int64_t now_ns) {
    if (thread->wait.is_open) close_wait(thread, now_ns);
    int64_t cpu_ns = cpu_ns_of_burst(thread, &now_ns);
    Counted end;
    read_counters(&thread->counters, &end, now_ns);
    if (thread->counters.events) thread->counted_at_ns = wall_ns();
    Row *row = thread->row = next_row(&thread->log);
    *row = (Row){
        .start_ns = thread->start_ns, .end_ns = now_ns, .cpu_ns = cpu_ns,
        .step = thread->step, .part = thread->part,
        .call = call, .calls = 1, .call_ns = UNKNOWN, .call_bytes = UNKNOWN,
    };
    store_counts(thread, &end, row);
    keep_row(&thread->log);
    thread->start_counts.is_known = end.is_known, thread->start_counts.cpu_ns = end.cpu_ns;
    for (int value = 0; value <= thread->counters.events; value++)
        thread->start_counts.values[value] = end.values[value];
}

void enter_call(Thread *thread, int call) {
    thread->is_in_call = true;
    end_burst(thread, call, wall_ns());
}

void leave_call(Thread *thread, int64_t bytes) {
    Row *row = thread->row;
    row->call_bytes = bytes;
    begin_burst(thread);
    row->call_ns = thread->start_ns - row->end_ns;
    thread->is_in_call = false;
}
