#include "journal.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "descriptors.h"
#include "polls.h"
#include "sampler.h"

enum { MAX_MARKS = 100000, LONGEST_NAME = 127, LONGEST_TEXT = 4096 };

static SharedFile file;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;
static char host[HOST_NAME_MAX + 1], process[HOST_NAME_MAX + 64], bursts[PATH_MAX];
static int marks;

bool has_journal(void) { return *process; }

void forget_journal(void) { *process = '\0'; }

const char *path_of_bursts(void) { return bursts; }

void journal(const char *kind, const char *format, ...) {
    if (!has_journal()) return;
    int earlier_errno = errno;
    char *fields = NULL, *line = NULL;
    va_list values;
    va_start(values, format);
    if (vasprintf(&fields, format, values) < 0) fields = NULL;
    va_end(values);
    int length = fields ? asprintf(&line, "\n[\"%s\",\"%s\",%s]", kind, process, fields) : -1;
    if (length >= 0) {
        pthread_mutex_lock(&writing);
        append_to(&file, &(struct iovec){line, length}, 1);
        pthread_mutex_unlock(&writing);
        free(line);
    }
    free(fields);
    errno = earlier_errno;
}

char *quoted(const char *text, size_t length) {
    char *json = malloc(6 * length + 3), *end = json;
    if (!json) return NULL;
    *end++ = '"';
    for (const unsigned char *byte = (const unsigned char *)text; length--; byte++) {
        bool is_special = *byte < ' ' || *byte == '"' || *byte == '\\';
        if (!*byte) end = stpcpy(end, "\",\"");
        else if (is_special) end += sprintf(end, "\\u%04x", *byte);
        else *end++ = *byte;
    }
    strcpy(end, "\"");
    return json;
}

void journal_text(const char *kind, const char *text) {
    char *json = quoted(text, strlen(text));
    journal(kind, "%s", json);
    free(json);
}

// Returns a field of a file in /proc as a JSON string, which the caller frees.
static char *quoted_field(const char *path, const char *field) {
    char *line = NULL, *value = "";
    size_t room;
    FILE *lines = fopen(path, "re");
    while (lines && !*value && getline(&line, &room, lines) > 0)
        if (!strncmp(line, field, strlen(field)) && strchr(line, ':'))
            value = strchr(line, ':') + 1;
    value += strspn(value, " \t");
    char *json = quoted(value, strcspn(value, "\n"));
    if (lines) fclose(lines);
    free(line);
    return json;
}

static char *quoted_program(void) {
    static char words[LONGEST_TEXT];
    FILE *command = fopen("/proc/self/cmdline", "re");
    size_t length = command ? fread(words, 1, sizeof words, command) : 0;
    if (command) fclose(command);
    return quoted(words, length ? length - 1 : 0);
}

bool open_journal(const char *folder) {
    gethostname(host, HOST_NAME_MAX);
    for (char *letter = host; *letter; letter++)
        if (*letter < ' ' || strchr("/\"\\", *letter)) *letter = '_';
    snprintf(file.path, sizeof file.path, "%s/%s.events", folder, host);
    snprintf(bursts, sizeof bursts, "%s/%s.bursts", folder, host);
    if (descriptor_of(&file) < 0) return false;
    atexit(solvemeter_journal_exit);
    snprintf(process, sizeof process, "%s-%d-%lx", host, getpid(), wall_ns());

    const char *node = getenv("SOLVEMETER_NODE");
    if (!node || !*node) node = host;
    char *texts[] = {
        quoted(node, strlen(node)), quoted_program(),
        quoted_field("/proc/self/status", "Cpus_allowed_list"),
        quoted_field("/proc/cpuinfo", "model name"),
    };
    journal("Joined", "%ld,%ld,%ld,%d,%s,[%s],%s,%s", wall_ns(), clock_ns(CLOCK_PROCESS_CPUTIME_ID),
            clock_ns(CLOCK_REALTIME), getpid(), texts[0], texts[1], texts[2], texts[3]);
    for (size_t text = 0; text < sizeof texts / sizeof *texts; text++) free(texts[text]);
    return true;
}

void journal_log(const Label *label) {
    journal("LogOpened", "%d,\"%s.bursts\",%ld,\"%s\"", label->thread, host, label->offset,
            label->content);
}

// Returns whether another change of phase may be recorded. The first change past the limit is
// recorded as the start of "(further phases)".
static bool has_room_for_mark(int64_t time_ns) {
    if (!has_journal() || marks > MAX_MARKS) return false;
    if (++marks <= MAX_MARKS) return true;
    journal("Mark", "%ld,%ld,\"(further phases)\"", time_ns, clock_ns(CLOCK_PROCESS_CPUTIME_ID));
    return false;
}

void journal_control(const Thread *thread, int level, Word text) {
    int64_t time_ns = thread->row->end_ns;
    if (!has_room_for_mark(time_ns)) return;
    int earlier_errno = errno;
    char name[LONGEST_NAME + 1] = "";
    // Read the name through /proc, where an invalid address gives an error instead of a crash.
    int memory = abs(level) == 1 ? open("/proc/self/mem", O_RDONLY | O_CLOEXEC) : -1;
    if (memory >= 0 && pread(memory, name, LONGEST_NAME, text) < 0) *name = '\0';
    if (memory >= 0) close(memory);
    char *json = quoted(name, strcspn(name, "\n"));
    journal("Control", "%ld,%ld,%d,%s", time_ns, clock_ns(CLOCK_PROCESS_CPUTIME_ID), level, json);
    free(json);
    errno = earlier_errno;
}

void journal_phase(int64_t time_ns, const char *name) {
    if (has_room_for_mark(time_ns))
        journal("Mark", "%ld,%ld,%s", time_ns, clock_ns(CLOCK_PROCESS_CPUTIME_ID), name);
}

void solvemeter_journal_exit(void) {
    journal("Quit", "%ld,%ld", wall_ns(), clock_ns(CLOCK_PROCESS_CPUTIME_ID));
}

void journal_end(const Thread *thread, bool finalises) {
    if (!has_journal()) return;
    int earlier_errno = errno;
    // MPI allows no call on another thread from here on, so those threads' waits can be closed.
    for (Thread *other = threads; other; other = other->next)
        if (!other->is_in_call) close_wait(other, wall_ns());
    save_samples(thread->row->call == CODE_MPI_Finalize), save_logs();
    if (finalises && thread->number)
        journal_text("Gap", "one thread started MPI, and another finalised it");
    char *peak_kilobytes = quoted_field("/proc/self/status", "VmHWM");
    long peak_bytes = peak_kilobytes ? 1024 * atol(peak_kilobytes + 1) : 0;
    journal(finalises ? "Left" : "Usage", "%ld,%ld,%ld", thread->row->end_ns,
            clock_ns(CLOCK_PROCESS_CPUTIME_ID), peak_bytes);
    free(peak_kilobytes);
    errno = earlier_errno;
}
