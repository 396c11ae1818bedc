#include "requests.h"

#include <pthread.h>
#include <stdlib.h>

#include "sizes.h"

typedef struct Request {
    Word handle;
    bool is_persistent, is_receive, is_of_file;
    int64_t bytes;  // the size of a persistent request, unless it is a receive
    // While a receive is pending, these locate the row that will get its bytes.
    Log *log;
    int64_t row, serial;
    struct Request *next;
} Request;

enum { BUCKETS = 16381 };

int64_t latest_serial;
static int64_t pending_receives;
// A hash table of requests by handle, shared because any thread may complete a request. Older
// requests come first in a bucket, since MPI reuses handles.
static Request *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Returns the link to the first request with that handle, or else the end of its bucket.
static Request **link_to(Word handle) {
    Request **link = &buckets[(uintptr_t)handle % BUCKETS];
    while (*link && (*link)->handle != handle) link = &(*link)->next;
    return link;
}

static Request *add(Request request) {
    Request **link = link_to(request.handle);
    while (*link) link = &(*link)->next;
    if ((*link = malloc(sizeof request))) **link = request;
    return *link;
}

static void discard(Request **link) {
    Request *request = *link;
    if (!request) return;
    pending_receives -= request->log != NULL;
    *link = request->next;
    free(request);
}

static void expect(Request *request, Thread *thread) {
    thread->row->pending_receives++;
    if (!request || thread->log.head->is_cut_short) return;
    pending_receives += request->log == NULL;
    request->log = &thread->log, request->row = thread->log.head->rows - 1;
    request->serial = ++latest_serial;
}

static int64_t post(Thread *thread, Request request) {
    pthread_mutex_lock(&lock);
    expect(add(request), thread);
    pthread_mutex_unlock(&lock);
    return 0;
}

int64_t posted(Thread *thread, Word request, int source) {
    return source == mpi.proc_null ? 0 : post(thread, (Request){handle_at(request, 0)});
}

// MPICH does not fill in the status of an MPI_Isendrecv, so its bytes are known only if it cannot
// receive more than it sends.
int64_t exchanged(int64_t sent_bytes, int64_t room_bytes) {
    return room_bytes <= sent_bytes ? sent_bytes : UNKNOWN;
}

int64_t posted_read(Thread *thread, Word request) {
    return post(thread, (Request){handle_at(request, 0), .is_of_file = true});
}

static int64_t remember(Request request) {
    pthread_mutex_lock(&lock);
    add(request);
    pthread_mutex_unlock(&lock);
    return 0;
}

int64_t persistent(Word request, int64_t bytes) {
    return remember((Request){handle_at(request, 0), .is_persistent = true, .bytes = bytes});
}

int64_t persistent_receive(Word request) {
    return remember((Request){handle_at(request, 0), .is_persistent = true, .is_receive = true});
}

int64_t started(Thread *thread, int length, Word requests) {
    int64_t bytes = 0;
    pthread_mutex_lock(&lock);
    for (int index = 0; index < length; index++) {
        Request *request = *link_to(handle_at(requests, index));
        if (request && request->is_persistent && !request->is_receive)
            bytes += request->bytes;
        else  // The bytes of a request that was made before the recording stay unknown.
            expect(request, thread);
    }
    pthread_mutex_unlock(&lock);
    return bytes;
}

// Returns the bytes that a completed request received. Open MPI leaves the status's cancellation
// flag unset after a file read, and MPICH leaves its count unset after a cancellation.
static int64_t bytes_of(const Request *request, Word status) {
    int is_cancelled = false;
    if (!request->is_of_file) mpi.test_cancelled(status, &is_cancelled);
    return is_cancelled ? 0 : received(status);
}

void complete(Thread *thread, int done, const int *indices) {
    if (!thread->watch.bytes || !pending_receives) return;
    Word statuses = thread->watch.statuses;
    pthread_mutex_lock(&lock);
    for (int place = 0; place < done; place++) {
        Word handle = handle_at((Word)thread->watch.handles, indices ? indices[place] : place);
        Request **link = link_to(handle), *request = *link;
        // Another thread may have been given the same handle since this call freed it.
        if (!request || !request->log || request->serial > thread->watch.serial) continue;
        int64_t bytes = bytes_of(request, statuses + place * mpi.status_bytes);
        add_received_bytes(request->log, request->row, bytes);
        request->log = NULL, pending_receives--;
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
