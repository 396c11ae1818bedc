// The environment variables that `solvemeter trace` sets for its command; see harness/tracing.py.
#pragma once
#include "mpi_library.h"

// Open MPI forwards every variable that starts with OMPI_ to its ranks, on any host.
#define FOLDER_VARIABLE "OMPI_SOLVEMETER_TRACE_FOLDER"
#define EVENTS_VARIABLE "OMPI_SOLVEMETER_TRACE_EVENTS"
