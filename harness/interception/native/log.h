// One thread's bursts, in a file that all ranks of a host share; logs.py reads it.
//
// A log's head and buffer are a stretch of that file which is mapped into memory, so they reach
// the file however the process ends. A full buffer is appended to the file as a chunk, so memory
// does not grow. Each chunk points to the one before it, and the head points to the last.
//
// Some file systems refuse shared mappings. There the buffer is copied to its stretch of the file
// at least every tenth of a second in which the thread makes a call.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_EVENTS = 64, UNKNOWN = -1 };

// A burst, and the call that ends it.
typedef struct {
    int64_t start_ns, end_ns, cpu_ns, call_ns, call_bytes;
    int32_t calls, pending_receives, step;
    int16_t call, part;
    int64_t counts[];
} Row;

typedef struct {
    int64_t offset;  // of this head in the file, by which a reader knows that it has found one
    int64_t events, buffer_rows, rows;
    int64_t last_chunk;    // its offset, or UNKNOWN
    int64_t is_cut_short;  // The disk took no more.
    int64_t doubtful_ns;   // See polls.h.
    char buffer[];
} Head;

// The rows of a full buffer follow this.
typedef struct {
    int64_t head_offset, first_row, previous_chunk;
} Chunk;

typedef struct {
    Head *head;
    size_t bytes, row_bytes;
    int64_t appended_rows, *chunks;
    int64_t save_after_ns;  // INT64_MAX if the buffer is mapped from the file
    int64_t discarded[sizeof(Row) / sizeof(int64_t) + MOST_EVENTS];  // once the log is cut short
} Log;

// Names the file of the logs that are opened from now on. NULL only closes the present one.
void use_log_file(const char *path);
// Returns false, with errno set, if the file takes no log with a buffer of that size.
bool open_log(Log *log, size_t bytes, int events);
void close_log(Log *log);
// Brings the file up to date with a buffer that is not mapped from it.
void save_log(Log *log);
// Room for a row. It counts once it is kept, and stays in memory until the next is asked for.
Row *next_row(Log *log);
void keep_row(Log *log);
// Completes an earlier row. Any thread may call this.
void add_received_bytes(Log *log, int64_t row, int64_t bytes);
