// Polls that find nothing, and follow each other closely, are one wait: the time between them is
// not computation, and they share a row.
//
// Reading the clock twice takes longer than such a poll. So a thread that spins reads it only once
// for a batch of them. If a batch then turns out slow, its time counts as computation, though a
// poll may have taken it. Such doubtful time is added up, and batches pause while it is too much.
#pragma once
#include "bursts.h"

void enter_poll(Thread *thread, int call);
void leave_poll(Thread *thread, int call, bool has_found);
// Logs the polls that are not yet logged. The burst that follows them may have lasted until now.
void close_wait(Thread *thread, int64_t now_ns);

// Enters the poll, unless it could be the last of a batch, or is in none.
static inline bool enters_batch(Thread *thread) {
    if (!LIKELY(thread && thread->wait.unclocked_left > 1 && !thread->is_in_call)) return false;
    return thread->is_in_call = true;
}

// After such a poll has found nothing.
static inline void leave_batch(Thread *thread, int call) {
    thread->wait.unclocked_left--, thread->wait.unlogged[call]++;
    thread->is_in_call = false;
}
