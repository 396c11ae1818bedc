// The start of a traced process. Preloaded, the library stands in only for the functions that
// start MPI, so it does nothing in a launcher, a shell or any other program without MPI.
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bursts.h"
#include "journal.h"
#include "redirect.h"

typedef int (*Starter)(Word, Word, Word, Word);

static int read_events(const char *folder, Event *events) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/events", folder);
    FILE *file = fopen(path, "re");
    int count = 0;
    while (file && count < MOST_EVENTS &&
           fscanf(file, "%u %lu %*s", &events[count].type, &events[count].config) == 2)
        count++;
    if (file) fclose(file);
    return count;
}

// A program that starts only a session of MPI 4 has no MPI_COMM_WORLD.
static void journal_rank(Word session) {
    int rank = 0, ranks = 0;
    if (session) {
        int (*group_of)(Word, const char *, Word *) =
            dlsym(mpi.library, "PMPI_Group_from_session_pset");
        int (*rank_in)(Word, int *) = dlsym(mpi.library, "PMPI_Group_rank");
        int (*size_of)(Word, int *) = dlsym(mpi.library, "PMPI_Group_size");
        int (*free_group)(Word *) = dlsym(mpi.library, "PMPI_Group_free");
        Word world = 0;
        if (group_of(handle_at(session, 0), "mpi://WORLD", &world)) return;
        rank_in(world, &rank), size_of(world, &ranks), free_group(&world);
    } else {
        mpi.comm_rank(mpi.world, &rank), mpi.comm_size(mpi.world, &ranks);
    }
    journal("rank %d %d", rank, ranks);
}

static void start_tracing(const char *folder, int call, int64_t called_ns, Word session) {
    static Event events[MOST_EVENTS];
    const char *path = open_journal(folder);
    if (!path) {
        fprintf(stderr, "solvemeter: a rank cannot write in %s: %s\n", folder, strerror(errno));
        return;
    }
    journal_place();
    const char *failure = solvemeter_redirect();
    if (failure) return journal("untraced %s", failure);
    journal("mpi %s", mpi.version);
    journal_rank(session);

    int count = read_events(folder, events);
    Thread *thread = start_recording((Settings){path, true, false, count, events});
    if (!thread) return journal("untraced its bursts cannot be written: %s", strerror(errno));
    for (int event = 0; event < count; event++)
        journal("event %d", thread->descriptors[event] < 0 ? -thread->descriptors[event] : 0);
    // What came before MPI's start was not watched, so its row has an empty burst.
    thread->start_ns = called_ns, thread->start_counts.is_known = false;
    end_burst(thread, call, called_ns);
    leave_call(thread, 0);
}

// Where MPI is loaded with the program, this comes before it can note a function's address.
__attribute__((constructor)) static void redirect_early(void) {
    if (getenv("SOLVEMETER_TRACE_FOLDER") && dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"))
        solvemeter_redirect();
    dlerror();  // The program should find no error of ours.
}

static int start_mpi(const char *name, int call, Word first, Word second, Word third, Word fourth) {
    static bool is_starting, has_started;
    Starter start = dlsym(RTLD_NEXT, name) ?: dlsym(find_mpi_library() ?: RTLD_NEXT, name);
    if (!start) return -1;
    // Another tool's MPI_Init, or Fortran's, comes back here with PMPI_Init.
    if (is_starting) return start(first, second, third, fourth);

    Thread *thread = recording_thread();
    if (thread) enter_call(thread, call);
    int64_t called_ns = wall_ns();
    is_starting = true;
    int error = start(first, second, third, fourth);
    is_starting = false;
    if (thread) leave_call(thread, 0);

    const char *folder = getenv("SOLVEMETER_TRACE_FOLDER");
    if (!error && !has_started && folder)
        start_tracing(folder, call, called_ns, call == CODE_MPI_Session_init ? third : 0);
    has_started |= !error;
    return error;
}

#define STAND_IN(name, call)                                             \
    EXPORTED int name(Word first, Word second, Word third, Word fourth) { \
        return start_mpi(#name, call, first, second, third, fourth);      \
    }

STAND_IN(MPI_Init, CODE_MPI_Init)
STAND_IN(PMPI_Init, CODE_MPI_Init)
STAND_IN(MPI_Init_thread, CODE_MPI_Init_thread)
STAND_IN(PMPI_Init_thread, CODE_MPI_Init_thread)
STAND_IN(MPI_Session_init, CODE_MPI_Session_init)
STAND_IN(PMPI_Session_init, CODE_MPI_Session_init)
