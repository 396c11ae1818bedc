// Following nonblocking transfers from the call that starts them to the call that completes them.
//
// A receive may get less than its buffer holds, so the row of its burst is corrected when it
// completes. The bytes of a persistent request count each time that it is started.
#pragma once
#include <string.h>

#include "transfers.h"

// Each of these returns the bytes to log for the call that is ending; calls.py shows which call
// uses which. `request` points to a handle.
int64_t nonblocking(Thread *thread, Word request, Transfer transfer);
int64_t exchanged(Thread *thread, Word request, Transfer send, Transfer receive, int64_t room);
int64_t persistent(Word request, Transfer transfer);
int64_t started(Thread *thread, int length, Word requests);

// Starts the receive of a message that MPI_Mprobe or MPI_Improbe has matched, and returns 0.
// `matched` points to the message's handle.
int64_t probed(Thread *thread, Word matched, Word comm, Word status);
// Returns that receive, before MPI_Mrecv or MPI_Imrecv invalidates the handle.
Transfer take_probed(Word matched);
// These continue the receive for MPI_Mrecv and for MPI_Imrecv, and return the bytes to log.
int64_t finish_probed(Thread *thread, Transfer receive, Word status);
int64_t post_probed(Thread *thread, Word request, Transfer receive);

void forget(Word request);
void forget_all(void);
// Finishes the transfers that a wait or a test has completed. `indices` is NULL if the first `done`
// of its requests are meant.
void complete(Thread *thread, int done, const int *indices);
// Forgets the requests that a failed wait or test has freed. Their bytes stay unknown.
void forget_freed(Thread *thread);

INTERNAL bool has_cancelled;  // whether the program has ever called MPI_Cancel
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
