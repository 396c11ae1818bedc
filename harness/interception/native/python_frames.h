// Reading which line of Python the calling thread runs, while it is in a call of mpi4py.
//
// mpi4py releases the GIL, and taking it here could block the call. So the interpreter's structures
// are only read. That is safe, since no other thread changes this thread's frames, and those keep
// their code alive. The traced program may use another Python than solvemeter does, so the layouts
// are in a table. In a version that the table lacks, no frame is found.
#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef const struct PythonFrame *PythonFrame;

// Looks for the interpreter. Call this before the other functions, once mpi4py has been seen.
void find_python(void);
// Returns the calling thread's innermost frame, or NULL if it has none that can be read.
PythonFrame python_frame(void);
// Returns the frame that called this one, or NULL.
PythonFrame python_caller(PythonFrame frame);
// Returns a hash that stands for the instruction that a frame is at. Its address is not enough,
// since Python frees code and uses the memory again.
uint64_t python_instruction(PythonFrame frame);
// Returns whether a frame runs one of mpi4py's own modules, or is the interpreter's.
bool is_python_library(PythonFrame frame);
// Defines a site by the frame's function, file and line.
void define_python_site(int32_t site, PythonFrame frame);
