"""The threads of one rank, which share the pieces of one job at a time.

Each thread takes the next piece that is free. So the calling thread can start a job, do something
else, such as factoring a panel, and join in later. Idle helpers sleep, and never run Python.
"""

from libc.stdlib cimport calloc, free
from posix.unistd cimport getpid

cdef extern from "<pthread.h>" nogil:
    int pthread_create(pthread_t *, void *attributes, void *(*)(void *) noexcept nogil, void *)
    int pthread_join(pthread_t, void **result)
    int pthread_mutex_init(pthread_mutex_t *, void *attributes)
    int pthread_mutex_lock(pthread_mutex_t *)
    int pthread_mutex_unlock(pthread_mutex_t *)
    int pthread_cond_init(pthread_cond_t *, void *attributes)
    int pthread_cond_wait(pthread_cond_t *, pthread_mutex_t *)
    int pthread_cond_broadcast(pthread_cond_t *)


cdef class Team:
    """The calling thread and its helpers. It has fewer `threads` if the system refuses some."""

    def __cinit__(self, int threads):
        pthread_mutex_init(&self.board.lock, NULL)
        pthread_cond_init(&self.board.has_pieces, NULL)
        pthread_cond_init(&self.board.is_done, NULL)
        self.threads, self.process = 1, getpid()
        self.helpers = <pthread_t *> calloc(threads, sizeof(pthread_t))
        if not self.helpers:
            raise MemoryError
        while self.threads < threads:
            if pthread_create(&self.helpers[self.threads], NULL, help_with_jobs, &self.board):
                break
            self.threads += 1

    def __dealloc__(self):
        cdef int thread
        if self.process == getpid():  # A forked child has none of the helpers.
            pthread_mutex_lock(&self.board.lock)
            self.board.is_closed = True
            pthread_cond_broadcast(&self.board.has_pieces)
            pthread_mutex_unlock(&self.board.lock)
            for thread in range(1, self.threads):
                pthread_join(self.helpers[thread], NULL)
        free(self.helpers)

    cdef void start(self, Task task, void *job, Py_ssize_t pieces) noexcept nogil:
        """Let the helpers start on a job. The caller must `stop` it before it starts another."""
        cdef Board *board = &self.board
        pthread_mutex_lock(&board.lock)
        board.task, board.job, board.pieces, board.taken, board.done = task, job, pieces, 0, 0
        if pieces > 1:
            pthread_cond_broadcast(&board.has_pieces)
        pthread_mutex_unlock(&board.lock)

    cdef Py_ssize_t take_piece(self) noexcept nogil:
        """Carry out the next free piece, and return its number, or -1 if none is left."""
        pthread_mutex_lock(&self.board.lock)
        cdef Py_ssize_t piece = carry_out_piece(&self.board, 0)
        pthread_mutex_unlock(&self.board.lock)
        return piece

    cdef void stop(self) noexcept nogil:
        """Withdraw the pieces that no thread has taken, and wait for the others to be done."""
        cdef Board *board = &self.board
        pthread_mutex_lock(&board.lock)
        board.pieces = board.taken
        while board.done < board.pieces:
            pthread_cond_wait(&board.is_done, &board.lock)
        pthread_mutex_unlock(&board.lock)

    cdef void finish(self) noexcept nogil:
        """Help with the job that was started, until all of its pieces are done."""
        while self.take_piece() >= 0:
            pass
        self.stop()

    cdef void run(self, Task task, void *job, Py_ssize_t pieces) noexcept nogil:
        """Carry out a whole job with all threads."""
        self.start(task, job, pieces)
        self.finish()


cdef Py_ssize_t carry_out_piece(Board *board, int thread) noexcept nogil:
    """Carry out the next free piece, and return its number or -1. The caller holds the lock."""
    cdef Py_ssize_t piece = board.taken
    if piece == board.pieces:
        return -1
    board.taken += 1
    pthread_mutex_unlock(&board.lock)
    board.task(board.job, piece, thread)
    pthread_mutex_lock(&board.lock)
    board.done += 1
    if board.done == board.pieces:
        pthread_cond_broadcast(&board.is_done)
    return piece


cdef void *help_with_jobs(void *address) noexcept nogil:
    cdef Board *board = <Board *> address
    pthread_mutex_lock(&board.lock)
    board.helpers_numbered += 1
    cdef int thread = board.helpers_numbered
    while not board.is_closed:
        if carry_out_piece(board, thread) < 0:
            pthread_cond_wait(&board.has_pieces, &board.lock)
    pthread_mutex_unlock(&board.lock)
    return NULL
