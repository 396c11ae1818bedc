// What a traced process says of itself, a fact on each line; tracing/journals.py reads it.
// A process that is not traced has none, and these then do nothing.
#pragma once
#include "threads.h"

// Returns its path, or NULL with errno set.
const char *open_journal(const char *folder);
bool has_journal(void);
void journal(const char *format, ...) __attribute__((format(printf, 1, 2)));
void journal_place(void);
// The process's CPU time so far.
void journal_usage(void);
// What MPI_Pcontrol was given. `text` is anything at all if it was given only a level.
void journal_control(const Thread *thread, int level, Word text);
void journal_phase(int64_t time_ns, const char *name);
// For the last call that a process makes.
void finish_waits_and_journal(void);
