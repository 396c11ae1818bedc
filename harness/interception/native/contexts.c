#include "contexts.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "definitions.h"
#include "sizes.h"

typedef enum { COMMUNICATOR, FILE_HANDLE, WINDOW, KINDS } Kind;

typedef struct Entry {
    Word handle;
    int context;
    struct Entry *next;
} Entry;

enum { BUCKETS = 251 };

// Hash tables from handles to contexts. An entry is never removed, so a lookup needs no lock. MPI
// reuses its handles, so the tables stay small.
static Entry *buckets[KINDS][BUCKETS];
static int contexts;
static pthread_mutex_t defining = PTHREAD_MUTEX_INITIALIZER;

static Entry *entry_of(Kind kind, Word handle) {
    Entry *entry = __atomic_load_n(&buckets[kind][(uintptr_t)handle % BUCKETS], __ATOMIC_ACQUIRE);
    while (entry && entry->handle != handle) entry = entry->next;
    return entry;
}

static int look_up(Kind kind, Word handle) {
    const Entry *entry = entry_of(kind, handle);
    return entry ? entry->context : NO_CONTEXT;
}

static int assign(Kind kind, Word handle, int context) {
    pthread_mutex_lock(&defining);
    Entry *entry = entry_of(kind, handle), **bucket = &buckets[kind][(uintptr_t)handle % BUCKETS];
    if (entry) {
        entry->context = context;
    } else if ((entry = malloc(sizeof *entry))) {
        *entry = (Entry){handle, context, *bucket};
        __atomic_store_n(bucket, entry, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&defining);
    return context;
}

static int next_context(void) { return __atomic_fetch_add(&contexts, 1, __ATOMIC_RELAXED); }

// Returns the group of all processes. It is kept for good, since a session's cannot be had again.
static Word world_group(void) {
    static Word group;
    if (!group && !(group = mpi.session_world)) mpi.comm_group(mpi.world, &group);
    return group;
}

// Writes a group's ranks in the world as a JSON list of runs, each [first, stride, count], and
// frees the group. A process of another world has a negative rank.
static void write_members(FILE *text, Word group) {
    int size = 0;
    mpi.group_size(group, &size);
    int *own = malloc(2 * size * sizeof *own), *ranks = own + size;
    for (int rank = 0; own && rank < size; rank++) own[rank] = rank;
    if (!own || mpi.group_translate_ranks(group, size, own, world_group(), ranks)) size = 0;
    fputc('[', text);
    for (int first = 0, end; first < size; first = end) {
        int stride = first + 1 < size ? ranks[first + 1] - ranks[first] : 1;
        for (end = first + 1; end < size && ranks[end] - ranks[end - 1] == stride;) end++;
        fprintf(text, "%s[%d,%d,%d]", first ? "," : "", ranks[first], stride, end - first);
    }
    fputc(']', text);
    free(own), mpi.group_free(&group);
}

// Defines a communicator by its members. `origin` is "world", "created" or "found".
static int define_communicator(Word comm, const char *origin) {
    char *members = NULL;
    size_t length;
    FILE *text = open_memstream(&members, &length);
    if (!text) return NO_CONTEXT;
    Word own = 0, remote = 0;
    mpi.comm_group(comm, &own), write_members(text, own);
    if (is_inter(comm))
        fputc(',', text), mpi.comm_remote_group(comm, &remote), write_members(text, remote);
    fclose(text);
    int context = next_context();
    define("communicator", "%d,\"%s\",%s", context, origin, members);
    free(members);
    return assign(COMMUNICATOR, comm, context);
}

// Defines a context of some `kind` that has the members of a communicator.
static int derive(const char *kind, Word parent) {
    int parents = context_of_communicator(parent), context = next_context();
    define("derived", "%d,\"%s\",%d", context, kind, parents);
    return context;
}

void forget_contexts(void) {
    for (int kind = 0; kind < KINDS; kind++)
        for (int bucket = 0; bucket < BUCKETS; bucket++)
            for (Entry *entry = buckets[kind][bucket]; entry; entry = entry->next)
                entry->context = NO_CONTEXT;
    int rank = -1;
    if (!mpi.group_rank || mpi.group_rank(world_group(), &rank)) return;
    define("world rank", "%d", rank);
    if (!mpi.session_world) context_of_communicator(mpi.world);
}

void forget_communicator(Word pointer) {
    Entry *entry = pointer ? entry_of(COMMUNICATOR, handle_at(pointer, 0)) : NULL;
    if (entry) entry->context = NO_CONTEXT;
}

int context_of_communicator(Word comm) {
    int context = look_up(COMMUNICATOR, comm = handle_in(comm));
    if (LIKELY(context != NO_CONTEXT)) return context;
    return define_communicator(comm, comm == mpi.world ? "world" : "found");
}

// A file's handle is a pointer in every family of MPI libraries.
int context_of_file(Word file) { return look_up(FILE_HANDLE, file); }

int context_of_window(Word window) { return look_up(WINDOW, handle_in(window)); }

int new_communicator(Word pointer) {
    Word comm = handle_at(pointer, 0);
    return comm == mpi.comm_null ? NO_CONTEXT : define_communicator(comm, "created");
}

int new_duplicate(Word parent, Word pointer) {
    return assign(COMMUNICATOR, handle_at(pointer, 0), derive("duplicate", parent));
}

int new_file(Word parent, Word pointer) {
    return assign(FILE_HANDLE, *(Word *)pointer, derive("file", parent));
}

int new_window(Word parent, Word pointer) {
    return assign(WINDOW, handle_at(pointer, 0), derive("window", parent));
}

int new_operation(Word parent) { return derive("operation", parent); }
