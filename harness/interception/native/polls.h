// Recording polls, such as MPI_Test, cheaply.
//
// Polls that find nothing and follow each other closely are recorded as one wait: they share a row.
// The time between them counts as computation only as far as gaps.h estimates it to be work.
//
// Reading the clock twice takes longer than such a poll. So a thread that spins reads it only at
// the end of a batch. If a batch then turns out slow, its time counts as computation, though a
// poll may have taken it. This "doubtful" time is added up, and batching pauses while it is high.
#pragma once
#include "bursts.h"

void enter_poll(Thread *thread, int call, Caller caller);
void leave_poll(Thread *thread, int call, bool has_found);
// Ends the thread's wait, if it is in one, and logs its remaining polls. The next burst may already
// have begun before `now_ns`.
void close_wait(Thread *thread, int64_t now_ns);

// Enters a poll without reading the clock, and returns true. Returns false instead if the thread is
// not in a batch, or if this poll could be the batch's last.
static inline bool enters_batch(Thread *thread, void *const *frame) {
    if (!LIKELY(thread && thread->wait.unclocked_left > 1 && !thread->is_in_call)) return false;
    remember_frame(thread, frame);
    return thread->is_in_call = true;
}

// Leaves a poll that `enters_batch` entered, and that found nothing.
static inline void leave_batch(Thread *thread, int call) {
    thread->wait.unlogged[call]++, thread->is_in_call = false;
    // The gap before the batch's last poll is timed.
    if (LIKELY(--thread->wait.unclocked_left > 1)) return;
    thread->wait.gaps.began_ns = wall_ns(), finish_instructions();
}
