// The environment variables that `solvemeter trace` sets for its command; see harness/tracing.py.
#pragma once
#include "mpi_library.h"

// Open MPI forwards every variable that starts with OMPI_ to its ranks, on any host.
#define FOLDER_VARIABLE "OMPI_SOLVEMETER_TRACE_FOLDER"
#define PYTHON_VARIABLE "OMPI_SOLVEMETER_TRACE_PYTHON"
#define REQUEST_VARIABLE "OMPI_SOLVEMETER_TRACE_REQUEST"
#define NEEDS_PMU_VARIABLE "OMPI_SOLVEMETER_TRACE_NEEDS_PMU"
#define SAMPLING_VARIABLE "OMPI_SOLVEMETER_TRACE_SAMPLE_HERTZ"
#define FALLBACK_VARIABLE "OMPI_SOLVEMETER_TRACE_FALLBACK"
