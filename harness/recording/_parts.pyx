"""The labelling of bursts with the part of a step, which a solver asks for seven times a step."""

from cpython.pythread cimport PyThread_get_thread_ident

ctypedef void (*EnterPart)(int call, int part, int step) noexcept nogil

cdef enum:
    NO_STEP = -1


cdef class PartMarker:
    """A function of a part's name and a step, which ends the burst and labels the next ones.

    `enter_part` is the address of the interposer's `solvemeter_enter_part`, and `call` the code
    with which the burst ends. `code_of` is called once for each name, and returns its code. Only a
    call from the thread with the identifier `thread` affects the bursts.
    """

    cdef EnterPart enter_part
    cdef int call
    cdef object code_of
    cdef dict codes
    cdef public unsigned long thread

    def __init__(self, size_t enter_part, int call, code_of):
        self.enter_part, self.call, self.code_of = <EnterPart> enter_part, call, code_of
        self.codes = {}

    def __call__(self, name, step=None):
        if (code := self.codes.get(name)) is None:
            code = self.codes[name] = self.code_of(name)
        if <unsigned long> PyThread_get_thread_ident() == self.thread:
            self.enter_part(self.call, code, NO_STEP if step is None else step)
