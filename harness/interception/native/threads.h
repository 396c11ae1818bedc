// The recording of this process, and each thread's part in it.
#pragma once
#include "codes.h"
#include "instruments.h"

// Polls that find nothing; see polls.h.
typedef struct {
    int unclocked_left;
    int64_t unlogged[POLL_CODES];  // by function
    int64_t unlogged_since_ns, clocked, sleeps;
    bool is_open, continues, has_spun;
} Wait;

// The requests that a call may complete; see requests.h.
typedef struct {
    Word requests, statuses;
    size_t bytes, room_bytes;  // of the handles
    int64_t serial;
    char *handles;  // as they were before the call
    Status *own_statuses;
} Watch;

typedef struct Thread {
    int recording;
    bool is_in_call;
    Wait wait;
    Watch watch;

    int64_t start_ns, start_cpu_ns;  // of the burst
    int32_t step;
    int16_t part;
    Row *row;  // the latest
    Log log;
    CpuClock cpu;
    Counters counters;
    Counted start_counts;
    int64_t counted_at_ns;

    int number, descriptors[MOST_EVENTS], opened_events;
    int64_t joined_ns;
    bool is_alive;
    struct Thread *next;
} Thread;

typedef struct {
    bool of_whole_process;
    int events;
    const Event *perf_events;  // If there are none, Python gives the counters.
} Settings;

INTERNAL int recording;  // its serial number, or 0 while there is none
INTERNAL Thread *threads;
extern __thread Thread *this_thread __attribute__((tls_model("initial-exec")));

// The calling thread becomes number 0. Returns NULL, with errno set, if its log cannot be made.
Thread *start_recording(const char *path, Settings settings);
Thread *join_recording(void);
// Closes the calling thread's log. Other threads may be in calls, so theirs stay mapped until they
// join the next recording.
void stop_recording(void);
void save_logs(void);
// Returns where a thread's log is in the file, or -1 if this recording has no such thread.
int64_t offset_of_log(int number);
// How many threads have made calls and got no log.
int unlogged_threads(void);

// NULL if the call is not to be recorded. A call inside another is part of that one.
static inline Thread *recording_thread(void) {
    Thread *thread = this_thread;
    if (thread && thread->is_in_call) return NULL;
    return thread && thread->recording == recording ? thread : join_recording();
}
