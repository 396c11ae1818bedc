// The events that a traced process appends to its host's journal; spool/events.py declares them.
// In a process that is not traced, these functions do nothing.
#pragma once
#include "threads.h"

// Opens the journal and describes this process. Returns false, with errno set, if that fails.
bool open_journal(const char *folder);
bool has_journal(void);
// For a forked child, which is no rank.
void forget_journal(void);
// The path of the file in which this host's ranks keep their bursts.
const char *path_of_bursts(void);

// Appends the event `kind`. The format gives its fields after the process's name, as JSON.
void journal(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Appends an event whose only field is text.
void journal_text(const char *kind, const char *text);
void journal_log(const Thread *thread);
// Records a call of MPI_Pcontrol. `text` is anything at all if the call had only a level.
void journal_control(const Thread *thread, int level, Word text);
void journal_phase(int64_t time_ns, const char *name);
// Records that the process exits of its own accord, with or without MPI_Finalize.
EXPORTED void solvemeter_journal_exit(void);
// Records the last call that a process makes. MPI_Abort does not finalise.
void journal_end(const Thread *thread, bool finalises);
