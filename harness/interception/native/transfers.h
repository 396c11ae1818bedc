// Logging a thread's transfers: its sends, its receives and its shares in collective operations.
//
// One MPI_Waitall may complete many transfers, so they have a log beside that of the bursts. A
// blocking transfer takes one row. A nonblocking one takes a row when it starts and another when it
// finishes, both with the same serial number. assembly/transfers.py reads the log.
#pragma once
#include "contexts.h"
#include "sizes.h"
#include "threads.h"

// Nothing is logged for the first two kinds.
enum { NO_TRANSFER, FILE_READ, SEND, RECEIVE, COLLECTIVE };
enum {
    STARTS = 1, FINISHES = 2,
    IS_SYNCHRONOUS = 4,  // The send cannot finish before its receive has started.
    IS_PACKED = 8,       // The data has gaps, so MPI packs or unpacks it.
    IS_CANCELLED = 16,
    HAS_NO_STATUS = 32,  // The receive is described by its arguments alone.
};

typedef struct {
    int64_t serial;  // This numbers the process's transfers in the order in which they started.
    int64_t burst;   // the row of the call in the thread's log of bursts
    int64_t bytes;
    int64_t own_bytes;  // the part that a collective operation leaves on this rank, or UNKNOWN
    int32_t context;
    int32_t peer;  // a rank in the context, which for a collective operation is its root
    int32_t tag;   // For a collective operation, this is the code of its MPI function.
    int16_t kind, flags;
} Transfer;

// The `peer` of a collective operation that has no root, or whose root is this process.
enum { NO_ROOT = -1, OWN_ROOT = -2 };

// Each of these describes a transfer by the arguments of a call that has succeeded.
Transfer sending(Word comm, int peer, int tag, int64_t count, Word type, int flags);
Transfer receiving(Word comm, int peer, int tag, int64_t count, Word type);
Transfer collective(int context, int call, int root, int64_t bytes, int flags);

static inline Transfer keeping(Transfer share, int64_t own_bytes) {
    return share.own_bytes = own_bytes, share;
}

// Returns a receive with the source, tag and size of the message that it got.
Transfer arrived(Transfer receive, Word status);
// Returns a receive of known size, whose status will not be read.
Transfer of_size(Transfer receive, int64_t bytes);
// Logs the start or the finish of a transfer, or both, with the thread's latest call. A start gives
// the transfer its serial number.
void log_transfer(Thread *thread, Transfer *transfer, int stages);
// Logs a transfer that has started and finished within the thread's call, and returns its bytes.
int64_t blocking(Thread *thread, Transfer transfer);

static inline int packing(int64_t count, Word type) {
    return needs_packing(count, type) ? IS_PACKED : 0;
}

// Returns the `peer` for a collective operation's root, which may be MPI_ROOT or MPI_PROC_NULL.
static inline int rooted(int root) {
    return root >= 0 ? root : root == mpi.root ? OWN_ROOT : NO_ROOT;
}
