// One thread's bursts, in a file; logs.py reads it.
//
// The file begins with a header and a buffer, which are mapped into memory, so they reach it
// however the process ends. A full buffer is appended to the file, so memory does not grow.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAPPED_BYTES = 256 * 1024, MOST_EVENTS = 64, UNKNOWN = -1 };

// A burst, and the call that ends it.
typedef struct {
    int64_t start_ns, end_ns, cpu_ns, call_ns, call_bytes;
    int32_t calls, pending_receives, step;
    int16_t call, part;
    int64_t counts[];
} Row;

typedef struct {
    int64_t events, rows, appended_rows;
    int64_t is_cut_short;  // The disk took no more.
    int64_t doubtful_ns;   // See polls.h.
    char buffer[];
} Head;

typedef struct {
    int descriptor;
    Head *head;
    size_t row_bytes;
    int64_t buffer_rows;
    int64_t discarded[sizeof(Row) / sizeof(int64_t) + MOST_EVENTS];  // once the log is cut short
} Log;

// Returns false, with errno set, if the file cannot be made.
bool open_log(Log *log, const char *path, int events);
void close_log(Log *log);
// Room for a row. It counts once it is kept, and stays in memory until the next is asked for.
Row *next_row(Log *log);
void keep_row(Log *log);
// For an earlier row, from any thread.
void add_received_bytes(Log *log, int64_t row, int64_t bytes);
