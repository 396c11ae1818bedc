// The process's log of definitions, which explains the numbers in its other logs, such as those of
// communicators and call sites. Each definition is one line of text with a JSON list.
#pragma once
#include <stdbool.h>

// Opens the log for a new recording. Returns false on failure, with errno set.
bool open_definitions(void);
void close_definitions(void);
// Logs a definition. The format gives the fields that follow `kind`, as JSON. Any thread may call
// this, and it does nothing if no recording is in progress.
void define(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
