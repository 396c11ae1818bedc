#include "log.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "descriptors.h"
#include "journal.h"

enum { SAVED_EVERY_NS = 100000000 };

static SharedFile file;
static Log *open_logs;  // those of the current file
static Label *labels;
static int label_count;
// Held while the file is in use, and while a row that is being edited must not move to the file.
static pthread_mutex_t using_file = PTHREAD_MUTEX_INITIALIZER;

void use_log_file(const char *path) {
    pthread_mutex_lock(&using_file);
    close_file(&file);
    file.inode = 0, open_logs = NULL, label_count = 0;
    snprintf(file.path, sizeof file.path, "%s", path ?: "");
    pthread_mutex_unlock(&using_file);
}

// Reserves space in the file, and returns the offset of its first whole page, or -1. Zeros are
// written, since a mapped page without disk blocks would raise SIGBUS on a full disk.
static off_t reserve(size_t bytes) {
    size_t page = getpagesize();
    struct iovec zeros = {calloc(1, bytes + page), bytes + page};
    off_t offset = zeros.iov_base ? append_to(&file, &zeros, 1) : -1;
    free(zeros.iov_base);
    return offset < 0 ? -1 : (off_t)((offset / page + 1) * page);
}

// Maps the head and the buffer of a new log, and returns whether that worked.
static bool map_log(Log *log, Label *label, size_t bytes) {
    int access = PROT_READ | PROT_WRITE;
    if ((label->offset = reserve(bytes)) < 0) return false;
    Head *head = mmap(NULL, bytes, access, MAP_SHARED, file.descriptor, label->offset);
    bool is_mapped = head != MAP_FAILED;
    if (!is_mapped) head = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (head == MAP_FAILED) return false;

    size_t row_bytes = label->row_bytes + label->events * sizeof(int64_t);
    int64_t buffer_rows = (bytes - sizeof *head) / row_bytes;
    *head = (Head){label->offset, label->events, buffer_rows, .last_chunk = UNKNOWN};
    *log = (Log){head, bytes, row_bytes, .save_after_ns = is_mapped ? INT64_MAX : 0};
    return true;
}

bool open_log(Log *log, Label label, size_t bytes) {
    close_log(log);
    pthread_mutex_lock(&using_file);
    Label *grown = realloc(labels, (label_count + 1) * sizeof *labels);
    if (grown) labels = grown;
    bool is_open = grown && map_log(log, &label, bytes);
    if (is_open) labels[label_count++] = label, log->next = open_logs, open_logs = log;
    pthread_mutex_unlock(&using_file);
    if (is_open) save_log(log), journal_log(&label);
    return is_open;
}

void close_log(Log *log) {
    pthread_mutex_lock(&using_file);
    Log **link = &open_logs;
    while (*link && *link != log) link = &(*link)->next;
    if (*link) *link = log->next;
    if (log->head) munmap(log->head, log->bytes), free(log->chunks);
    log->head = NULL, log->chunks = NULL;
    pthread_mutex_unlock(&using_file);
}

bool label_of_log(int number, Label *label) {
    pthread_mutex_lock(&using_file);
    bool exists = number < label_count;
    if (exists) *label = labels[number];
    pthread_mutex_unlock(&using_file);
    return exists;
}

static Row *buffered_row(const Log *log, int64_t row) {
    return (Row *)(log->head->buffer + (row - log->appended_rows) * log->row_bytes);
}

static void copy_to_file(const Log *log) {
    if (!log->head || log->save_after_ns == INT64_MAX) return;
    int earlier_errno = errno;
    // The head goes last, so that it never counts a row that the file lacks.
    Head head = *log->head;
    size_t bytes = (head.rows - log->appended_rows) * log->row_bytes;
    overwrite(&file, log->head->buffer, bytes, head.offset + sizeof head);
    overwrite(&file, &head, sizeof head, head.offset);
    errno = earlier_errno;
}

void save_log(Log *log) {
    if (log->save_after_ns == INT64_MAX) return;
    pthread_mutex_lock(&using_file);
    copy_to_file(log);
    pthread_mutex_unlock(&using_file);
}

void save_logs(void) {
    if (!open_logs) return;  // In a forked child, the lock may be held by a thread that is gone.
    pthread_mutex_lock(&using_file);
    for (Log *log = open_logs; log; log = log->next) copy_to_file(log);
    pthread_mutex_unlock(&using_file);
}

void forget_logs(void) { open_logs = NULL; }

static void append_buffer(Log *log) {
    int earlier_errno = errno;
    Head *head = log->head;
    Chunk chunk = {head->offset, log->appended_rows, head->last_chunk};
    struct iovec pieces[] = {
        {&chunk, sizeof chunk}, {head->buffer, head->buffer_rows * log->row_bytes}};
    int64_t count = log->appended_rows / head->buffer_rows;
    pthread_mutex_lock(&using_file);
    int64_t *chunks = realloc(log->chunks, (count + 1) * sizeof *chunks);
    if (chunks) log->chunks = chunks, chunks[count] = append_to(&file, pieces, 2);
    if (chunks && chunks[count] >= 0)
        head->last_chunk = chunks[count], log->appended_rows = head->rows;
    else
        head->is_cut_short = true;
    pthread_mutex_unlock(&using_file);
    save_log(log);
    errno = earlier_errno;
}

void *next_row(Log *log) {
    Head *head = log->head;
    if (!head->is_cut_short && head->rows - log->appended_rows == head->buffer_rows)
        append_buffer(log);
    return head->is_cut_short ? (Row *)log->discarded : buffered_row(log, head->rows);
}

void keep_row(Log *log, int64_t now_ns) {
    // The row must be filled before it is counted, in case the process is killed in between.
    atomic_signal_fence(memory_order_release);
    Head *head = log->head;
    if (head->is_cut_short) return;
    head->rows++;
    if (now_ns > log->save_after_ns) save_log(log), log->save_after_ns = now_ns + SAVED_EVERY_NS;
}

static void add_to_appended_row(Log *log, int64_t row, int64_t bytes) {
    int earlier_errno = errno;
    int64_t rows = log->head->buffer_rows;
    off_t offset = log->chunks[row / rows] + sizeof(Chunk) + row % rows * log->row_bytes;
    Row appended;
    if (pread(descriptor_of(&file), &appended, sizeof appended, offset) == sizeof appended) {
        appended.call_bytes += bytes, appended.pending_receives--;
        overwrite(&file, &appended, sizeof appended, offset);
    }
    errno = earlier_errno;
}

void add_received_bytes(Log *log, int64_t row, int64_t bytes) {
    pthread_mutex_lock(&using_file);
    if (log->head && row < log->appended_rows) {
        add_to_appended_row(log, row, bytes);
    } else if (log->head && row < log->head->rows) {
        buffered_row(log, row)->call_bytes += bytes;
        buffered_row(log, row)->pending_receives--;
    }
    pthread_mutex_unlock(&using_file);
}
