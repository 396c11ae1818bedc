// Tracking the requests whose bytes are not known when they are created.
//
// A receive may get less than its buffer holds, so its row is corrected when it completes. The
// bytes of a persistent request count each time that it is started.
#pragma once
#include <string.h>

#include "threads.h"

// Each of these returns the bytes to log for the call that is ending; calls.py shows which call
// uses which. `request` points to a handle.
int64_t posted(Thread *thread, Word request, int source);
int64_t exchanged(int64_t sent_bytes, int64_t room_bytes);
int64_t posted_read(Thread *thread, Word request);
int64_t persistent(Word request, int64_t bytes);
int64_t persistent_receive(Word request);
int64_t started(Thread *thread, int length, Word requests);

void forget(Word request);
void forget_all(void);
// Adds the bytes of the receives that a wait or a test has completed to their rows. `indices` is
// NULL if the first `done` of its requests are meant.
void complete(Thread *thread, int done, const int *indices);
// Forgets the requests that a failed wait or test has freed. Their bytes stay unknown.
void forget_freed(Thread *thread);

INTERNAL int64_t latest_serial;
Word watch_any_number(Watch *watch, Word statuses);

static inline Word with_statuses(Watch *watch, Word statuses) {
    Word own = (Word)watch->own_statuses;
    return watch->statuses = statuses == mpi.status_ignore ? own : statuses;
}

// Copies the requests' handles before a wait or a test, since MPI overwrites those that it
// completes. Returns the statuses to pass to MPI, which are the thread's own if the program ignores
// them.
static inline Word watch_requests(Thread *thread, int length, Word requests, Word statuses) {
    Watch *watch = &thread->watch;
    size_t bytes = watch->bytes = length * mpi.handle_bytes;
    watch->requests = requests, watch->serial = latest_serial;
    char *handles = watch->handles;
    if (!LIKELY(requests && bytes >= 8 && bytes <= 16 && handles))
        return watch_any_number(watch, statuses);
    // Two fixed-size copies are inlined. A real call of memcpy would double the overhead of a poll.
    memcpy(handles, (char *)requests, 8);
    memcpy(handles + bytes - 8, (char *)requests + bytes - 8, 8);
    return with_statuses(watch, statuses);
}
