// Sending every use of MPI's functions in this process to their wrappers.
#pragma once
#include "mpi_library.h"

typedef struct {
    const char *profiling_name;  // PMPI_Send, which also has MPI_Send from its second letter on
    void *wrapper;
    void **original;
    void *alias;  // MPI_Send, where that is not PMPI_Send itself
} Wrapped;

// Sorted by name.
extern Wrapped wrapped[];
extern const size_t wrapped_count;

// Returns NULL, or why calls could be missed. It acts once, and is never undone.
EXPORTED const char *solvemeter_redirect(void);
