// Keeping this library in LD_PRELOAD on the way from `solvemeter trace` to the ranks.
//
// A launcher's options or a wrapper script may set LD_PRELOAD to other libraries. This library is
// loaded into those programs too, and adds itself to the list that they set.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "preload.h"

#define PRELOAD "LD_PRELOAD="

static const char *own_path;
static int (*next_execve)(const char *, char *const *, char *const *);

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

// Wraps execve to add this library to LD_PRELOAD, as when a shell runs `LD_PRELOAD=other.so ./app`.
// The caller may be a child of vfork, so nothing is allocated.
EXPORTED int execve(const char *path, char *const words[], char *const variables[]) {
    if (!next_execve) next_execve = dlsym(RTLD_NEXT, "execve");
    int count = 0, place = -1;
    for (; own_path && variables && variables[count]; count++)
        if (starts_with(variables[count], PRELOAD)) place = count;
    // An empty list asks for no preloading at all.
    if (place < 0 || !strcmp(variables[place], PRELOAD) || strstr(variables[place], own_path))
        return next_execve(path, words, variables);

    char *changed[count + 1], preload[strlen(variables[place]) + strlen(own_path) + 2];
    memcpy(changed, variables, sizeof changed);
    stpcpy(stpcpy(stpcpy(changed[place] = preload, variables[place]), ":"), own_path);
    return next_execve(path, words, changed);
}

static bool is_among(const char *word, const char *const *starts) {
    while (*starts && !starts_with(word, *starts)) starts++;
    return *starts;
}

// Returns the word with this library added to its list of libraries, which ends at one of `ends`.
static char *with_own_path(char *word, const char *list, const char *ends) {
    int length = list - word + strcspn(list, ends);
    char *changed;
    if (word + length == list || strstr(word, own_path)) return word;
    if (asprintf(&changed, "%.*s:%s%s", length, word, own_path, word + length) < 0) return word;
    return changed;
}

// Adds this library to a launcher's options that set LD_PRELOAD: `-x LD_PRELOAD=LIST`,
// `--export=A,LD_PRELOAD=LIST` and `-genv LD_PRELOAD LIST`. Any other word may be an argument of
// the program, and stays as it is.
static void amend_launcher_options(int count, char **words) {
    const char *const options[] = {
        "-x", "-E", "-env", "-genv", "--env", "--genv", "--export", "mca_base_env_list", NULL};
    for (int word = 1; word < count; word++) {
        char *setting = strstr(words[word], PRELOAD);
        bool is_value = is_among(words[word - 1], options) && *words[word] != '-';
        if (setting && (is_value || is_among(words[word], options)))
            words[word] = with_own_path(words[word], setting + strlen(PRELOAD), ",;");
        else if (is_value && word + 1 < count && !strcmp(words[word], "LD_PRELOAD") &&
                 strstr(words[word - 1], "env"))
            words[word + 1] = with_own_path(words[word + 1], words[word + 1], "");
    }
}

// Adds this library to LD_PRELOAD in the arguments of `env`. Its assignments end at the first word
// that is neither an assignment nor an option.
static void amend_assignments(int count, char **words) {
    for (int word = 1; word < count; word++) {
        if (starts_with(words[word], PRELOAD))
            words[word] = with_own_path(words[word], words[word] + strlen(PRELOAD), "");
        else if (!strchr(words[word], '=') && *words[word] != '-' && strcmp(words[word - 1], "-u"))
            return;
    }
}

// Open MPI 4 does not forward LD_PRELOAD to other hosts, and refuses `-x` if mca_base_env_list is
// set. But its ranks inherit their daemon's environment, so the daemon is started with the
// variable.
static void preload_open_mpi_4_daemons(void) {
    const char *name = "OMPI_MCA_orte_launch_agent", *daemon = getenv(name) ?: "orted";
    char *command;
    if (!dlsym(RTLD_DEFAULT, "orte_submit_init") || strstr(daemon, own_path)) return;
    if (asprintf(&command, "env " PRELOAD "%s %s", own_path, daemon) < 0) return;
    setenv(name, command, true);
    free(command);
}

// The C library passes a constructor the same arguments that `main` is about to get.
__attribute__((constructor)) static void stay_preloaded(int count, char **words) {
    int earlier_errno = errno;
    Dl_info self;
    next_execve = dlsym(RTLD_NEXT, "execve");
    if (!getenv(FOLDER_VARIABLE) || !dladdr(stay_preloaded, &self)) return;
    own_path = self.dli_fname;
    const char *const launchers[] = {
        "mpirun", "mpiexec", "orterun", "prterun", "srun", "aprun", "jsrun", NULL};
    if (is_among(program_invocation_short_name, launchers))
        amend_launcher_options(count, words), preload_open_mpi_4_daemons();
    if (!strcmp(program_invocation_short_name, "env")) amend_assignments(count, words);
    dlerror();  // Clear any error that the program might take for its own.
    errno = earlier_errno;
}

// AddressSanitizer refuses to start after another preloaded library, unless it is told this.
EXPORTED const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
