// Sampling the instruction pointer of every thread of a traced process.
//
// perf's cpu-clock event needs no PMU and sends no signal. An event that threads inherit cannot
// have a ring buffer, so each thread gets an event of its own. A thread of this library, the
// collector, wakes 10 to 50 times a second to find new threads and to move samples into a log.
//
// Only the program's own code is sampled, which needs no privilege. Each sample has the thread's
// CPU time since the one before, from which assembly/samples.py works out its time in the kernel.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

// Creates the collector, if the trace asks for samples. Returns its thread id, or 0 if there is
// none. Call this before the counters are opened, so that they can leave it out.
pid_t create_collector(void);
// Starts sampling, once the recording has started. A failure is noted in the definitions.
void start_sampling(void);
// Logs the samples so far, in case the process ends soon. With `are_last`, sampling stops.
void save_samples(bool are_last);
