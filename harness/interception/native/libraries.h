// The executable and the shared libraries of this process, in which sites and samples lie.
//
// A library's definition has its path and what identifies its content. So the assembler can find
// the names in it later, and can tell if the file has changed since.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// A record is never freed. A library that is unloaded and loaded again may get another.
typedef struct Library {
    int32_t number;              // from 1, in the order in which they were first needed
    uintptr_t base;              // what the loader added to the addresses in the file
    uintptr_t start, end;        // the addresses of its code
    const uint8_t *frame_index;  // its section .eh_frame_hdr, or NULL
    char *name;                  // as the dynamic linker knows it; empty for the executable
    _Atomic bool is_unloaded;    // as of the last call of `notice_unloading`

    uint64_t fingerprint;
    char build_id[129];
    bool is_defined;
    struct Library *next;
} Library;

// Returns the library that has code at `address`, or NULL, and defines it if need be. This takes a
// lock.
const Library *library_at(uintptr_t address);
// Marks the libraries that are no longer loaded, since others may have taken their addresses.
// Returns a count that changes whenever any library is unloaded. Usually this takes about 20 ns.
uint64_t notice_unloading(void);
// Returns the highest number that a library has been given.
int32_t last_library(void);
// Makes `library_at` define each library again, for a new recording.
void forget_libraries(void);

// Mixes a word into a hash. The high bits of the result depend on all that went in.
static inline uint64_t mixed(uint64_t hash, uint64_t word) {
    return ((hash << 23 | hash >> 41) ^ word) * 0x9e3779b97f4a7c15;
}
