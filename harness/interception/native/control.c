// What a Python program does to the recording of its own process; library.py declares it.
#include <errno.h>

#include "journal.h"
#include "polls.h"
#include "requests.h"

// Whether `solvemeter trace` records this process already.
EXPORTED bool solvemeter_is_traced(void) { return has_journal() && recording; }

// Returns 0, or an errno. The logs lose their names at once, so no end leaves them behind.
EXPORTED int solvemeter_start(const char *path, int events, bool of_whole_process) {
    forget_all();
    return start_recording((Settings){path, false, of_whole_process, events, NULL}) ? 0 : errno;
}

EXPORTED void solvemeter_stop(void) { stop_recording_and_close_log(); }

// The descriptor of a thread's log in this recording, or -1.
EXPORTED int solvemeter_log(int number) {
    for (Thread *thread = threads; thread; thread = thread->next)
        if (thread->recording == recording && thread->number == number)
            return thread->log.descriptor;
    return -1;
}

EXPORTED int solvemeter_unlogged_threads(void) { return unlogged_threads(); }

// Whether the calling thread counts that event of the trace.
EXPORTED bool solvemeter_counts(int event) {
    const Thread *thread = this_thread;
    return thread && event < thread->opened_events && thread->descriptors[event] >= 0;
}

// The counters of the calling thread, which is paused.
EXPORTED void solvemeter_count(Reader read, int handle, int events) {
    if (!this_thread) return;
    this_thread->counters = (Counters){read, handle, events};
    this_thread->counted_at_ns = 0;
}

// Ends the calling thread's burst, and returns when. Until it resumes, its calls are not seen.
EXPORTED int64_t solvemeter_pause(int call) {
    Thread *thread = recording_thread();
    if (!thread) return wall_ns();
    enter_call(thread, call);
    return thread->row->end_ns;
}

// Its bursts get this label from now on.
EXPORTED void solvemeter_resume(int part, int step) {
    Thread *thread = this_thread;
    if (!thread || !thread->is_in_call || !thread->log.head) return;
    thread->part = part, thread->step = step;
    leave_call(thread, 0);
}

EXPORTED void solvemeter_mark_phase(int64_t time_ns, const char *name) {
    journal_phase(time_ns, name);
}
