// A log of fixed-size rows, such as one thread's bursts, in a file that all ranks of a host share.
// logs.py reads it. Only one thread at a time may add rows to a log.
//
// A log's head and buffer are a region of that file which is mapped into memory, so they reach the
// file however the process ends. A full buffer is appended to the file as a chunk, so memory does
// not grow. Each chunk points to the one before it, and the head points to the last.
//
// Some file systems refuse shared mappings. There the buffer is copied to its region of the file
// every tenth of a second, as long as the thread makes calls.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_EVENTS = 64, UNKNOWN = -1 };

// A burst, and the call that ends it.
typedef struct {
    int64_t start_ns, end_ns, cpu_ns, call_ns, call_bytes;
    int32_t calls, pending_receives, step;
    int16_t call, part;
    int32_t site;  // where the program made the call; see sites.h
    int64_t counts[];
} Row;

typedef struct {
    int64_t offset;  // this head's own offset in the file, which lets a reader validate it
    int64_t events;  // the number of counts that end each row
    int64_t buffer_rows, rows;
    int64_t last_chunk;    // the offset of the last chunk, or UNKNOWN
    int64_t is_cut_short;  // A write failed, so later rows were discarded.
    int64_t doubtful_ns;   // time counted as computation that may have been polls; see polls.h
    char buffer[];
} Head;

// The header of a chunk. The rows of one full buffer follow it in the file.
typedef struct {
    int64_t head_offset, first_row, previous_chunk;
} Chunk;

typedef struct Log {
    Head *head;
    size_t bytes, row_bytes;
    int64_t appended_rows, *chunks;
    int64_t save_after_ns;  // INT64_MAX if the buffer is mapped from the file
    struct Log *next;       // the next of all open logs
    // Scratch space for rows after the log has been cut short.
    int64_t discarded[sizeof(Row) / sizeof(int64_t) + MAX_EVENTS];
} Log;

// What a log holds. A reader knows the layout of the rows by `content`, a string constant.
typedef struct {
    const char *content;
    int thread;
    size_t row_bytes;  // without the counts
    int events;
    int64_t offset;  // where the log is in the file; `open_log` fills this in
} Label;

// Sets the file for the logs that are opened from now on. NULL only closes the current file.
void use_log_file(const char *path);
// Opens a log with `bytes` for its head and buffer, after closing what `log` was open on. The log
// is recorded in the journal. Returns false on failure, with errno set.
bool open_log(Log *log, Label label, size_t bytes);
void close_log(Log *log);
// Copies the label of the current file's nth log. Returns false if there are fewer logs.
bool label_of_log(int number, Label *label);
// Copies the log's buffer to the file, unless it is mapped from the file.
void save_log(Log *log);
void save_logs(void);
// Disowns all logs. A forked child calls this, since they are its parent's.
void forget_logs(void);
// Returns space for the next row, which becomes part of the log when `keep_row` is called. The
// pointer stays valid until the next call of `next_row`.
void *next_row(Log *log);
// `now_ns` is a recent reading of the wall clock, which tells when the buffer is due to be saved.
void keep_row(Log *log, int64_t now_ns);
// Adds the bytes of a completed receive to the row that posted it. Any thread may call this.
void add_received_bytes(Log *log, int64_t row, int64_t bytes);
