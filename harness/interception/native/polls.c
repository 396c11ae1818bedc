#include "polls.h"

#include <sys/resource.h>

enum {
    CLOSE_NS = 500,             // the longest gap within a wait, and a batch's time for each poll
    FINDING_NS = 10000,         // the extra time allowed for a successful poll that ends a batch
    SWITCHING_NS = 50000,       // the CPU time that it costs to lose the core and get it back
    BATCH_POLLS = 127,          // A prime, so that the timed gap takes every place in a loop.
    FIRST_SPIN_POLLS = 256,     // consecutive timed polls before a thread's first batch
    LATER_SPIN_POLLS = 2,       // the same, in each of its later waits
    DOUBTFUL_ONE_PART_IN = 200,  // Batches pause while doubtful time exceeds 1/200 of the run.
    LOGGED_EVERY_NS = 10000000,  // A long wait is logged this often, in case of a kill.
    MAX_CALLS_IN_ROW = 1 << 30,
};

// Logs polls. The work between them, if any, becomes a burst that comes before them all.
static void log_polls(Thread *thread, int call, int64_t polls, int64_t polling_ns, Work work) {
    Row *row = thread->row;
    if (row->call == call && row->calls < MAX_CALLS_IN_ROW && !work.ns) {
        row->calls += polls, row->call_ns += polling_ns;
        return;
    }
    int64_t start_ns = row->end_ns + row->call_ns;
    int32_t site = row->site;
    row = thread->row = next_row(&thread->log);
    *row = (Row){
        .start_ns = start_ns, .end_ns = start_ns + work.ns, .cpu_ns = work.cpu_ns,
        .step = thread->step, .part = thread->part,
        .call = call, .calls = polls, .call_ns = polling_ns, .site = site,
    };
    for (int column = 0; column < thread->log.head->events; column++) row->counts[column] = UNKNOWN;
    keep_row(&thread->log, start_ns);
}

// Logs the polls that are not logged yet. If the thread polled with several functions, the time is
// divided among them by their numbers of calls.
static void log_wait(Thread *thread) {
    Wait *wait = &thread->wait;
    int64_t polls = 0, waited_ns = thread->start_ns - wait->unlogged_since_ns;
    for (int call = 0; call < POLL_CODES; call++) polls += wait->unlogged[call];
    Work work = take_work(&wait->gaps, waited_ns);
    waited_ns -= work.ns;
    for (int call = thread->row->call; polls; call = (call + 1) % POLL_CODES) {
        if (!wait->unlogged[call]) continue;
        int64_t share_ns = waited_ns * wait->unlogged[call] / polls;
        log_polls(thread, call, wait->unlogged[call], share_ns, work);
        polls -= wait->unlogged[call], waited_ns -= share_ns, wait->unlogged[call] = 0;
        work = (Work){0};
    }
    wait->unlogged_since_ns = thread->start_ns;
}

// Returns whether the thread may have slept since this function was last called.
static bool has_slept(Wait *wait) {
    struct rusage usage;
    int64_t sleeps = wait->sleeps;
    wait->sleeps = getrusage(RUSAGE_THREAD, &usage) ? -1 : usage.ru_nvcsw;
    return sleeps != wait->sleeps;
}

// Extends the wait up to now if its last batch or gap was slow only because the thread was
// preempted, and returns whether it was. A thread that lost its core without going to sleep has
// computed nothing meanwhile.
static bool skip_preemption(Thread *thread, int64_t now_ns, int64_t allowance_ns) {
    if (!thread->wait.has_spun || (!allowance_ns && now_ns - thread->start_ns < SWITCHING_NS))
        return false;
    int64_t cpu_ns = cpu_ns_at(&thread->cpu, &now_ns) - thread->start_cpu_ns;
    int64_t off_core_ns = now_ns - thread->start_ns - cpu_ns;
    if (off_core_ns <= cpu_ns || has_slept(&thread->wait)) return false;
    if (cpu_ns > allowance_ns + SWITCHING_NS) return false;
    thread->wait.gaps.off_core_ns += off_core_ns;
    thread->start_ns = now_ns, thread->start_cpu_ns += cpu_ns;
    return true;
}

// Ends a batch of polls, and returns whether all of its time was spent waiting.
static bool end_batch(Thread *thread, int64_t now_ns, int64_t allowance_ns) {
    int polls = BATCH_POLLS - thread->wait.unclocked_left;
    int64_t batch_ns = now_ns - thread->start_ns;
    thread->wait.unclocked_left = 0;
    if (polls) thread->start_counts.is_known = false;  // The counts would include the polls.
    allowance_ns += polls * CLOSE_NS;
    if (batch_ns <= allowance_ns) {
        thread->start_cpu_ns += batch_ns, thread->start_ns = now_ns;
    } else if (!allowance_ns || !skip_preemption(thread, now_ns, allowance_ns)) {
        if (allowance_ns) thread->log.head->doubtful_ns += batch_ns;
        return false;
    }
    count_gaps(&thread->wait.gaps, polls + !!allowance_ns);
    return true;
}

void close_wait(Thread *thread, int64_t now_ns) {
    if (!thread->wait.is_open) return;
    if (thread->wait.unclocked_left) end_batch(thread, now_ns, 0);
    log_wait(thread);
    thread->wait.is_open = false;
}

static void end_gap(Thread *thread, int64_t gap_ns) {
    size_t requests = thread->watch.bytes / mpi.handle_bytes;
    time_gap(&thread->wait.gaps, gap_ns, thread->caller.address, requests);
}

void enter_poll(Thread *thread, int call, Caller caller) {
    finish_instructions();
    int64_t now_ns = wall_ns();
    Wait *wait = &thread->wait;
    thread->is_in_call = true, thread->caller = caller;
    if (wait->unclocked_left) return end_gap(thread, now_ns - wait->gaps.began_ns);
    int64_t gap_ns = now_ns - thread->start_ns;
    wait->continues = wait->is_open && (gap_ns < CLOSE_NS || skip_preemption(thread, now_ns, 0));
    if (!wait->continues) return end_burst(thread, call, now_ns);
    end_gap(thread, gap_ns);
    count_gaps(&wait->gaps, 1);
}

static bool may_begin_batch(Thread *thread) {
    Wait *wait = &thread->wait;
    if (++wait->clocked == FIRST_SPIN_POLLS) wait->has_spun = true, has_slept(wait);
    int64_t most_doubtful_ns = (thread->start_ns - thread->joined_ns) / DOUBTFUL_ONE_PART_IN;
    return thread->recording == recording && wait->has_spun &&
           wait->clocked >= LATER_SPIN_POLLS &&
           thread->log.head->doubtful_ns <= most_doubtful_ns;
}

void leave_poll(Thread *thread, int call, bool has_found) {
    Wait *wait = &thread->wait;
    bool was_batch = wait->unclocked_left;
    if (was_batch) {
        int64_t now_ns = wall_ns();
        wait->continues = end_batch(thread, now_ns, has_found ? FINDING_NS : CLOSE_NS);
        if (!wait->continues) end_burst(thread, call, now_ns);
    }
    if (!wait->continues) {
        leave_call(thread, 0);
        wait->is_open = !has_found, wait->clocked = 0, wait->unlogged_since_ns = thread->start_ns;
        return;
    }
    wait->unlogged[call]++;
    if (has_found || !was_batch) begin_burst(thread);
    if (has_found || thread->start_ns - wait->unlogged_since_ns > LOGGED_EVERY_NS) log_wait(thread);
    wait->is_open = !has_found;
    if (!has_found && may_begin_batch(thread)) wait->unclocked_left = BATCH_POLLS;
    thread->is_in_call = false, finish_instructions();
}
