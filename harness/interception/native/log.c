#include "log.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

// Held while a row could move from a buffer to its file.
static pthread_mutex_t moving = PTHREAD_MUTEX_INITIALIZER;

bool open_log(Log *log, const char *path, int events) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) return false;
    // Without its blocks, a mapped page on a full disk would end the program with SIGBUS.
    Head *head = (errno = posix_fallocate(descriptor, 0, MAPPED_BYTES))
                     ? MAP_FAILED
                     : mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (head == MAP_FAILED) {
        int cause = errno;
        close(descriptor), unlink(path);
        errno = cause;
        return false;
    }
    head->events = events;
    size_t row_bytes = sizeof(Row) + events * sizeof(int64_t);
    *log = (Log){descriptor, head, row_bytes, (MAPPED_BYTES - sizeof *head) / row_bytes};
    return true;
}

void close_log(Log *log) {
    pthread_mutex_lock(&moving);
    if (log->head) munmap(log->head, MAPPED_BYTES), close(log->descriptor);
    log->head = NULL;
    pthread_mutex_unlock(&moving);
}

static Row *buffered_row(const Log *log, int64_t row) {
    return (Row *)(log->head->buffer + (row - log->head->appended_rows) * log->row_bytes);
}

static off_t place_of(const Log *log, int64_t row) { return MAPPED_BYTES + row * log->row_bytes; }

static void append_buffer(Log *log) {
    Head *head = log->head;
    ssize_t bytes = log->buffer_rows * log->row_bytes;
    pthread_mutex_lock(&moving);
    if (pwrite(log->descriptor, head->buffer, bytes, place_of(log, head->appended_rows)) == bytes)
        head->appended_rows = head->rows;
    else
        head->is_cut_short = true;
    pthread_mutex_unlock(&moving);
}

Row *next_row(Log *log) {
    Head *head = log->head;
    if (!head->is_cut_short && head->rows - head->appended_rows == log->buffer_rows)
        append_buffer(log);
    return head->is_cut_short ? (Row *)log->discarded : buffered_row(log, head->rows);
}

void keep_row(Log *log) {
    atomic_signal_fence(memory_order_release);  // A kill must not find it counted and not filled.
    log->head->rows += !log->head->is_cut_short;
}

void add_received_bytes(Log *log, int64_t row, int64_t bytes) {
    Row appended;
    pthread_mutex_lock(&moving);
    if (log->head && row >= log->head->appended_rows && row < log->head->rows) {
        buffered_row(log, row)->call_bytes += bytes;
        buffered_row(log, row)->pending_receives--;
    } else if (log->head && row < log->head->appended_rows &&
               pread(log->descriptor, &appended, sizeof appended, place_of(log, row)) > 0) {
        appended.call_bytes += bytes;
        appended.pending_receives--;
        if (pwrite(log->descriptor, &appended, sizeof appended, place_of(log, row)) < 0)
            log->head->is_cut_short = true;
    }
    pthread_mutex_unlock(&moving);
}
