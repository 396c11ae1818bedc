#include "sampler.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "definitions.h"
#include "instruments.h"
#include "libraries.h"
#include "preload.h"

enum {
    // Each collection takes a rank's core for a moment. So they are frequent only for a while after
    // threads have come or gone.
    UNSETTLED_PAUSE_NS = 20000000, SETTLED_PAUSE_NS = 100000000, SETTLING_NS = 500000000,
    RING_NS = 250000000,  // A ring has room for the samples of this much CPU time.
    // Rings count towards perf's limit on locked memory. So beyond this many threads, only those
    // that compute get one, and not those of an idle pool.
    EAGER_THREADS = 4,
    LOG_BYTES = 32 * 1024,
};
// The values of `library` that are no library's number.
enum { NOT_SAMPLED = -1, UNKNOWN_CODE = 0 };

// A row of the log. Both durations end at `time_ns`, and begin at the thread's previous row.
typedef struct {
    int64_t time_ns, offset;
    float elapsed_ns, cpu_ns;
    int32_t thread_id, library;
} Sample;

// What perf appends to a ring for a sample.
typedef struct {
    struct perf_event_header header;
    uint64_t address;
    int64_t time_ns, count_ns;
} Record;

typedef struct Sampled {
    pid_t id;
    Ring *ring;
    int64_t logged_at_ns, count_ns;  // the time and the event's count at its last row
    int64_t clock_ns;                // its CPU clock at the last collection
    int64_t unsampled_ns;            // CPU time without a ring that is not logged yet
    bool has_lost_samples;
    struct Sampled *next;
} Sampled;

static int64_t period_ns;
static int failure;  // the errno that prevents all sampling, or 0
static pid_t collector_id;
static sem_t has_id;
// This is held during a collection. It guards all that follows.
static pthread_mutex_t collecting = PTHREAD_MUTEX_INITIALIZER;
static enum { WAITING, SAMPLING, STOPPED } state;
static Log samples;
static Sampled *sampled;
static Sampled short_lived;  // This stands for the threads that ended before they were found.
static int thread_count;
static int64_t collected_at_ns, unsettled_at_ns;
static uint64_t unloads;
static int32_t known_libraries;  // how many libraries were known after the last collection

// Returns the CPU time of a thread of this process, or UNKNOWN if it has ended. The clock's number
// is the one that pthread_getcpuclockid would give.
static int64_t cpu_ns_of(pid_t thread) {
    struct timespec time;
    if (clock_gettime(~(unsigned)thread << 3 | 6, &time)) return UNKNOWN;
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

// Starts sampling a thread. Returns 0, or an errno.
static int open_samples(Sampled *thread) {
    struct perf_event_attr attributes = {
        .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_CPU_CLOCK, .sample_period = period_ns,
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TIME | PERF_SAMPLE_READ,
        .exclude_kernel = true, .exclude_hv = true, .use_clockid = true, .clockid = CLOCK_MONOTONIC,
    };
    size_t page = getpagesize(), bytes = page;
    while (bytes < RING_NS / period_ns * sizeof(Record)) bytes *= 2;
    thread->logged_at_ns = wall_ns();
    int descriptor = open_event(attributes, thread->id, -1, -1);
    if (descriptor < 0) return -descriptor;
    // The mapping keeps the event alive, so no descriptor is taken from the program.
    void *ring = mmap(NULL, page + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    close(descriptor);
    if (ring == MAP_FAILED) return ENOMEM;
    return thread->ring = ring, 0;
}

static void log_row(Sampled *thread, int64_t time_ns, int64_t cpu_ns, int library, int64_t offset) {
    *(Sample *)next_row(&samples) =
        (Sample){time_ns, offset, time_ns - thread->logged_at_ns, cpu_ns, thread->id, library};
    keep_row(&samples, thread->logged_at_ns = time_ns);
}

// `may_be_stale` says that a library was unloaded since the last collection. The sample may have
// been taken in that one, even if a library that is new since then has its address.
static void log_sample(Sampled *thread, const Record *record, bool may_be_stale) {
    const Library *library = library_at(record->address);
    if (library && may_be_stale && library->number > known_libraries) library = NULL;
    if (!library) may_be_stale |= notice_unloading() != unloads;  // It may have gone just now.
    bool is_lost = thread->has_lost_samples || (may_be_stale && !library);
    int number = is_lost ? NOT_SAMPLED : library ? library->number : UNKNOWN_CODE;
    log_row(thread, record->time_ns, record->count_ns - thread->count_ns, number,
            number > 0 ? record->address - library->base : 0);
    thread->count_ns = record->count_ns, thread->has_lost_samples = false;
}

static void empty_ring(Sampled *thread, bool may_be_stale) {
    Ring *ring = thread->ring;
    const uint64_t *words = (uint64_t *)((char *)ring + ring->data_offset);
    uint64_t tail = ring->data_tail, head = __atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE);
    while (tail < head) {
        union { Record record; uint64_t words[sizeof(Record) / 8]; } copy;
        for (size_t word = 0; word < sizeof copy / 8; word++)
            copy.words[word] = words[(tail / 8 + word) % (ring->data_size / 8)];
        tail += copy.record.header.size;
        // Any other record says that the ring was full, or that the kernel throttled the event.
        if (copy.record.header.type != PERF_RECORD_SAMPLE) thread->has_lost_samples = true;
        else log_sample(thread, &copy.record, may_be_stale);
    }
    __atomic_store_n(&ring->data_tail, tail, __ATOMIC_RELEASE);
}

// Adds to the CPU time that a thread has used without a ring. Logs it, and returns true, once it
// amounts to a sample.
static bool add_unsampled(Sampled *thread, int64_t cpu_ns, int64_t now_ns) {
    if ((thread->unsampled_ns += cpu_ns) < period_ns) return false;
    thread->logged_at_ns = collected_at_ns, unsettled_at_ns = now_ns;
    log_row(thread, now_ns, thread->unsampled_ns, NOT_SAMPLED, 0);
    thread->unsampled_ns = 0;
    return true;
}

static Sampled *add_thread(pid_t id) {
    Sampled *thread = sampled;
    while (thread && thread->id != id) thread = thread->next;
    if (thread || !(thread = calloc(1, sizeof *thread))) return NULL;
    thread->id = id, thread->next = sampled, thread_count++, unsettled_at_ns = wall_ns();
    return sampled = thread;
}

// Adds the threads that are new. Listing them takes a descriptor for a moment, so first their
// number is compared. A directory has two links more than it has subdirectories.
static void find_threads(void) {
    struct stat tasks;
    if (stat("/proc/self/task", &tasks) || (int)tasks.st_nlink - 2 == thread_count + 1) return;
    DIR *listing = opendir("/proc/self/task");
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        pid_t id = atoi(entry->d_name);
        if (id && id != collector_id && cpu_ns_of(id) != UNKNOWN) add_thread(id);
    }
    if (listing) closedir(listing);
}

static void remove_thread(Sampled **link) {
    Sampled *thread = *link;
    if (thread->ring) munmap(thread->ring, thread->ring->data_offset + thread->ring->data_size);
    *link = thread->next, thread_count--;
    free(thread);
}

static int64_t cpu_ns_of_program(void) {
    int64_t own_ns = cpu_ns_of(collector_id);
    return clock_ns(CLOCK_PROCESS_CPUTIME_ID) - own_ns;
}

// Logs all samples so far. CPU time that no ring has seen is logged too, so that the shares of the
// functions stay true.
static void collect(void) {
    uint64_t earlier_unloads = unloads;
    unloads = notice_unloading();
    find_threads();
    // The process's clock is read before its threads', so no time is unexplained by mistake.
    int64_t now_ns = wall_ns(), program_ns = cpu_ns_of_program();
    int64_t unexplained_ns = program_ns - short_lived.clock_ns;
    for (Sampled **link = &sampled, *thread; (thread = *link);) {
        int64_t thread_ns = cpu_ns_of(thread->id), earlier_count_ns = thread->count_ns;
        if (thread->ring) empty_ring(thread, unloads != earlier_unloads);
        if (thread_ns < thread->clock_ns) {
            unexplained_ns -= thread->count_ns - earlier_count_ns;
            remove_thread(link);
            continue;
        }
        int64_t used_ns = thread_ns - thread->clock_ns;
        bool is_eager = !thread->logged_at_ns && thread_count <= EAGER_THREADS;
        if (!thread->ring && (add_unsampled(thread, used_ns, now_ns) || is_eager))
            open_samples(thread);
        unexplained_ns -= used_ns, thread->clock_ns = thread_ns, link = &thread->next;
    }
    add_unsampled(&short_lived, unexplained_ns, now_ns);
    short_lived.clock_ns = program_ns, collected_at_ns = now_ns, known_libraries = last_library();
}

static void hold_collector(void) { pthread_mutex_lock(&collecting); }

static void release_collector(void) { pthread_mutex_unlock(&collecting); }

static void *run_collector(void *unused) {
    pthread_setname_np(pthread_self(), "solvemeter");
    collector_id = syscall(SYS_gettid), sem_post(&has_id);
    for (bool is_needed = true, is_settled = false; is_needed; release_collector()) {
        int pause_ns = is_settled ? SETTLED_PAUSE_NS : UNSETTLED_PAUSE_NS;
        nanosleep(&(struct timespec){.tv_nsec = pause_ns}, NULL);
        hold_collector();
        if (state == SAMPLING) collect();
        is_needed = state != STOPPED;
        is_settled = state == SAMPLING && collected_at_ns - unsettled_at_ns > SETTLING_NS;
    }
    return NULL;
}

pid_t create_collector(void) {
    int hertz = atoi(getenv(SAMPLING_VARIABLE) ?: "0");
    if (hertz <= 0) return 0;
    period_ns = 1000000000 / hertz;
    int trial = open_event(DUMMY_EVENT(.disabled = true), 0, -1, -1);
    if (trial < 0) return failure = -trial, 0;
    close(trial);

    sigset_t all, earlier;
    pthread_t collector;
    sem_init(&has_id, 0, 0), sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);  // No signal for the program may go to it.
    failure = pthread_create(&collector, NULL, run_collector, NULL);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    if (failure) return 0;
    pthread_detach(collector);
    while (sem_wait(&has_id) && errno == EINTR) continue;
    // A forked child must not inherit a lock of the dynamic linker that the collector holds.
    pthread_atfork(hold_collector, release_collector, release_collector);
    return collector_id;
}

void start_sampling(void) {
    if (!period_ns) return;
    hold_collector();
    Sampled *first = failure ? NULL : add_thread(syscall(SYS_gettid));
    if (first && !open_log(&samples, (Label){"code samples", 0, sizeof(Sample)}, LOG_BYTES))
        failure = errno;
    failure = failure ?: first ? open_samples(first) : ENOMEM;
    define("sampling", "%ld,%d", period_ns, failure);
    if (!failure) {
        find_threads();
        for (Sampled *thread = sampled; thread; thread = thread->next) {
            thread->clock_ns = cpu_ns_of(thread->id);
            if (thread != first && thread_count <= EAGER_THREADS) open_samples(thread);
        }
        short_lived.clock_ns = cpu_ns_of_program(), collected_at_ns = wall_ns();
        unloads = notice_unloading();
    }
    state = failure ? STOPPED : SAMPLING;
    release_collector();
}

void save_samples(bool are_last) {
    hold_collector();
    if (state == SAMPLING) collect(), save_log(&samples);
    while (are_last && sampled) remove_thread(&sampled);
    if (are_last) state = STOPPED;
    release_collector();
}
