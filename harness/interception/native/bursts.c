#include "bursts.h"

#include <errno.h>
#include <pthread.h>

#include "definitions.h"
#include "polls.h"

// After a call shorter than this, the counters are not read a second time, since that would take
// several times as long as the call. The call's counts then go to the next burst.
enum { SHORT_CALL_NS = 250 };
// Until the other threads have run this long during calls, those counts go to the next burst. So
// the helper threads of MPI, which rarely wake, get no log.
enum { NEGLIGIBLE_OVERLAP_NS = 1000000 };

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
// Returns whether they are known. They are not if `start` is NULL.
static bool store_counts(const Thread *thread, const Sums *start, const Sums *end, Row *row) {
    int events = thread->counters.events, column = 0;
    bool is_known = events && start && end->values[events] == start->values[events];
    if (is_known) {
        for (; column < events; column++)
            row->counts[column] = end->values[column] - start->values[column];
        if (end->cpu_ns != UNKNOWN) row->counts[column++] = end->cpu_ns - start->cpu_ns;
    }
    while (column < thread->log.head->events) row->counts[column++] = UNKNOWN;
    return is_known;
}

// Records what the other threads counted from the end of the thread's previous burst to the reading
// `until`, at `until_ns`. `next` is the row of the burst that begins there, or NULL if it has no
// counts.
static void record_overlap(Thread *thread, const Counted *until, int64_t until_ns, Row *next) {
    Overlap *overlap = &thread->overlap;
    int64_t cpu_ns = until->others.cpu_ns - overlap->counts.cpu_ns;
    if (!overlap->is_known || !cpu_ns) return;
    overlap->total_ns += cpu_ns;
    int events = thread->counters.events;
    if (next && overlap->total_ns < NEGLIGIBLE_OVERLAP_NS) {
        for (int column = 0; column < events; column++)
            next->counts[column] += until->others.values[column] - overlap->counts.values[column];
        next->counts[events] += cpu_ns;
        return;
    }
    Log *log = log_of_other_threads();
    if (!log) return;
    int64_t interval_ns = until_ns - overlap->since_ns;
    Row *row = next_row(log);
    *row = (Row){
        .start_ns = overlap->since_ns, .cpu_ns = cpu_ns,
        .end_ns = overlap->since_ns + (cpu_ns < interval_ns ? cpu_ns : interval_ns),
        .step = overlap->step, .part = overlap->part, .site = NO_SITE,
        .call = until->is_mixed ? CODE_ALL_THREADS : CODE_OTHER_THREADS,
    };
    store_counts(thread, &overlap->counts, &until->others, row);
    keep_row(log, row->end_ns);
}

// Gives the burst in `row` its counts, up to the reading `end`, and starts the next from there.
static void count_burst(Thread *thread, const Counted *end, Row *row) {
    Counted *start = &thread->start_counts;
    const Sums *first = start->is_known && end->is_known ? &start->all : NULL;
    bool is_counted = store_counts(thread, first, &end->all, row);
    int events = thread->counters.events;
    if (is_counted) record_overlap(thread, start, row->start_ns, row);
    else if (end->is_known) record_overlap(thread, end, row->end_ns, NULL);

    Overlap *overlap = &thread->overlap;
    if (!(overlap->is_known = start->is_known = end->is_known)) return;
    overlap->since_ns = row->end_ns, overlap->step = row->step, overlap->part = row->part;
    copy_sums(&overlap->counts, &end->others, events);
    copy_sums(&start->others, &end->others, events), copy_sums(&start->all, &end->all, events);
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
        .step = thread->step, .part = thread->part, .site = site_of(thread->caller),
        .call = call, .calls = 1, .call_ns = UNKNOWN, .call_bytes = UNKNOWN,
    };
    count_burst(thread, &end, row);
    keep_row(&thread->log, now_ns);
}

void enter_call(Thread *thread, int call, Caller caller) {
    thread->is_in_call = true, thread->caller = caller;
    end_burst(thread, call, wall_ns());
}

void leave_call(Thread *thread, int64_t bytes) {
    Row *row = thread->row;
    row->call_bytes = bytes;
    begin_burst(thread);
    row->call_ns = thread->start_ns - row->end_ns;
    thread->is_in_call = false;
}

static void find_stack(Thread *thread) {
    int earlier_errno = errno;
    pthread_attr_t attributes;
    void *start = NULL;
    size_t bytes = 1;  // If the stack is unknown, no frame lies in it.
    if (!pthread_getattr_np(pthread_self(), &attributes))
        pthread_attr_getstack(&attributes, &start, &bytes), pthread_attr_destroy(&attributes);
    thread->stack_start = (uintptr_t)start, thread->stack_end = thread->stack_start + bytes;
    errno = earlier_errno;
}

static bool is_on_stack(Thread *thread, void *const *frame) {
    if (!thread->stack_end) find_stack(thread);
    return thread->stack_start <= (uintptr_t)frame && (uintptr_t)frame < thread->stack_end;
}

// A call is still in progress only if the new one is deeper in the stack, and its own return
// address is intact. A frame on another stack, such as a coroutine's, says nothing about that.
static bool is_abandoned(Thread *thread, void *const *frame) {
    void *const *earlier = thread->frame;
    if (!earlier || !is_on_stack(thread, earlier) || !is_on_stack(thread, frame)) return false;
#if defined(__x86_64__) || defined(__aarch64__)
    if (earlier[1] != thread->return_word) return true;
#endif
    return frame >= earlier;
}

bool end_abandoned_call(Thread *thread, void *const *frame) {
    if (!is_abandoned(thread, frame)) return false;
    thread->is_in_call = false;
    if (thread->recording != recording) return true;
    // Nothing says when the call was left, so the time since it began is defined as being in doubt.
    bool has_row = !thread->wait.is_open;
    define("abandoned", "%ld", wall_ns() - (has_row ? thread->row->end_ns : thread->start_ns));
    if (has_row) leave_call(thread, UNKNOWN);
    return true;
}
