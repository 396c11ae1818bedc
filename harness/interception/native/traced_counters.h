// The counters of a traced process, which chooses them by its own CPU and its own PAPI.
//
// A short-lived Python process makes the choice; see counters/for_trace.py. PAPI is never loaded
// into the traced program, which may use a PAPI of its own. The ranks of a host share the choice
// through a file in the trace's folder, so only the first of them runs Python.
#pragma once
#include "counters.h"

// Chooses the counters. Call this before MPI is initialised, so that the time is part of the
// start-up on all ranks.
void choose_counters(const char *folder);
// Makes the choice that this host's ranks will find in `folder`, before the measured time begins.
EXPORTED void solvemeter_choose_ahead(const char *folder, char *python, char *request,
                                      bool needs_pmu);
// Opens the chosen counters, and records them in the journal. The result counts nothing if none
// were chosen, or if they cannot be opened. The thread `left_out` is not counted, unless it is 0.
Counters open_chosen_counters(pid_t left_out);
// Returns the choice if its counters are running, or else NULL.
EXPORTED const char *solvemeter_traced_counters(void);
