#include "sites.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "definitions.h"
#include "frames.h"
#include "libraries.h"
#include "python_frames.h"
#include "redirect.h"

enum { BUCKET_BITS = 13, MAX_PLACES = 1 << 18, MAX_FRAMES = 32 };

// What some code is to a call of MPI that passes through it.
typedef enum { PROGRAM, GO_BETWEEN, MPI4PY } Role;

// What is known of a return address, or of an instruction of Python. Places are never freed, so a
// thread finds one without a lock.
typedef struct Place {
    uint64_t key;
    struct Place *next;
    const Library *library;  // NULL for Python, and for code that was generated at run time
    Role role;
    bool may_be_unloaded;
    Layout layout;
    int32_t site;
    _Atomic int defined_in;  // the last recording that has its definition
} Place;

static Place *_Atomic buckets[1 << BUCKET_BITS];
static int places, current_recording;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;

static Place *_Atomic *bucket_of(uint64_t key) {
    return &buckets[mixed(0, key) >> (64 - BUCKET_BITS)];
}

static Place *find_place(uint64_t key) {
    Place *place = *bucket_of(key);
    while (place && place->key != key) place = place->next;
    return place;
}

// Adds a place, which hides any earlier one with its key. Returns NULL if there is no room.
static Place *add_place(Place wanted) {
    pthread_mutex_lock(&adding);
    Place *place = places < MAX_PLACES ? malloc(sizeof *place) : NULL;
    if (place) {
        wanted.site = ++places, wanted.next = *bucket_of(wanted.key);
        *place = wanted;
        *bucket_of(wanted.key) = place;
    }
    pthread_mutex_unlock(&adding);
    return place;
}

static bool contains(const Library *library, const void *address) {
    return library->start <= (uintptr_t)address && (uintptr_t)address < library->end;
}

// Tells a library's role from the functions that it defines itself. Those of a binding or a
// profiling layer have the names of MPI's functions.
static Role role_by_symbols(const Library *library, void *handle) {
    const char *const of_bindings[] = {"mpi_finalize_", "mpi_finalize_f08_", "_ZN3MPI4InitEv"};
    if (contains(library, dlsym(handle, "PyInit_MPI"))) return find_python(), MPI4PY;
    for (size_t each = 0; each < sizeof of_bindings / sizeof *of_bindings; each++)
        if (contains(library, dlsym(handle, of_bindings[each]))) return GO_BETWEEN;
    for (const Wrapped *entry = wrapped; entry < wrapped + wrapped_count; entry++)
        if (contains(library, dlsym(handle, entry->profiling_name + 1))) return GO_BETWEEN;
    return PROGRAM;
}

static Role role_of(const Library *library) {
    static __thread const Library *last;
    static __thread Role last_role;
    if (!library || !*library->name) return PROGRAM;
    if (contains(library, role_of) || contains(library, mpi.comm_rank)) return GO_BETWEEN;
    // mpi4py's exit handler may jump to MPI_Finalize, which then returns to the interpreter.
    if (strstr(library->name, "/libpython3")) return find_python(), MPI4PY;
    if (library == last) return last_role;
    void *handle = dlopen(library->name, RTLD_LAZY | RTLD_NOLOAD);
    last = library, last_role = handle ? role_by_symbols(library, handle) : PROGRAM;
    if (handle) dlclose(handle);
    dlerror();  // Clear any error that the program might take for its own.
    return last_role;
}

// Finding a role takes the dynamic linker's lock, so it is done only for an address that calls MPI.
// OpenMP's threads may run inside a dlopen, which holds that lock while it waits for them.
static __attribute__((noinline)) Place *add_address(uintptr_t address, bool calls_mpi) {
    int earlier_errno = errno;
    notice_unloading();
    // A call that never returns may be the last instruction of its library.
    Place place = {address, .library = library_at(address - 1)};
    place.role = calls_mpi ? role_of(place.library) : PROGRAM;
    if (place.role == GO_BETWEEN) place.layout = layout_at(address, place.library->frame_index);
    place.may_be_unloaded = place.role == PROGRAM && place.library && *place.library->name;
    Place *added = add_place(place);
    errno = earlier_errno;
    return added;
}

static inline Place *place_at(uintptr_t address, bool calls_mpi) {
    Place *place = find_place(address);
    if (place && place->may_be_unloaded) notice_unloading();
    bool is_valid = place && !(place->library && place->library->is_unloaded);
    return LIKELY(is_valid) ? place : add_address(address, calls_mpi);
}

static int32_t native_site(Place *place) {
    if (!place || !place->library) return NO_SITE;
    if (LIKELY(place->defined_in == current_recording)) return place->site;
    int earlier_errno = errno;
    library_at(place->key - 1);  // A new recording needs the library's definition too.
    define("site", "%d,%d,%lu", place->site, place->library->number,
           place->key - 1 - place->library->base);
    errno = earlier_errno, place->defined_in = current_recording;
    return place->site;
}

// Returns the site of the innermost line of Python that is the program's.
static int32_t python_site(void) {
    for (PythonFrame frame = python_frame(); frame; frame = python_caller(frame)) {
        uint64_t key = python_instruction(frame) | (uint64_t)1 << 63;  // No address has this bit.
        Place *place = find_place(key);
        if (!place)
            place = add_place((Place){key, .role = is_python_library(frame) ? MPI4PY : PROGRAM});
        if (!place) return NO_SITE;
        if (place->role != PROGRAM) continue;
        if (place->defined_in != current_recording)
            define_python_site(place->site, frame), place->defined_in = current_recording;
        return place->site;
    }
    return NO_SITE;
}

// Returns the innermost place on the stack that is not a go-between, or else `otherwise`.
static Place *step_over_go_betweens(Place *otherwise) {
    Frame frame = calling_frame();
    for (int depth = 0; frame.address && depth < MAX_FRAMES; depth++) {
        Place *place = place_at(frame.address, true);
        if (!place || place->role != GO_BETWEEN) return place;
        if (!step_out(&frame, &place->layout)) break;
    }
    return otherwise;
}

int32_t site_of(Caller caller) {
    Place *place = caller.address ? place_at((uintptr_t)caller.address, true) : NULL;
    if (place && place->role == GO_BETWEEN) place = step_over_go_betweens(place);
    return place && place->role == MPI4PY ? python_site() : native_site(place);
}

int32_t site_at(void *return_address) {
    return return_address ? native_site(place_at((uintptr_t)return_address, false)) : NO_SITE;
}

void forget_sites(void) { current_recording++, forget_libraries(); }
