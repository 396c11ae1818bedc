// Computing the bytes that an MPI call moves. The wrappers use these functions only after the call
// has succeeded, so its arguments are valid.
#pragma once
#include "mpi_library.h"

// The ranks for which a collective's buffer has a block. On the edge of a Cartesian topology, some
// of these neighbours do not exist.
typedef struct {
    int count;
    bool is_cartesian;
    Word comm;
} Peers;

// An array of counts. They are 64-bit in the functions whose names end in _c, and int otherwise.
typedef struct {
    const void *values;
    size_t bytes_each;
} Counts;

Peers own_group(Word comm);
Peers group(Word comm);  // the remote group, if `comm` is an intercommunicator
Peers sources(Word comm);
Peers destinations(Word comm);
bool is_inter(Word comm);
int rank_in(Word comm);
bool is_root(int root, Word comm);

int64_t data(int64_t count, Word type);
int64_t received(Word status);
// Returns whether MPI has to pack or unpack this much data, since its type has gaps.
bool needs_packing(int64_t count, Word type);
int64_t each(Peers peers, int64_t count, Word type);
int64_t sum_varying(Peers peers, Counts counts, Word type);
int64_t sum_typed(Peers peers, Counts counts, Word types);

#define varying(peers, counts, type) sum_varying(peers, (Counts){counts, sizeof *counts}, type)
#define typed(peers, counts, types) sum_typed(peers, (Counts){counts, sizeof *counts}, types)

static inline int64_t message(int64_t count, Word type, int peer) {
    return peer == mpi.proc_null ? 0 : data(count, type);
}

static inline int64_t larger(int64_t one, int64_t other) { return one > other ? one : other; }
static inline bool is_in_place(Word buffer) { return buffer == mpi.in_place; }
