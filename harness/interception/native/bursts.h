// Timing and counting a thread's bursts, the computation between two of its MPI calls.
//
// The clocks and counters are read at the start and at the end of each burst. The cost of reading
// them counts as time in the MPI call, and not in the burst.
//
// A burst's counts cover all threads. What the other threads count between two bursts becomes a
// burst of its own, in a log that no real thread has.
#pragma once
#include "threads.h"

void begin_burst(Thread *thread);
// Ends the burst, and logs it with the code of the call that follows. That call's time and bytes
// stay unknown until `leave_call`.
void end_burst(Thread *thread, int call, int64_t now_ns);

// A wrapper calls these before and after the real MPI function.
void enter_call(Thread *thread, int call, Caller caller);
void leave_call(Thread *thread, int64_t bytes);
