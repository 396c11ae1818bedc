// Redirecting every call of an MPI function in this process to its wrapper.
#pragma once
#include "mpi_library.h"

typedef struct {
    const char *profiling_name;  // such as "PMPI_Send"; without its first letter it is "MPI_Send"
    void *wrapper;
    void **original;
    void *alias;  // the address of MPI_Send, which may differ from that of PMPI_Send
} Wrapped;

// The generated table of all wrapped functions, sorted by name.
extern Wrapped wrapped[];
extern const size_t wrapped_count;

// A dlopen handle on a library, and a function that is given the name and address of a symbol of
// MPI or OpenMP. It returns the wrapper, or NULL unless the address is the library's own function.
typedef struct {
    void *library;
    void *(*wrapper_for)(const char *name, uintptr_t address);
} Redirection;

// Redirects all calls of a library's functions, also those from libraries that are loaded later.
void redirect_library(Redirection change);
// Redirects the functions of `mpi.library` to the wrappers, which record nothing until a recording
// starts.
void redirect_calls(void);
// Makes `name` in `mpi.library` resolve to `replacement`. Returns the original function, or NULL.
void *redefine_in_mpi(const char *name, void *replacement);
// Identifies the MPI library and redirects its functions, once and for good. Returns NULL on
// success, or else the reason why calls could be missed.
EXPORTED const char *solvemeter_redirect(void);
