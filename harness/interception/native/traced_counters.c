#include "traced_counters.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/memfd.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hidden_child.h"
#include "journal.h"
#include "preload.h"

#define CHOOSER                                                                   \
    "import json, os, sys; request = json.loads(os.environ['" REQUEST_VARIABLE "']);" \
    "sys.path[:] = request['path'];"                                              \
    "from solvemeter.harness.counters.for_trace import answer; answer(request)"

// The terms to count, and the fields of the events `Counting` and `Counted`, each ending in a tab.
static char *choice;
static bool is_counting;

// Runs Python without the program's preloaded libraries. It writes into `answer`, which is its
// standard input, since PAPI may print to the other streams.
static void run_chooser(char *python, int answer) {
    int count = 0;
    while (environ[count]) count++;
    char *variables[count + 1], **next = variables;
    for (char **variable = environ; *variable; variable++)
        if (strncmp(*variable, "LD_PRELOAD=", strlen("LD_PRELOAD="))) *next++ = *variable;
    *next = NULL;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    char *words[] = {python, "-I", "-S", "-c", CHOOSER, NULL};
    run_hidden(words, variables, fcntl(answer, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}

// Returns the chooser's answer, or NULL if it gave none.
static char *ask_chooser(char *python) {
    int answer = syscall(SYS_memfd_create, "solvemeter", MFD_CLOEXEC);
    if (answer < 0) return NULL;
    run_chooser(python, answer);
    off_t bytes = lseek(answer, 0, SEEK_END);
    char *text = bytes > 0 ? calloc(1, bytes + 1) : NULL;
    if (text && (pread(answer, text, bytes, 0) != bytes || text[bytes - 1] != '\t'))
        free(text), text = NULL;
    close(answer);
    return text;
}

void choose_counters(void) {
    int earlier_errno = errno;
    char *python = getenv(PYTHON_VARIABLE);
    if (!choice && python && *python) choice = ask_chooser(python);
    if (!choice) choice = strdup(getenv(FALLBACK_VARIABLE) ?: "");
    errno = earlier_errno;
}

Counters open_chosen_counters(void) {
    char *copy = choice ? strdup(choice) : NULL, *rest = copy;
    char *terms = strsep(&rest, "\t"), *counting = strsep(&rest, "\t");
    char *counted = strsep(&rest, "\t");
    Counters counters = {0};
    if (counted) journal("Counted", "%s", counted);
    if (counted && *terms) {
        int handle = solvemeter_open_counters(terms, (pid_t[]){0});
        if ((is_counting = handle >= 0))
            journal("Counting", "%s", counting), counters = counters_of(handle);
        else
            journal("EventOpened", "%d", -handle);
    }
    free(copy);
    return counters;
}

const char *solvemeter_traced_counters(void) { return is_counting ? choice : NULL; }
