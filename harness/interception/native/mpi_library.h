// The MPI library of this process, and the constants that differ between the families of MPI
// libraries: Open MPI, MPICH with its descendants, and the standard ABI.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
// A variable with hidden visibility is reached in one instruction. That matters because some
// programs poll 10⁷ times a second.
#define INTERNAL extern __attribute__((visibility("hidden")))
#define LIKELY(condition) __builtin_expect(!!(condition), true)

// A handle, an address, or an integer that is only passed on.
typedef intptr_t Word;
// Storage that is large enough for the MPI_Status of any family.
typedef struct { int64_t words[4]; } Status;

typedef struct {
    void *library;
    Word world, byte, in_place, status_ignore;
    int proc_null, root, cartesian, graph;
    size_t handle_bytes, status_bytes;
    char version[16384];

    int (*comm_rank)(Word comm, int *rank);
    int (*comm_size)(Word comm, int *size);
    int (*comm_remote_size)(Word comm, int *size);
    int (*comm_test_inter)(Word comm, int *flag);
    int (*type_size)(Word type, int64_t *bytes);
    int (*get_elements)(Word status, Word type, int64_t *elements);
    int (*test_cancelled)(Word status, int *flag);
    int (*topo_test)(Word comm, int *topology);
    int (*cartdim_get)(Word comm, int *dimensions);
    int (*cart_shift)(Word comm, int dimension, int steps, int *source, int *destination);
    int (*graph_neighbors_count)(Word comm, int rank, int *neighbors);
    int (*dist_graph_neighbors_count)(Word comm, int *sources, int *destinations, int *weighted);
} Mpi;

INTERNAL Mpi mpi;

// Returns a dlopen handle on the first loaded library with MPI's profiling interface, or NULL.
void *find_mpi_library(void);
// Returns a handle on the loaded library at `path` if it defines that interface itself, or NULL.
void *open_if_mpi(const char *path);
// Fills in `mpi`. Returns false if the family is not known.
bool identify_mpi(void);

static inline Word handle_at(Word handles, int index) {
    return mpi.handle_bytes == sizeof(int) ? ((int *)handles)[index] : ((Word *)handles)[index];
}
