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
    Word world, comm_null, byte, in_place, status_ignore;
    Word session_world;  // the group of all processes, if only a session has started MPI
    int proc_null, root, cartesian, graph;
    int source_in_status;  // the index of MPI_SOURCE among a status's ints; MPI_TAG follows it
    size_t handle_bytes, status_bytes;
    char version[16384];

    int (*comm_rank)(Word comm, int *rank);
    int (*comm_size)(Word comm, int *size);
    int (*comm_remote_size)(Word comm, int *size);
    int (*comm_test_inter)(Word comm, int *flag);
    int (*comm_group)(Word comm, Word *group);
    int (*comm_remote_group)(Word comm, Word *group);
    int (*group_rank)(Word group, int *rank);
    int (*group_size)(Word group, int *size);
    int (*group_translate_ranks)(Word group, int count, const int *ranks, Word to, int *translated);
    int (*group_free)(Word *group);
    int (*type_size)(Word type, int64_t *bytes);
    int (*type_extent)(Word type, int64_t *lower_bound, int64_t *extent);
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

// Returns a handle that was passed by value, without the bits beyond its size, which are undefined.
static inline Word handle_in(Word argument) {
    return mpi.handle_bytes == sizeof(int) ? (int)argument : argument;
}

static inline Word handle_at(Word handles, int index) {
    return mpi.handle_bytes == sizeof(int) ? ((int *)handles)[index] : ((Word *)handles)[index];
}
