#include "traced_counters.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/memfd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "descriptors.h"
#include "hidden_child.h"
#include "instruments.h"
#include "journal.h"
#include "preload.h"

#define CHOOSER                                                                           \
    "import json, sys; request = json.loads(sys.argv[1]); sys.path[:] = request['path'];" \
    "from solvemeter.harness.counters.for_trace import answer; answer(request)"
// A chooser that gives no answer leaves this in the shared file.
#define NO_CHOICE "\n"

enum {
    WAITING_SECONDS = 30,  // This is longer than the chooser's own time limit.
    WAITING_PAUSE_US = 10000,
};

// The terms to count, and the fields of the events `Counting` and `Counted`, each ending in a tab.
static char *choice;
static bool is_counting;
static int obstacle;  // the errno that shows that no event can be counted here, or 0

// Runs Python without the program's preloaded libraries. It writes into `answer`, which is its
// standard input, since PAPI may print to the other streams.
static void run_chooser(char *python, char *request, int answer) {
    int count = 0;
    while (environ[count]) count++;
    char *variables[count + 1], **next = variables;
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "LD_PRELOAD=", strlen("LD_PRELOAD="))) *next++ = *variable;
    *next = NULL;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    char *words[] = {python, "-I", "-S", "-c", CHOOSER, request, NULL};
    run_hidden(words, variables, fcntl(answer, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}

// Returns a file's text if it ends with `last`, or else NULL. The caller frees it.
static char *text_ending_in(char last, int file) {
    off_t bytes = lseek(file, 0, SEEK_END);
    char *text = bytes > 0 ? calloc(1, bytes + 1) : NULL;
    if (text && (pread(file, text, bytes, 0) != bytes || text[bytes - 1] != last))
        free(text), text = NULL;
    return text;
}

// Returns the chooser's answer, or NULL if it gave none.
static char *ask_chooser(char *python, char *request) {
    int answer = syscall(SYS_memfd_create, "solvemeter", MFD_CLOEXEC);
    if (answer < 0) return NULL;
    run_chooser(python, request, answer);
    char *text = text_ending_in('\t', answer);
    close(answer);
    return text;
}

// Adds a text to an FNV-1a hash.
static uint64_t hashed(uint64_t hash, const char *text) {
    do hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    while (*text++);
    return hash;
}

// Adds to a hash the first directory of a search path that has the file `name`.
static uint64_t hashed_place(uint64_t hash, const char *variable, const char *name) {
    char *copy = strdup(getenv(variable) ?: ""), *rest = copy, *folder, path[PATH_MAX];
    while ((folder = strsep(&rest, ":"))) {
        snprintf(path, sizeof path, "%s/%s", folder, name);
        if (*folder && !access(path, F_OK)) break;
    }
    hash = hashed(hash, folder ?: "");
    free(copy);
    return hash;
}

// Returns a hash of all that the choice depends on: the host, and the PAPI that the environment
// selects. The variables are those that counters/papi.py and cpus.py read.
static uint64_t key_of_choice(void) {
    static const char *const variables[] = {
        "SOLVEMETER_SYSFS", "SOLVEMETER_LIBPAPI", "SOLVEMETER_LIBPFM", "PAPI_DIR",
        "PAPI_ROOT",        "PAPI_HOME",          "EBROOTPAPI",
    };
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    uint64_t hash = hashed(0xcbf29ce484222325, host);
    for (size_t each = 0; each < sizeof variables / sizeof *variables; each++)
        hash = hashed(hash, getenv(variables[each]) ?: "");
    hash = hashed_place(hash, "LD_LIBRARY_PATH", "libpapi.so");
    hash = hashed_place(hash, "CRAY_LD_LIBRARY_PATH", "libpapi.so");
    return hashed_place(hash, "PATH", "papi_avail");
}

// Waits for the line that another process writes into `file`, and returns its choice or NULL.
static char *await_choice(int file) {
    int64_t deadline_ns = wall_ns() + WAITING_SECONDS * (int64_t)1000000000;
    char *text;
    while (!(text = text_ending_in('\n', file)) && wall_ns() < deadline_ns)
        usleep(WAITING_PAUSE_US);
    if (!text || !strcmp(text, NO_CHOICE)) return free(text), NULL;
    text[strlen(text) - 1] = '\0';
    return text;
}

// Returns this host's choice, or NULL. The process that creates the shared file runs the chooser,
// which needs no file locks.
static char *shared_choice(const char *folder, char *python, char *request) {
    char path[PATH_MAX], *text;
    snprintf(path, sizeof path, "%s/%016lx.counters", folder, key_of_choice());
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0 && errno == EEXIST && (file = open(path, O_RDONLY | O_CLOEXEC)) >= 0) {
        text = await_choice(file);
        return close(file), text;
    }
    text = ask_chooser(python, request);
    if (file < 0) return text;
    SharedFile shared = {0};
    strcpy(shared.path, path), close(file);
    struct iovec line[] = {{text, text ? strlen(text) : 0}, {"\n", 1}};
    append_to(&shared, line, 2);
    close_file(&shared);
    return text;
}

// Returns the errno with which the kernel refuses all events, or with `needs_pmu` all hardware
// events. Returns 0 if it may accept some.
static int find_obstacle(bool needs_pmu) {
    struct perf_event_attr event = DUMMY_EVENT(.disabled = true);
    if (needs_pmu) event.type = PERF_TYPE_HARDWARE, event.config = PERF_COUNT_HW_CPU_CYCLES;
    int opened = open_event(event, 0, -1, -1);
    if (opened >= 0) return close(opened), 0;
    int error = -opened;
    bool is_refused = error == EACCES || error == EPERM || error == ENOSYS;
    return is_refused || error == ENOENT || error == EOPNOTSUPP || error == ENODEV ? error : 0;
}

void solvemeter_choose_ahead(const char *folder, char *python, char *request, bool needs_pmu) {
    if (!find_obstacle(needs_pmu)) free(shared_choice(folder, python, request));
}

void choose_counters(const char *folder) {
    int earlier_errno = errno;
    char *python = getenv(PYTHON_VARIABLE), *request = getenv(REQUEST_VARIABLE);
    if (!choice && python && *python && request) {
        obstacle = find_obstacle(*(getenv(NEEDS_PMU_VARIABLE) ?: ""));
        if (!obstacle) choice = shared_choice(folder, python, request);
    }
    if (!choice) choice = strdup(getenv(FALLBACK_VARIABLE) ?: "");
    errno = earlier_errno;
}

Counters open_chosen_counters(pid_t left_out) {
    char *copy = choice ? strdup(choice) : NULL, *rest = copy;
    char *terms = strsep(&rest, "\t"), *counting = strsep(&rest, "\t");
    char *counted = strsep(&rest, "\t");
    Counters counters = {0};
    if (counted) journal("Counted", "%s", counted);
    if (counted && (*terms || obstacle)) {
        int handle = -obstacle ?: solvemeter_open_counters(terms, (pid_t[]){left_out, 0});
        if ((is_counting = handle >= 0))
            journal("Counting", "%s", counting), counters = counters_of(handle);
        else
            journal("EventOpened", "%d", -handle);
    }
    free(copy);
    return counters;
}

const char *solvemeter_traced_counters(void) { return is_counting ? choice : NULL; }
