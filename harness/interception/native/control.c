// The functions with which Python controls the recording of its own process. library.py declares
// their signatures.
#include <errno.h>

#include "journal.h"
#include "polls.h"
#include "requests.h"

// Returns the path of the file of bursts if `solvemeter trace` records this process, or else NULL.
EXPORTED const char *solvemeter_traced_into(void) {
    return has_journal() && recording ? path_of_bursts() : NULL;
}

// Starts recording into the file at `path`. Returns 0, or an errno.
EXPORTED int solvemeter_start(const char *path, int events, bool of_whole_process) {
    forget_all();
    return start_recording(path, (Settings){of_whole_process, events}) ? 0 : errno;
}

// Writes all logs to the file. Then stops recording, unless the recording belongs to a trace.
EXPORTED void solvemeter_stop(void) {
    save_logs();
    if (!has_journal() || !recording) stop_recording();
}

// Copies the label of this recording's nth log. Returns false if it has fewer logs.
EXPORTED bool solvemeter_log(int number, Label *label) { return label_of_log(number, label); }

EXPORTED int solvemeter_unlogged_threads(void) { return unlogged_threads(); }

// Sets the counters that the calling thread reads. The thread must be paused.
EXPORTED void solvemeter_count(Reader read, int handle, int events) {
    if (!this_thread) return;
    this_thread->counters = (Counters){read, handle, events};
    this_thread->counted_at_ns = 0, this_thread->overlap.is_known = false;
}

// Ends the calling thread's burst, and returns its end time. The thread's MPI calls are not
// recorded until it resumes.
EXPORTED int64_t solvemeter_pause(int call) {
    Thread *thread = recording_thread(OWN_FRAME);
    if (!thread) return wall_ns();
    thread->frame = NULL;  // The pause outlasts this function.
    enter_call(thread, call, NO_CALLER);
    return thread->row->end_ns;
}

// Begins the calling thread's next burst, and labels its bursts from now on.
EXPORTED void solvemeter_resume(int part, int step) {
    Thread *thread = this_thread;
    if (!thread || !thread->is_in_call || !thread->log.head) return;
    thread->part = part, thread->step = step;
    leave_call(thread, 0);
}

// Ends the calling thread's burst with `call`, and begins the next with this part and step.
EXPORTED void solvemeter_enter_part(int call, int part, int step) {
    solvemeter_pause(call);
    solvemeter_resume(part, step);
}

// Records a Session's change of phase in the trace. `name` is a JSON string.
EXPORTED void solvemeter_mark_phase(int64_t time_ns, const char *name) {
    journal_phase(time_ns, name);
}
