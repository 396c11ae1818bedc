// The file descriptors that this library keeps open inside the measured program.
//
// The program may need all of its descriptors, and may close the library's and reuse their numbers.
// So the library's are moved out of its way, and each is checked before it is used.
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>
#include <sys/uio.h>

// Moves a descriptor above the program's limit, or else into the last sixteenth of its range, or
// else into the upper half. Returns the new number. If there is no room, it returns -1 and leaves
// the descriptor open.
int move_aside(int descriptor);

// A file to which all processes of a host append.
typedef struct {
    char path[PATH_MAX];
    bool is_open;
    int descriptor;
    dev_t device;
    ino_t inode;
} SharedFile;

// Returns the file's descriptor, or -1. Opens the file again if the program has closed it.
int descriptor_of(SharedFile *file);
void close_file(SharedFile *file);
// Appends the pieces as one write. Returns their offset in the file, or -1 with errno set.
off_t append_to(SharedFile *file, const struct iovec *pieces, int count);
// Overwrites bytes that were appended before. The caller must be the only user of `file`.
bool overwrite(SharedFile *file, const void *content, size_t bytes, off_t offset);
