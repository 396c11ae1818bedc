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

// Sends the calls of `mpi.library` to the wrappers. They only pass them on until recording starts.
void redirect_calls(void);
// Makes `mpi.library` give out another function under that name. Returns its own, or NULL.
void *redefine_in_mpi(const char *name, void *replacement);
// Identifies the MPI and redirects its calls.
// Returns NULL, or why calls could be missed. It acts once, and is never undone.
EXPORTED const char *solvemeter_redirect(void);
