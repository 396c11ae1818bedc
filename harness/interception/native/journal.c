#include "journal.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "polls.h"

enum { MOST_MARKS = 100000, LONGEST_TEXT = 127, LONGEST_LINE = 4096 };

static int descriptor = -1, marks;

const char *open_journal(const char *folder) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/process-XXXXXX", folder);
    descriptor = mkostemp(path, O_APPEND | O_CLOEXEC);
    return descriptor < 0 ? NULL : path;
}

bool has_journal(void) { return descriptor >= 0; }

void journal(const char *format, ...) {
    if (!has_journal()) return;
    char line[LONGEST_LINE];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line - 1, format, values);
    va_end(values);
    size_t length = strcspn(line, "\n");
    line[length] = '\n';
    // The reader takes a journal without its last fact for that of a process that was cut off.
    if (write(descriptor, line, length + 1) <= (ssize_t)length) descriptor = -1;
}

static void journal_field(const char *fact, const char *path, const char *field) {
    char line[LONGEST_LINE];
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, field, strlen(field)) || !strchr(line, ':')) continue;
        journal("%s %s", fact, strchr(line, ':') + 1);
        break;
    }
    if (file) fclose(file);
}

// The words are parted by the unit separator.
static void journal_program(void) {
    char words[LONGEST_LINE] = "";
    FILE *file = fopen("/proc/self/cmdline", "re");
    size_t length = file ? fread(words, 1, sizeof words - 1, file) : 0;
    for (size_t place = 0; place + 1 < length; place++)
        words[place] = words[place] == '\n' ? ' ' : words[place] ?: '\x1f';
    journal("program %s", words);
    if (file) fclose(file);
}

void journal_place(void) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    const char *node = getenv("SOLVEMETER_NODE");
    journal("node %s", node && *node ? node : host);
    journal("pid %d", getpid());
    journal("clocks %ld %ld", wall_ns(), clock_ns(CLOCK_REALTIME));
    journal_program();
    journal_field("binding", "/proc/self/status", "Cpus_allowed_list");
    journal_field("cpu", "/proc/cpuinfo", "model name");
    journal_usage();
}

void journal_usage(void) {
    journal("usage %ld %ld", wall_ns(), clock_ns(CLOCK_PROCESS_CPUTIME_ID));
}

static bool has_room_for_mark(int64_t time_ns) {
    if (!has_journal() || marks > MOST_MARKS) return false;
    journal_usage();
    if (++marks > MOST_MARKS) journal("unmarked %ld", time_ns);
    return marks <= MOST_MARKS;
}

void journal_control(const Thread *thread, int level, Word text) {
    if (!has_room_for_mark(thread->row->end_ns)) return;
    char name[LONGEST_TEXT + 1] = "";
    // Through the kernel, an address that leads nowhere gives an error, and no crash.
    int memory = abs(level) == 1 ? open("/proc/self/mem", O_RDONLY | O_CLOEXEC) : -1;
    if (memory >= 0 && pread(memory, name, LONGEST_TEXT, text) < 0) *name = '\0';
    if (memory >= 0) close(memory);
    journal("control %ld %d %s", thread->row->end_ns, level, name);
}

void journal_phase(int64_t time_ns, const char *name) {
    if (has_room_for_mark(time_ns)) journal("phase %ld %s", time_ns, name);
}

void finish_waits_and_journal(void) {
    if (!has_journal()) return;
    // MPI allows no call on another thread from here on.
    for (Thread *thread = threads; thread; thread = thread->next)
        if (!thread->is_in_call) close_wait(thread, wall_ns());
    journal_usage();
    journal_field("peak_memory", "/proc/self/status", "VmHWM");
}
