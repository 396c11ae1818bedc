cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass

# A task carries out one piece of a job. The calling thread has the number 0, and helpers follow.
ctypedef void (*Task)(void *job, Py_ssize_t piece, int thread) noexcept nogil


cdef struct Board:
    pthread_mutex_t lock
    pthread_cond_t has_pieces, is_done
    Task task
    void *job
    Py_ssize_t pieces, taken, done
    int helpers_numbered
    bint is_closed


cdef class Team:
    cdef readonly int threads
    cdef int process
    cdef Board board
    cdef pthread_t *helpers

    cdef void start(self, Task task, void *job, Py_ssize_t pieces) noexcept nogil
    cdef Py_ssize_t take_piece(self) noexcept nogil
    cdef void stop(self) noexcept nogil
    cdef void finish(self) noexcept nogil
    cdef void run(self, Task task, void *job, Py_ssize_t pieces) noexcept nogil
