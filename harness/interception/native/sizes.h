// The bytes that a call moves. They are asked for only after it has accepted its arguments.
#pragma once
#include "mpi_library.h"

// The ranks for which a buffer has a share. On a grid's edge, some shares go to nobody.
typedef struct {
    int count;
    bool is_cartesian;
    Word comm;
} Peers;

// Counts are wider in the functions whose names end in _c.
typedef struct {
    const void *values;
    size_t bytes_each;
} Counts;

Peers own_group(Word comm);
Peers group(Word comm);  // of an intercommunicator, the remote one
Peers sources(Word comm);
Peers destinations(Word comm);
bool is_root(int root, Word comm);

int64_t data(int64_t count, Word type);
int64_t received(Word status);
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
