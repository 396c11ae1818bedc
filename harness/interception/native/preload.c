// The start of tracing in a process. When preloaded, the library replaces only the functions that
// initialise MPI, so it records nothing in a launcher, a shell or any other program without MPI.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bursts.h"
#include "journal.h"
#include "openmp.h"
#include "preload.h"
#include "redirect.h"
#include "sampler.h"
#include "traced_counters.h"

typedef int (*Starter)(Word, Word, Word, Word);

static bool watches_libraries;

// Records this process's rank. A program that starts only an MPI 4 session has no MPI_COMM_WORLD,
// so its rank comes from the session.
static void journal_rank(Word session) {
    int rank = 0, ranks = 0;
    if (session) {
        int (*group_of)(Word, const char *, Word *) =
            dlsym(mpi.library, "PMPI_Group_from_session_pset");
        if (!group_of(handle_at(session, 0), "mpi://WORLD", &mpi.session_world))
            mpi.group_rank(mpi.session_world, &rank), mpi.group_size(mpi.session_world, &ranks);
    } else {
        mpi.comm_rank(mpi.world, &rank), mpi.comm_size(mpi.world, &ranks);
    }
    journal("Seated", "%ld,%d,%d", wall_ns(), rank, ranks);
}

static void start_tracing(const char *folder, int call, int64_t called_ns, Word session) {
    if (!open_journal(folder)) {
        fprintf(stderr, "solvemeter: a rank cannot write in %s: %s\n", folder, strerror(errno));
        return;
    }
    const char *failure = solvemeter_redirect();
    if (failure) return journal_text("Untraced", failure);
    journal_text("Software", mpi.version);
    journal_rank(session);

    Counters counters = open_chosen_counters(create_collector());
    Thread *thread = start_recording(path_of_bursts(), (Settings){false, counters.events});
    if (!thread)
        return journal("Untraced", "\"its bursts cannot be written: %m\""), save_samples(true);
    thread->counters = counters, thread->caller = CALLER;
    start_sampling(), trace_openmp();
    // Nothing was recorded before MPI was initialised, so that call's row has an empty burst.
    thread->start_counts.is_known = false;
    end_burst(thread, call, wall_ns());
    thread->row->start_ns = thread->row->end_ns = called_ns, thread->row->cpu_ns = 0;
    leave_call(thread, 0);
    save_log(&thread->log);
    journal("Started", "%ld,%ld", thread->start_ns, clock_ns(CLOCK_PROCESS_CPUTIME_ID));
}

// If MPI is loaded with the program, redirect its functions before the program can save their
// addresses.
__attribute__((constructor)) static void redirect_early(void) {
    watches_libraries = getenv(FOLDER_VARIABLE);
    if (watches_libraries && dlsym(RTLD_DEFAULT, "PMPI_Comm_rank")) solvemeter_redirect();
    dlerror();  // Clear any error that the program might take for its own.
}

static int start_mpi(const char *name, int call, Word first, Word second, Word third, Word fourth);

// Each function that initialises MPI has a replacement, under its own name and under a private one.
// The private name has an address that no other library can override.
#define STARTERS(EACH)                                                           \
    EACH(MPI_Init, MPI_Init) EACH(PMPI_Init, MPI_Init)                           \
    EACH(MPI_Init_thread, MPI_Init_thread) EACH(PMPI_Init_thread, MPI_Init_thread) \
    EACH(MPI_Session_init, MPI_Session_init) EACH(PMPI_Session_init, MPI_Session_init)
#define STAND_IN(name, call)                                                  \
    static int own_##name(Word first, Word second, Word third, Word fourth) { \
        return start_mpi(#name, CODE_##call, first, second, third, fourth);   \
    }                                                                         \
    EXPORTED int name(Word, Word, Word, Word) __attribute__((alias("own_" #name)));
#define ENTRY(name, call) {#name, own_##name},

STARTERS(STAND_IN)

static struct {
    const char *name;
    Starter stand_in, original;  // The original is known only if MPI was loaded by dlopen.
} starters[] = {STARTERS(ENTRY) {NULL}};

// A program that opens MPI with dlopen looks functions up in that library, which bypasses the
// replacements. Every shared library calls this hook of gprof's as it is initialised, before dlopen
// returns, so MPI's symbols are redirected here. Wrapping dlopen itself would change where it
// searches.
EXPORTED void __gmon_start__(void) {
    notice_library(__builtin_return_address(0));
    Dl_info caller;
    if (!watches_libraries || mpi.library || !dladdr(__builtin_return_address(0), &caller)) return;
    if (strncmp(basename(caller.dli_fname), "libmpi", 6)) return;
    int earlier_errno = errno;
    if ((mpi.library = open_if_mpi(caller.dli_fname))) {
        for (int entry = 0; starters[entry].name; entry++)
            starters[entry].original =
                redefine_in_mpi(starters[entry].name, starters[entry].stand_in);
        redirect_calls();
    }
    dlerror();
    errno = earlier_errno;
}

static Starter next_starter(const char *name) {
    Starter next = dlsym(RTLD_NEXT, name) ?: dlsym(find_mpi_library() ?: RTLD_NEXT, name);
    for (int entry = 0; starters[entry].name; entry++)
        if (next == starters[entry].stand_in) return starters[entry].original;
    return next;
}

static int start_mpi(const char *name, int call, Word first, Word second, Word third, Word fourth) {
    static bool is_starting, has_started;
    Starter start = next_starter(name);
    if (!start) return -1;
    // Another tool's MPI_Init, or Fortran's, calls PMPI_Init and so enters this function again.
    if (is_starting) return start(first, second, third, fourth);

    Thread *thread = recording_thread(OWN_FRAME);
    if (thread) enter_call(thread, call, CALLER);
    int64_t called_ns = wall_ns();
    const char *folder = getenv(FOLDER_VARIABLE);
    if (!has_started && folder) choose_counters(folder);
    is_starting = true;
    int error = start(first, second, third, fourth);
    is_starting = false;
    if (thread) leave_call(thread, 0);

    int earlier_errno = errno;
    if (!error && !has_started && folder)
        start_tracing(folder, call, called_ns, call == CODE_MPI_Session_init ? third : 0);
    has_started |= !error;
    errno = earlier_errno;
    return error;
}
