#include "transfers.h"

Transfer sending(Word comm, int peer, int tag, int64_t count, Word type, int flags) {
    if (peer == mpi.proc_null) return (Transfer){.kind = NO_TRANSFER};
    return (Transfer){
        .kind = SEND, .context = context_of_communicator(comm), .peer = peer, .tag = tag,
        .bytes = data(count, type), .flags = flags | packing(count, type),
    };
}

Transfer receiving(Word comm, int peer, int tag, int64_t count, Word type) {
    if (peer == mpi.proc_null) return (Transfer){.kind = NO_TRANSFER};
    return (Transfer){
        .kind = RECEIVE, .context = context_of_communicator(comm), .peer = peer, .tag = tag,
        .flags = packing(count, type),
    };
}

Transfer collective(int context, int call, int root, int64_t bytes, int flags) {
    return (Transfer){
        .kind = context == NO_CONTEXT ? NO_TRANSFER : COLLECTIVE, .context = context, .peer = root,
        .tag = call, .bytes = bytes, .own_bytes = UNKNOWN, .flags = flags,
    };
}

Transfer arrived(Transfer receive, Word status) {
    const int *envelope = (const int *)status + mpi.source_in_status;
    receive.peer = envelope[0], receive.tag = envelope[1], receive.bytes = received(status);
    return receive;
}

Transfer of_size(Transfer receive, int64_t bytes) {
    receive.bytes = receive.kind == RECEIVE ? bytes : 0, receive.flags |= HAS_NO_STATUS;
    return receive;
}

void log_transfer(Thread *thread, Transfer *transfer, int stages) {
    static int64_t serials;
    if (transfer->kind < SEND || thread->log.head->is_cut_short) return;
    if (stages & STARTS) transfer->serial = __atomic_fetch_add(&serials, 1, __ATOMIC_RELAXED);
    Transfer *row = next_row(&thread->transfers);
    *row = *transfer;
    row->burst = thread->log.head->rows - 1, row->flags |= stages;
    keep_row(&thread->transfers, thread->start_ns);
}

int64_t blocking(Thread *thread, Transfer transfer) {
    log_transfer(thread, &transfer, STARTS | FINISHES);
    return transfer.bytes;
}
