// The events that a traced process appends to its host's journal; spool/events.py declares them.
// In a process that is not traced, these functions do nothing.
#pragma once
#include "threads.h"

// Opens the journal and describes this process. Returns false, with errno set, if that fails.
bool open_journal(const char *folder);
bool has_journal(void);
// Stops writing to the journal. A forked child calls this, since it is not a rank.
void forget_journal(void);
// Returns the path of the file in which this host's ranks keep their bursts.
const char *path_of_bursts(void);

// Returns the text as a JSON string, which the caller frees. Inner NULs separate several strings.
char *quoted(const char *text, size_t length);
// Appends the event `kind`. The format gives its fields after the process's name, as JSON.
void journal(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Appends an event whose only field is text.
void journal_text(const char *kind, const char *text);
// Records where a log is in the file of bursts.
void journal_log(const Label *label);
// Records a call of MPI_Pcontrol. `text` is an arbitrary value if the call passed only a level.
void journal_control(const Thread *thread, int level, Word text);
void journal_phase(int64_t time_ns, const char *name);
// Records that the process exits by itself, with or without MPI_Finalize.
EXPORTED void solvemeter_journal_exit(void);
// Records the last MPI call of a process. `finalises` is false for MPI_Abort.
void journal_end(const Thread *thread, bool finalises);
