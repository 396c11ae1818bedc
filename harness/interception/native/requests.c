#include "requests.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct Request {
    Word handle;
    Transfer transfer;
    bool is_persistent, is_active;
    int64_t serial;  // This numbers the requests in the order in which they became active.
    // While the size of a receive is awaited, these locate the row that will get its bytes.
    Log *log;
    int64_t row;
    struct Request *next;
} Request;

enum { BUCKETS = 16381 };

int64_t latest_serial;
bool has_cancelled;
// A hash table of requests by handle, shared because any thread may complete a request. Older
// requests come first in a bucket, since MPI reuses handles.
static Request *buckets[BUCKETS];
static Request *unused;  // a list of discarded entries, which are quicker to get than new ones
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Returns the link to the first request with that handle, or else the end of its bucket.
static Request **link_to(Word handle) {
    Request **link = &buckets[(uintptr_t)handle % BUCKETS];
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

static Request *add(Word handle, Transfer transfer) {
    Request **link = link_to(handle), *request = unused ?: calloc(1, sizeof *request);
    if (!request) return NULL;
    unused = request->next;
    *request = (Request){handle, transfer};
    while (*link) link = &(*link)->next;
    return *link = request;
}

static void discard(Request **link) {
    Request *request = *link;
    if (request) *link = request->next, request->next = unused, unused = request;
}

// Returns whether a transfer's size is known only from its status.
static bool awaits_status(const Transfer *transfer) {
    bool is_incoming = transfer->kind == RECEIVE || transfer->kind == FILE_READ;
    return is_incoming && !(transfer->flags & HAS_NO_STATUS);
}

// Makes a request active, and returns the bytes that are known of it now. `request` is NULL if it
// was made before the recording, and its bytes then stay unknown.
static int64_t activate(Thread *thread, Request *request) {
    if (request) request->is_active = true, request->serial = ++latest_serial;
    if (request && !awaits_status(&request->transfer)) return request->transfer.bytes;
    thread->row->pending_receives++;
    if (request && !thread->log.head->is_cut_short)
        request->log = &thread->log, request->row = thread->log.head->rows - 1;
    return 0;
}

int64_t nonblocking(Thread *thread, Word request, Transfer transfer) {
    if (transfer.kind == NO_TRANSFER) return transfer.bytes;
    Word handle = handle_at(request, 0);
    pthread_mutex_lock(&lock);
    // MPI libraries give one and the same handle to all sends that are complete at once.
    bool is_complete = !awaits_status(&transfer) && *link_to(handle);
    log_transfer(thread, &transfer, is_complete ? STARTS | FINISHES : STARTS);
    int64_t bytes = is_complete ? transfer.bytes : activate(thread, add(handle, transfer));
    pthread_mutex_unlock(&lock);
    return bytes;
}

// MPICH does not fill in the status of an MPI_Isendrecv. So its source and tag are taken from the
// arguments, and its bytes are known only if it cannot receive more than it sends.
int64_t exchanged(Thread *thread, Word request, Transfer send, Transfer receive, int64_t room) {
    blocking(thread, send), nonblocking(thread, request, of_size(receive, 0));
    return room <= send.bytes ? send.bytes : UNKNOWN;
}

int64_t persistent(Word request, Transfer transfer) {
    pthread_mutex_lock(&lock);
    Request *added = add(handle_at(request, 0), transfer);
    if (added) added->is_persistent = true;
    pthread_mutex_unlock(&lock);
    return 0;
}

int64_t started(Thread *thread, int length, Word requests) {
    int64_t bytes = 0;
    pthread_mutex_lock(&lock);
    for (int index = 0; index < length; index++) {
        Request *request = *link_to(handle_at(requests, index));
        if (request && !request->is_persistent) request = NULL;
        if (request) log_transfer(thread, &request->transfer, STARTS);
        bytes += activate(thread, request);
    }
    pthread_mutex_unlock(&lock);
    return bytes;
}

// Returns the key of a matched message in the table of requests. No request has such a handle.
static Word key_of_message(Word matched) { return ~handle_at(matched, 0); }

int64_t probed(Thread *thread, Word matched, Word comm, Word status) {
    Transfer receive = arrived((Transfer){.kind = RECEIVE}, status);
    if (receive.peer == mpi.proc_null) return 0;
    receive.context = context_of_communicator(comm);
    log_transfer(thread, &receive, STARTS);
    pthread_mutex_lock(&lock);
    add(key_of_message(matched), receive);
    pthread_mutex_unlock(&lock);
    return 0;
}

Transfer take_probed(Word matched) {
    Transfer receive = {.kind = NO_TRANSFER};
    pthread_mutex_lock(&lock);
    Request **link = matched ? link_to(key_of_message(matched)) : NULL;
    if (link && *link) receive = (*link)->transfer, discard(link);
    pthread_mutex_unlock(&lock);
    return receive;
}

int64_t finish_probed(Thread *thread, Transfer receive, Word status) {
    log_transfer(thread, &receive, FINISHES);
    return received(status);
}

int64_t post_probed(Thread *thread, Word request, Transfer receive) {
    if (receive.kind == NO_TRANSFER) return 0;
    pthread_mutex_lock(&lock);
    activate(thread, add(handle_at(request, 0), receive));
    pthread_mutex_unlock(&lock);
    return 0;
}

// Logs the finish of a request's transfer. Open MPI leaves the status's cancellation flag unset
// after a file read, and MPICH leaves its count unset after a cancellation.
static void finish(Thread *thread, Request *request, Word status) {
    Transfer transfer = request->transfer;
    int is_cancelled = false;
    bool is_message = transfer.kind == SEND || transfer.kind == RECEIVE;
    if (has_cancelled && is_message && !(transfer.flags & HAS_NO_STATUS))
        mpi.test_cancelled(status, &is_cancelled);
    if (is_cancelled) transfer.flags |= IS_CANCELLED, transfer.bytes = 0;
    else if (request->log) transfer = arrived(transfer, status);
    if (request->log) add_received_bytes(request->log, request->row, transfer.bytes);
    log_transfer(thread, &transfer, FINISHES);
    request->log = NULL, request->is_active = false;
}

void complete(Thread *thread, int done, const int *indices) {
    if (!thread->watch.bytes) return;
    Word statuses = thread->watch.statuses;
    pthread_mutex_lock(&lock);
    for (int place = 0; place < done; place++) {
        Word handle = handle_at((Word)thread->watch.handles, indices ? indices[place] : place);
        Request **link = link_to(handle), *request = *link;
        // Another thread may have been given the same handle since this call freed it.
        if (!request || !request->is_active || request->serial > thread->watch.serial) continue;
        finish(thread, request, statuses + place * mpi.status_bytes);
        if (!request->is_persistent) discard(link);
    }
    pthread_mutex_unlock(&lock);
}

void forget(Word request) {
    pthread_mutex_lock(&lock);
    if (request) discard(link_to(handle_at(request, 0)));
    pthread_mutex_unlock(&lock);
}

void forget_freed(Thread *thread) {
    pthread_mutex_lock(&lock);
    for (int index = 0; index < (int)(thread->watch.bytes / mpi.handle_bytes); index++) {
        Word handle = handle_at((Word)thread->watch.handles, index);
        if (handle != handle_at(thread->watch.requests, index)) discard(link_to(handle));
    }
    pthread_mutex_unlock(&lock);
}

void forget_all(void) {
    pthread_mutex_lock(&lock);
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        while (buckets[bucket]) discard(&buckets[bucket]);
    pthread_mutex_unlock(&lock);
}

static void make_room(Watch *watch, size_t bytes) {
    free(watch->handles), free(watch->own_statuses);
    watch->own_statuses = calloc(bytes / mpi.handle_bytes, sizeof(Status));
    watch->handles = watch->own_statuses ? malloc(bytes) : NULL;
    watch->room_bytes = watch->handles ? bytes : 0;
}

Word watch_any_number(Watch *watch, Word statuses) {
    bool is_valid = watch->requests && (ssize_t)watch->bytes > 0;
    if (is_valid && watch->bytes > watch->room_bytes) make_room(watch, 2 * watch->bytes + 16);
    if (!is_valid || !watch->handles) return watch->bytes = 0, statuses;
    memcpy(watch->handles, (char *)watch->requests, watch->bytes);
    return with_statuses(watch, statuses);
}
