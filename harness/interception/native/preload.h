// What `solvemeter trace` tells the processes of its command; tracing/environment.py sets it.
#pragma once
#include "mpi_library.h"

// Open MPI passes every variable with this prefix on to its ranks, on whatever host.
#define FOLDER_VARIABLE "OMPI_SOLVEMETER_TRACE_FOLDER"
#define EVENTS_VARIABLE "OMPI_SOLVEMETER_TRACE_EVENTS"
