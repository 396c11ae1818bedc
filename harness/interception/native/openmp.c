// A process may hold several runtimes, such as the private copies in Python's wheels. So each
// function that is redirected gets a stand-in of its own, which finds the original in `hooks`.
//
// All arguments are integers or pointers. A stand-in passes on twelve, which is the most that any
// of the functions takes, and the original ignores those that it does not have.
#include "openmp.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "redirect.h"
#include "teams.h"

// These macros expand `EACH` for 8, 64 or 512 octal numbers that start with the digits `n`.
#define TIMES_8(EACH, n) \
    EACH(n##0) EACH(n##1) EACH(n##2) EACH(n##3) EACH(n##4) EACH(n##5) EACH(n##6) EACH(n##7)
#define TIMES_64(EACH, n)                                                           \
    TIMES_8(EACH, n##0) TIMES_8(EACH, n##1) TIMES_8(EACH, n##2) TIMES_8(EACH, n##3) \
    TIMES_8(EACH, n##4) TIMES_8(EACH, n##5) TIMES_8(EACH, n##6) TIMES_8(EACH, n##7)
#define TIMES_512(EACH, n)                                                              \
    TIMES_64(EACH, n##0) TIMES_64(EACH, n##1) TIMES_64(EACH, n##2) TIMES_64(EACH, n##3) \
    TIMES_64(EACH, n##4) TIMES_64(EACH, n##5) TIMES_64(EACH, n##6) TIMES_64(EACH, n##7)

enum { RUNTIMES = 8, HOOKS = 512, TASK_BODIES = 1024 };

typedef Word (*Function)(Word, ...);

typedef struct {
    void *library;
    uintptr_t start, end;  // the addresses between which its code lies
    int (*thread_num)(void), (*num_threads)(void);
    // The functions of LLVM's and Intel's runtimes that start a region, and call its body.
    Function fork_call;
    int (*invoke)(Word body, int thread, int index, int count, Word *arguments, void **frame);
} Runtime;

typedef struct Hook Hook;
typedef Word (*Handler)(const Hook *hook, Word *arguments, void *caller);
struct Hook {
    Handler handle;
    Function original;
    const Runtime *runtime;
};

// A region, with the body that the program gave it and that body's arguments.
typedef struct Fork {
    Word reductions;  // GOMP_parallel_reductions reads the first word of a body's data.
    const Runtime *runtime;
    Word body, data, *arguments;
    int count;
    Region region;
    struct Fork *outer;
} Fork;

static Runtime runtimes[RUNTIMES];
static Hook hooks[HOOKS];
static int runtime_count, hook_count;
static bool is_tracing;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

static bool is_within(const Runtime *runtime, uintptr_t address) {
    return runtime->start <= address && address < runtime->end;
}

static Word pass_on(const Hook *hook, const Word *a) {
    return hook->original(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
}

static Word wait_for_threads(const Hook *hook, Word *arguments, void *caller) {
    bool was_working = pause_work();
    Word result = pass_on(hook, arguments);
    if (was_working) resume_work(NULL);
    return result;
}

static Word wait_for_lock(const Hook *hook, Word *arguments, void *caller) {
    bool was_working = pause_work();
    Word result = pass_on(hook, arguments);
    if (was_working) resume_work(caller);
    return result;
}

// A waiting thread may run tasks, so the body of each task construct gets a stand-in too. That
// leaves a task's data alone, whose layout the runtimes depend on.
static _Atomic Word task_bodies[TASK_BODIES];

static __attribute__((noinline)) Word run_task(Word first, Word second, int number) {
    bool was_waiting = resume_work(NULL);
    Word result = ((Word (*)(Word, Word))task_bodies[number])(first, second);
    if (was_waiting) pause_work();
    return result;
}

#define TASK(n) static Word task_##n(Word first, Word second) { return run_task(first, second, n); }
#define TASK_NAME(n) task_##n,
TIMES_512(TASK, 00) TIMES_512(TASK, 01)
static Word (*const tasks[])(Word, Word) = {TIMES_512(TASK_NAME, 00) TIMES_512(TASK_NAME, 01)};

static Word task_for(Word body) {
    size_t slot = (uintptr_t)body / 16 % TASK_BODIES;
    for (int probe = 0; body && probe < TASK_BODIES; probe++, slot = (slot + 1) % TASK_BODIES) {
        Word vacant = 0;
        if (!task_bodies[slot]) atomic_compare_exchange_strong(&task_bodies[slot], &vacant, body);
        if (task_bodies[slot] == body) return (Word)tasks[slot];
    }
    if (body) abandon_teams();
    return body;
}

static Word gcc_task(const Hook *hook, Word *arguments, void *caller) {
    enum { HAS_DEPENDENCES = 8 };
    arguments[0] = task_for(arguments[0]);
    bool may_wait = !(uint8_t)arguments[5] && arguments[6] & HAS_DEPENDENCES;  // It has `if (0)`.
    return may_wait ? wait_for_threads(hook, arguments, caller) : pass_on(hook, arguments);
}

static Word gcc_taskloop(const Hook *hook, Word *arguments, void *caller) {
    arguments[0] = task_for(arguments[0]);
    return wait_for_threads(hook, arguments, caller);
}

static Word llvm_task(const Hook *hook, Word *arguments, void *caller) {
    arguments[5] = task_for(arguments[5]);
    return pass_on(hook, arguments);
}

static int join(Fork *fork) {
    int size = fork->runtime->num_threads();
    join_region(&fork->region, fork->runtime->thread_num(), size);
    return size;
}

static void run_gcc_body(Fork *fork) {
    int size = join(fork);
    ((void (*)(Word))fork->body)(fork->data);
    leave_region(size);
}

// Returns an address that stands for a region in the code. A region that shares no variables may be
// started by a tail call, whose return address is in another function.
static void *place_of(const Fork *fork, void *caller) {
    bool is_reliable = (fork->data || fork->count) && !is_within(fork->runtime, (uintptr_t)caller);
    return is_reliable ? caller : (char *)fork->body + 1;
}

// Opens a region of GCC's, and replaces its body and data among the arguments.
static bool open_gcc_region(Fork *fork, const Hook *hook, Word *arguments, void *caller) {
    fork->runtime = hook->runtime, fork->body = arguments[0], fork->data = arguments[1];
    if (!open_region(&fork->region, place_of(fork, caller))) return false;
    arguments[0] = (Word)run_gcc_body, arguments[1] = (Word)fork;
    return true;
}

static Word run_gcc_region(Fork *fork, const Hook *hook, Word *arguments, void *caller) {
    bool is_open = open_gcc_region(fork, hook, arguments, caller);
    Word result = pass_on(hook, arguments);
    if (is_open) close_region(&fork->region);
    return result;
}

static Word gcc_parallel(const Hook *hook, Word *arguments, void *caller) {
    return run_gcc_region(&(Fork){0}, hook, arguments, caller);
}

static Word gcc_reductions(const Hook *hook, Word *arguments, void *caller) {
    return run_gcc_region(&(Fork){*(Word *)arguments[1]}, hook, arguments, caller);
}

// Before GCC 4.9, one call starts a team, the program runs the body itself, and another call ends
// the team. These are the regions that the calling thread has started in that way.
static __thread Fork *started;

static Word gcc_start(const Hook *hook, Word *arguments, void *caller) {
    Fork *fork = calloc(1, sizeof *fork);
    if (!fork) abort();  // The runtime, too, ends the program if it gets no memory for a team.
    fork->outer = started, started = fork;
    bool is_open = open_gcc_region(fork, hook, arguments, caller);
    Word result = pass_on(hook, arguments);
    if (is_open) join(fork);
    return result;
}

static Word gcc_end(const Hook *hook, Word *arguments, void *caller) {
    Fork *fork = started;
    if (!fork) return pass_on(hook, arguments);  // The region began before MPI did.
    started = fork->outer;
    leave_region(hook->runtime->num_threads());
    Word result = pass_on(hook, arguments);
    close_region(&fork->region), free(fork);
    return result;
}

static void run_llvm_body(int *thread, int *index, Fork *fork) {
    void *frame;
    int size = join(fork);
    fork->runtime->invoke(fork->body, *thread, *index, fork->count, fork->arguments, &frame);
    leave_region(size);
}

// Stands in for __kmpc_fork_call, which has an argument for each variable that the region shares.
static void llvm_parallel(const Runtime *runtime, Word source, int count, Word body, va_list shared,
                          void *caller) {
    Word arguments[count + 1];
    for (int each = 0; each < count; each++) arguments[each] = va_arg(shared, Word);
    Fork fork = {.runtime = runtime, .body = body, .arguments = arguments, .count = count};
    // The runtime keeps its own helper threads in a region, where they do not work.
    bool is_open = !is_within(runtime, body) && open_region(&fork.region, place_of(&fork, caller));
    runtime->fork_call(source, 1, run_llvm_body, &fork);
    if (is_open) close_region(&fork.region);
}

#define FORK(n)                                                                                 \
    static void fork_##n(Word source, int count, Word body, ...) {                              \
        va_list shared;                                                                         \
        va_start(shared, body);                                                                 \
        llvm_parallel(&runtimes[n], source, count, body, shared, __builtin_return_address(0));  \
        va_end(shared);                                                                         \
    }
#define FORK_NAME(n) fork_##n,
TIMES_8(FORK, 0)
static void *const forks[] = {TIMES_8(FORK_NAME, 0)};

#define STAND_IN(n)                                                                          \
    static Word stand_in_##n(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, \
                             Word i, Word j, Word k, Word l) {                               \
        Word arguments[] = {a, b, c, d, e, f, g, h, i, j, k, l};                             \
        return hooks[n].handle(&hooks[n], arguments, __builtin_return_address(0));           \
    }
#define STAND_IN_NAME(n) stand_in_##n,
TIMES_512(STAND_IN, 0)
static void *const stand_ins[] = {TIMES_512(STAND_IN_NAME, 0)};

// The first pattern that matches a function's name decides its handler.
static const struct {
    Handler handle;
    const char *pattern;
} handlers[] = {
    {gcc_end, "GOMP_parallel_end"},
    {gcc_start, "GOMP_parallel*_start"},
    {gcc_reductions, "GOMP_parallel_reductions"},
    {gcc_parallel, "GOMP_parallel?(_loop_*|_sections)"},
    {gcc_task, "GOMP_task"},
    {gcc_taskloop, "GOMP_taskloop?(_ull)"},
    {llvm_task, "__kmpc_omp_task_alloc"},
    {wait_for_threads, "GOMP_@(barrier|loop_end|sections_end)?(_cancel)"},
    {wait_for_threads, "GOMP_@(single_copy_*|taskwait|taskwait_depend|taskgroup_end)"},
    {wait_for_threads, "GOMP_workshare_task_reduction_unregister"},
    {wait_for_threads, "__kmpc_@(barrier*|cancel_barrier|copyprivate*|reduce*|end_reduce)"},
    {wait_for_threads, "__kmpc_@(omp_taskwait*|omp_wait_deps|end_taskgroup|taskloop*)"},
    {wait_for_lock, "GOMP_@(critical|critical_name|atomic|ordered)_start"},
    {wait_for_lock, "GOMP_@(loop?(_ull)_ordered_*_next|doacross?(_ull)_wait)"},
    {wait_for_lock, "__kmpc_@(critical*|ordered|dispatch_fini_*|doacross_wait)"},
    {wait_for_lock, "@(omp|__kmpc)_set?(_nest)_lock?(_)"},
};

static Handler handler_for(const char *name) {
    if (strncmp(name, "GOMP_", 5) && strncmp(name, "__kmpc_", 7) && strncmp(name, "omp_set_", 8))
        return NULL;
    for (size_t each = 0; each < sizeof handlers / sizeof *handlers; each++)
        if (!fnmatch(handlers[each].pattern, name, FNM_EXTMATCH)) return handlers[each].handle;
    return NULL;
}

// Finds the addresses between which a runtime is loaded. Its dlopen handle is its link map.
static int find_extent(struct dl_phdr_info *object, size_t size, void *wanted) {
    Runtime *runtime = wanted;
    if (object->dlpi_addr != ((struct link_map *)runtime->library)->l_addr) return 0;
    runtime->start = object->dlpi_addr + 1;
    for (const Elf64_Phdr *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum;
         part++)
        if (part->p_type == PT_LOAD)
            runtime->end = object->dlpi_addr + part->p_vaddr + part->p_memsz;
    return 1;
}

// Returns the stand-in for a function of the runtime that was added last.
static void *stand_in_for(const char *name, uintptr_t address) {
    const Runtime *runtime = &runtimes[runtime_count - 1];
    if (runtime->invoke && address == (uintptr_t)runtime->fork_call)
        return forks[runtime_count - 1];
    Handler handle = handler_for(name);
    if (!handle || !is_within(runtime, address)) return NULL;
    // LLVM's runtime calls these functions itself, for the regions that GOMP_parallel starts.
    if (runtime->invoke && (handle == gcc_start || handle == gcc_end)) return NULL;
    for (int each = 0; each < hook_count; each++)
        if ((uintptr_t)hooks[each].original == address) return stand_ins[each];
    if (hook_count == HOOKS) return abandon_teams();
    hooks[hook_count] = (Hook){handle, (Function)address, runtime};
    return stand_ins[hook_count++];
}

// Redirects the library at `path` if it is a runtime. The handle stays open, so that the originals
// remain valid.
static void add_runtime(const char *path) {
    void *library = strstr(basename(path), "omp") ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!library) return;
    Runtime runtime = {
        library, 0, 0, dlsym(library, "omp_get_thread_num"), dlsym(library, "omp_get_num_threads"),
        dlsym(library, "__kmpc_fork_call"), dlsym(library, "__kmp_invoke_microtask"),
    };
    dl_iterate_phdr(find_extent, &runtime);
    bool is_new = runtime.num_threads && is_within(&runtime, (uintptr_t)runtime.thread_num);
    pthread_mutex_lock(&adding);
    for (int each = 0; each < runtime_count; each++) is_new &= runtimes[each].library != library;
    if (is_new && runtime_count == RUNTIMES) abandon_teams(), is_new = false;
    if (is_new) runtimes[runtime_count++] = runtime;
    if (is_new) redirect_library((Redirection){library, stand_in_for});
    pthread_mutex_unlock(&adding);
    if (!is_new) dlclose(library);
}

void trace_openmp(void) {
    start_teams();
    is_tracing = true;
    for (struct link_map *map = _r_debug.r_map; map; map = map->l_next) add_runtime(map->l_name);
    dlerror();
}

void notice_library(void *address) {
    Dl_info home;
    if (!is_tracing || !recording) return;
    int earlier_errno = errno;
    if (dladdr(address, &home)) add_runtime(home.dli_fname);
    dlerror();
    errno = earlier_errno;
}
