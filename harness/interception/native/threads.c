#include "threads.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "contexts.h"
#include "definitions.h"
#include "journal.h"
#include "polls.h"
#include "transfers.h"

// Later threads get small buffers, since they rarely make many calls and there may be thousands.
enum { FIRST_LOG_BYTES = 256 * 1024, LATER_LOG_BYTES = 32 * 1024 };

int recording;
Thread *threads;
__thread Thread *this_thread;

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t leaves_at_exit;
static Settings settings;
static int logs, failures;
static Counters orphaned;  // The thread that read these has ended, and the next to join takes over.
static Thread *others;     // This stands for the threads that compute during another's MPI calls.
static __thread int failed_recording;

static void close_instruments(Thread *thread) {
    close_cpu_clock(&thread->cpu);
    thread->counters = (Counters){0}, thread->overlap.is_known = false;
    thread->overlap.total_ns = 0;
}

// Runs when a thread exits. A later thread continues in its log, so that short-lived threads do not
// take a buffer each.
static void leave_recording(void *leaving) {
    Thread *thread = leaving;
    pthread_mutex_lock(&joining);
    if (thread->recording == recording) close_wait(thread, wall_ns()), save_logs();
    if (thread->recording == recording && thread->counters.events) orphaned = thread->counters;
    close_instruments(thread);
    thread->is_alive = false, this_thread = NULL;
    pthread_mutex_unlock(&joining);
}

// Returns an unused state. With `may_continue`, it may have the log of a thread that has ended.
static Thread *vacant_thread(bool may_continue) {
    for (Thread *thread = threads; thread; thread = thread->next) {
        bool is_usable = thread->recording != recording || (may_continue && thread->number);
        if (!thread->is_alive && is_usable) return thread;
    }
    Thread *thread = calloc(1, sizeof *thread);
    if (thread) thread->next = threads, thread->recording = -1, threads = thread;
    return thread;
}

static bool open_next_log(Thread *thread) {
    int columns = settings.events ? settings.events + 1 : 0;  // One is for the counted CPU time.
    size_t bytes = logs ? LATER_LOG_BYTES : FIRST_LOG_BYTES;
    if (!open_log(&thread->log, (Label){"bursts with sites", logs, sizeof(Row), columns}, bytes))
        return false;
    thread->recording = recording, thread->number = logs++;
    return true;
}

static bool open_logs_of(Thread *thread) {
    Label label = {"transfers", logs, sizeof(Transfer)};
    size_t bytes = (logs ? LATER_LOG_BYTES : FIRST_LOG_BYTES) / 2;
    return open_log(&thread->transfers, label, bytes) && open_next_log(thread);
}

static Thread *join(void) {
    Thread *thread = this_thread ?: vacant_thread(true);
    if (!thread || (thread->recording != recording && !open_logs_of(thread))) return NULL;
    define("thread", "%d,%ld", thread->number, syscall(SYS_gettid));
    close_instruments(thread);
    open_cpu_clock(&thread->cpu, settings.of_whole_process && thread->number == 0);
    thread->counters = orphaned, orphaned = (Counters){0};
    thread->is_alive = true, this_thread = thread;
    pthread_setspecific(leaves_at_exit, thread);
    thread->wait = (Wait){0}, thread->part = 0, thread->step = UNKNOWN;
    thread->stack_end = 0;  // The state may have been that of a thread that has ended.
    begin_burst(thread);
    thread->joined_ns = thread->start_ns;
    return thread;
}

static void note_unlogged_thread(void) {
    if (!failures++) journal_text("Gap", "the bursts of a thread could not be written");
}

Log *log_of_other_threads(void) {
    if (!others && !failures) {
        int earlier_errno = errno;
        pthread_mutex_lock(&joining);
        Thread *thread = recording ? vacant_thread(false) : NULL;
        if (thread && open_next_log(thread)) thread->is_alive = true, others = thread;
        else if (recording) note_unlogged_thread();
        pthread_mutex_unlock(&joining);
        errno = earlier_errno;
    }
    return others ? &others->log : NULL;
}

Thread *join_recording(void) {
    if (!recording || failed_recording == recording) return NULL;
    int earlier_errno = errno;
    pthread_mutex_lock(&joining);
    Thread *thread = recording ? join() : NULL;
    if (recording && !thread) failed_recording = recording, note_unlogged_thread();
    pthread_mutex_unlock(&joining);
    errno = earlier_errno;
    return thread;
}

// A forked child must not record: it shares its parent's logs, and lacks perf's mapped pages.
static void record_nothing_in_child(void) {
    recording = 0, this_thread = NULL, threads = NULL;
    pthread_setspecific(leaves_at_exit, NULL);
    forget_journal(), forget_logs();
}

Thread *start_recording(const char *path, Settings wanted) {
    static int recordings;
    if (!recordings) {
        pthread_key_create(&leaves_at_exit, leave_recording);
        pthread_atfork(NULL, NULL, record_nothing_in_child);
        atexit(save_logs);
    }
    pthread_mutex_lock(&joining);
    settings = wanted, logs = failures = 0, recording = ++recordings, orphaned = (Counters){0};
    if (others) others->is_alive = false, others = NULL;
    use_log_file(path);
    Thread *thread = open_definitions() ? (forget_sites(), forget_contexts(), join()) : NULL;
    if (!thread) recording = 0;
    pthread_mutex_unlock(&joining);
    return thread;
}

void stop_recording(void) {
    recording = 0;
    close_definitions();
    Thread *thread = this_thread;
    if (thread) close_instruments(thread), close_log(&thread->log), close_log(&thread->transfers);
    use_log_file(NULL);
}

int unlogged_threads(void) { return failures; }
