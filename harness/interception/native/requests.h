// Requests whose bytes are not known when they are made.
//
// A receive may get less than its buffer holds, so its row is corrected when it completes. The
// bytes of a persistent request count each time that it starts.
#pragma once
#include <string.h>

#include "threads.h"

// Each returns the bytes of the call that is ending. `request` points to a handle.
int64_t posted(Thread *thread, Word request, int source);
int64_t exchanged(int64_t sent_bytes, int64_t room_bytes);
int64_t posted_read(Thread *thread, Word request);
int64_t persistent(Word request, int64_t bytes);
int64_t persistent_receive(Word request);
int64_t started(Thread *thread, int length, Word requests);

void forget(Word request);
void forget_all(void);
// After a watched call. `indices` is NULL if the first `done` of its requests are meant.
void complete(Thread *thread, int done, const int *indices);
// After one that failed, which leaves the bytes unknown.
void forget_freed(Thread *thread);

INTERNAL int64_t latest_serial;
Word watch_any_number(Watch *watch, Word statuses);

static inline Word with_statuses(Watch *watch, Word statuses) {
    Word own = (Word)watch->own_statuses;
    return watch->statuses = statuses == mpi.status_ignore ? own : statuses;
}

// MPI overwrites the handle of a request that it completes. Returns the statuses to give it.
static inline Word watch_requests(Thread *thread, int length, Word requests, Word statuses) {
    Watch *watch = &thread->watch;
    size_t bytes = watch->bytes = length * mpi.handle_bytes;
    watch->requests = requests, watch->serial = latest_serial;
    char *handles = watch->handles;
    if (!LIKELY(requests && bytes >= 8 && bytes <= 16 && handles))
        return watch_any_number(watch, statuses);
    // A call of memcpy would take as long as all else that a poll adds.
    memcpy(handles, (char *)requests, 8);
    memcpy(handles + bytes - 8, (char *)requests + bytes - 8, 8);
    return with_statuses(watch, statuses);
}
