// Preloaded, this makes every file system like Cray's DVS: it has no flock, and refuses writable
// shared mappings of the files that solvemeter keeps bursts in.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ENOTSUPP = 524 };

int flock(int descriptor, int operation) { return errno = ENOTSUPP, -1; }

void *mmap64(void *address, size_t bytes, int access, int flags, int descriptor, off64_t offset) {
    void *(*next)(void *, size_t, int, int, int, off64_t) = dlsym(RTLD_NEXT, "mmap64");
    char link[64], path[4096] = "";
    sprintf(link, "/proc/self/fd/%d", descriptor);
    if (flags & MAP_SHARED && readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".bursts"))
        return fclose(fopen("refused-mapping", "w")), errno = ENOSYS, MAP_FAILED;
    return next(address, bytes, access, flags, descriptor, offset);
}

void *mmap(void *address, size_t bytes, int access, int flags, int descriptor, off_t offset) {
    return mmap64(address, bytes, access, flags, descriptor, offset);
}
