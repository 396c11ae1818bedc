#include "descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

// Descriptors are not moved much above HIGHEST_START, since the kernel's table of descriptors grows
// with the highest number, and fork copies that table.
enum { HIGHEST_START = 16384, ROOM_ABOVE_LIMIT = 8192, OWN_PART_IN = 16 };

static int duplicate_above_limit(int descriptor, struct rlimit limit) {
    struct rlimit raised = {limit.rlim_cur + ROOM_ABOVE_LIMIT, limit.rlim_max};
    if (raised.rlim_cur > limit.rlim_max) raised.rlim_cur = limit.rlim_max;
    if (raised.rlim_cur == limit.rlim_cur || setrlimit(RLIMIT_NOFILE, &raised)) return -1;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, (int)limit.rlim_cur);
    setrlimit(RLIMIT_NOFILE, &limit);
    return moved;
}

int move_aside(int descriptor) {
    static pthread_mutex_t changing_limit = PTHREAD_MUTEX_INITIALIZER;
    struct rlimit limit;
    pthread_mutex_lock(&changing_limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    int moved = limit.rlim_cur <= HIGHEST_START ? duplicate_above_limit(descriptor, limit) : -1;
    pthread_mutex_unlock(&changing_limit);
    int end = limit.rlim_cur <= HIGHEST_START ? limit.rlim_cur : HIGHEST_START;
    if (moved < 0) moved = fcntl(descriptor, F_DUPFD_CLOEXEC, end - end / OWN_PART_IN);
    if (moved < 0) moved = fcntl(descriptor, F_DUPFD_CLOEXEC, end / 2);
    if (moved >= 0) close(descriptor);
    return moved;
}

static bool is_still_open(const SharedFile *file) {
    struct stat status;
    return file->is_open && !fstat(file->descriptor, &status) && status.st_dev == file->device &&
           status.st_ino == file->inode;
}

int descriptor_of(SharedFile *file) {
    if (is_still_open(file)) return file->descriptor;
    // A file that was deleted is not created again, since offsets into it have been recorded.
    int flags = O_RDWR | O_APPEND | O_CLOEXEC | (file->inode ? 0 : O_CREAT);
    int descriptor = open(file->path, flags, 0600);
    struct stat status;
    if (!(file->is_open = descriptor >= 0)) return -1;
    fstat(descriptor, &status);
    file->device = status.st_dev, file->inode = status.st_ino;
    int moved = move_aside(descriptor);
    return file->descriptor = moved < 0 ? descriptor : moved;
}

void close_file(SharedFile *file) {
    if (is_still_open(file)) close(file->descriptor);
    file->is_open = false;
}

// Writes the pieces at `offset`, or appends them if that is negative. SIGXFSZ is blocked, since a
// write past the program's `ulimit -f` would otherwise terminate the program.
static bool write_all(int descriptor, const struct iovec *pieces, int count, off_t offset) {
    sigset_t too_large, before;
    sigemptyset(&too_large), sigaddset(&too_large, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &too_large, &before);
    ssize_t left = offset < 0 ? writev(descriptor, pieces, count)
                              : pwritev(descriptor, pieces, count, offset);
    int cause = left < 0 ? errno : ENOSPC;
    if (cause == EFBIG) sigtimedwait(&too_large, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    for (int piece = 0; piece < count; piece++) left -= pieces[piece].iov_len;
    if (left) errno = cause;
    return !left;
}

off_t append_to(SharedFile *file, const struct iovec *pieces, int count) {
    int descriptor = descriptor_of(file);
    if (descriptor < 0 || !write_all(descriptor, pieces, count, -1)) return -1;
    off_t offset = lseek(descriptor, 0, SEEK_CUR);
    for (int piece = 0; piece < count; piece++) offset -= pieces[piece].iov_len;
    return offset;
}

bool overwrite(SharedFile *file, const void *content, size_t bytes, off_t offset) {
    // With O_APPEND, Linux appends even what is written at an offset.
    int descriptor = descriptor_of(file);
    if (descriptor < 0 || fcntl(descriptor, F_SETFL, 0)) return false;
    bool is_written = write_all(descriptor, &(struct iovec){(void *)content, bytes}, 1, offset);
    fcntl(descriptor, F_SETFL, O_APPEND);
    return is_written;
}
