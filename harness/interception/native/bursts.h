// Two readings for each burst. What they cost falls in the call's time, not in the burst's.
#pragma once
#include "threads.h"

void begin_burst(Thread *thread);
// Logs it, with a call whose time and bytes are not known yet.
void end_burst(Thread *thread, int call, int64_t now_ns);

void enter_call(Thread *thread, int call);
void leave_call(Thread *thread, int64_t bytes);
