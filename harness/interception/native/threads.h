// Starting and stopping the recording of this process, and each thread's state in it.
#pragma once
#include "codes.h"
#include "counters.h"
#include "gaps.h"
#include "instruments.h"
#include "sites.h"

// The state of a wait, which is a series of polls that find nothing; see polls.h.
typedef struct {
    int unclocked_left;
    int64_t unlogged[POLL_CODES];  // the polls not yet logged, by MPI function
    int64_t unlogged_since_ns, clocked, sleeps;
    Gaps gaps;
    bool is_open, continues, has_spun;
} Wait;

// The requests that a call may complete; see requests.h.
typedef struct {
    Word requests, statuses;
    size_t bytes, room_bytes;  // the used and the allocated size of `handles`
    int64_t serial;
    char *handles;  // a copy of the handles from before the call
    Status *own_statuses;
} Watch;

// The counts of the other threads at the end of a thread's last burst, and that burst's labels.
typedef struct {
    bool is_known;
    int16_t part;
    int32_t step;
    int64_t since_ns, total_ns;  // `total_ns` is their CPU time during all calls so far
    Sums counts;
} Overlap;

// The frame of the function that uses this. On x86 and Arm, its second word is the return address.
#define OWN_FRAME ((void *const *)__builtin_frame_address(0))

typedef struct Thread {
    int recording;
    bool is_in_call;
    void *const *frame;  // that of the wrapper of the call in progress, or NULL if it has none
    void *return_word;   // the second word of that frame when the call began
    Wait wait;
    Watch watch;

    int64_t start_ns, start_cpu_ns;  // when the current burst began
    int32_t step;
    int16_t part;
    Caller caller;  // what made the MPI call that is in progress, or the last one
    Row *row;       // the row that was logged last
    Log log;
    Log transfers;  // see transfers.h
    CpuClock cpu;
    Counters counters;  // Only one thread reads counters, since they cover all threads.
    Counted start_counts;
    int64_t counted_at_ns;
    Overlap overlap;

    uintptr_t stack_start, stack_end;  // Both are 0 until they are needed.
    int number;
    int64_t joined_ns;
    bool is_alive;
    struct Thread *next;
} Thread;

typedef struct {
    bool of_whole_process;
    int events;  // the most events that are counted at a time
} Settings;

INTERNAL int recording;  // the serial number of the current recording, or 0 if there is none
INTERNAL Thread *threads;
extern __thread Thread *this_thread __attribute__((tls_model("initial-exec")));

// Starts recording into the file at `path`, with the calling thread as number 0. Returns NULL, with
// errno set, if that thread's log cannot be created.
Thread *start_recording(const char *path, Settings settings);
// Adds the calling thread to the recording. Returns NULL if there is none, or if it gets no log.
Thread *join_recording(void);
// Stops recording, and closes the calling thread's log. Other threads may be inside MPI calls, so
// their logs stay mapped until they join the next recording.
void stop_recording(void);
// Returns the log for what the other threads compute while the thread that reads the counters is in
// MPI. It is opened at the first call, with the next thread number. Returns NULL if that fails.
Log *log_of_other_threads(void);
// Returns the number of threads that have made MPI calls but could not get a log.
int unlogged_threads(void);

// Ends the thread's call in progress, and returns true, if an exception or a longjmp has left it.
// `frame` is that of the wrapper of a new call.
bool end_abandoned_call(Thread *thread, void *const *frame);

static inline void remember_frame(Thread *thread, void *const *frame) {
    thread->frame = frame, thread->return_word = frame[1];
}

// Returns the calling thread's state, or NULL if the MPI call whose wrapper has that frame is not
// to be recorded. A call made inside another MPI call counts as part of that one.
static inline Thread *recording_thread(void *const *frame) {
    Thread *thread = this_thread;
    if (thread && thread->is_in_call && !end_abandoned_call(thread, frame)) return NULL;
    if (!(thread && thread->recording == recording) && !(thread = join_recording())) return NULL;
    return remember_frame(thread, frame), thread;
}
