#include "definitions.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "log.h"

// A line takes as many rows as it needs, and NULs fill the rest of its last row.
enum { ROW_BYTES = 16, LOG_BYTES = 16 * 1024 };

static Log definitions;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

bool open_definitions(void) {
    pthread_mutex_lock(&writing);
    bool is_open = open_log(&definitions, (Label){"definitions", 0, ROW_BYTES}, LOG_BYTES);
    pthread_mutex_unlock(&writing);
    return is_open;
}

void close_definitions(void) {
    pthread_mutex_lock(&writing);
    close_log(&definitions);
    pthread_mutex_unlock(&writing);
}

void define(const char *kind, const char *format, ...) {
    int earlier_errno = errno;
    char *fields = NULL, *line = NULL;
    va_list values;
    va_start(values, format);
    if (vasprintf(&fields, format, values) < 0) fields = NULL;
    va_end(values);
    int length = fields ? asprintf(&line, "[\"%s\",%s]\n", kind, fields) : -1;
    pthread_mutex_lock(&writing);
    for (int first = 0; definitions.head && first < length; first += ROW_BYTES) {
        strncpy(next_row(&definitions), line + first, ROW_BYTES);
        keep_row(&definitions, 0);
    }
    save_log(&definitions);
    pthread_mutex_unlock(&writing);
    if (length >= 0) free(line);
    free(fields);
    errno = earlier_errno;
}
