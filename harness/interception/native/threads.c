#include "threads.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "journal.h"
#include "polls.h"

int recording;
Thread *threads;
__thread Thread *this_thread;

static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t leaves_at_exit;
static Settings settings;
static char path[PATH_MAX];
static int logs, failures;
static __thread int failed_recording;

static void close_instruments(Thread *thread) {
    close_cpu_clock(&thread->cpu);
    while (thread->opened_events--)
        if (thread->descriptors[thread->opened_events] >= 0)
            close(thread->descriptors[thread->opened_events]);
    thread->opened_events = 0;
    thread->counters = (Counters){0};
}

static void open_instruments(Thread *thread) {
    open_cpu_clock(&thread->cpu, settings.of_whole_process && thread->number == 0);
    if (!settings.perf_events) return;
    thread->opened_events = settings.events;
    thread->counters = open_perf_group(settings.perf_events, settings.events, thread->descriptors);
}

// A later thread goes on in its log, so that short-lived ones do not make a file each.
static void leave_recording(void *leaving) {
    Thread *thread = leaving;
    pthread_mutex_lock(&joining);
    if (thread->recording == recording) close_wait(thread, wall_ns());
    close_instruments(thread);
    thread->is_alive = false, this_thread = NULL;
    pthread_mutex_unlock(&joining);
}

static Thread *vacant_thread(void) {
    for (Thread *thread = threads; thread; thread = thread->next)
        if (!thread->is_alive && (thread->number || thread->recording != recording)) return thread;
    Thread *thread = calloc(1, sizeof *thread);
    if (thread) thread->next = threads, thread->recording = -1, threads = thread;
    return thread;
}

static bool open_next_log(Thread *thread) {
    char name[PATH_MAX + 16];
    snprintf(name, sizeof name, "%s.%d", path, logs);
    close_log(&thread->log);
    if (!open_log(&thread->log, name, settings.events)) return false;
    if (!settings.keeps_files) unlink(name);
    thread->recording = recording, thread->number = logs++;
    return true;
}

static Thread *join(void) {
    Thread *thread = this_thread ?: vacant_thread();
    if (!thread || (thread->recording != recording && !open_next_log(thread))) return NULL;
    close_instruments(thread);
    open_instruments(thread);
    thread->is_alive = true, this_thread = thread;
    pthread_setspecific(leaves_at_exit, thread);
    thread->wait = (Wait){0}, thread->part = 0, thread->step = UNKNOWN;
    begin_burst(thread);
    thread->joined_ns = thread->start_ns;
    return thread;
}

Thread *join_recording(void) {
    if (!recording || failed_recording == recording) return NULL;
    pthread_mutex_lock(&joining);
    Thread *thread = recording ? join() : NULL;
    int cause = errno;
    if (recording && !thread) {
        failed_recording = recording, failures++;
        journal("unlogged %d", cause);
    }
    pthread_mutex_unlock(&joining);
    errno = cause;
    return thread;
}

Thread *start_recording(Settings wanted) {
    static int recordings;
    if (!recordings) pthread_key_create(&leaves_at_exit, leave_recording);
    pthread_mutex_lock(&joining);
    settings = wanted, logs = failures = 0, recording = ++recordings;
    snprintf(path, sizeof path, "%s", wanted.path);
    Thread *thread = join();
    if (!thread) recording = 0;
    pthread_mutex_unlock(&joining);
    return thread;
}

void stop_recording_and_close_log(void) {
    recording = 0;
    if (this_thread) close_instruments(this_thread), close_log(&this_thread->log);
}

int unlogged_threads(void) { return failures; }
