// Intercepting OpenMP's runtimes: GCC's libgomp, LLVM's libomp and Intel's libiomp5.
//
// The functions that the compilers call are redirected, as those of MPI are, but only once a traced
// process has started MPI. OMPT is not used: libgomp lacks it, it must be set up before the runtime
// starts, and it admits only one tool, which may be the program's own.
#pragma once

// Starts recording the regions of every runtime that is loaded.
void trace_openmp(void);
// Does the same for a library that is being loaded, given an address in it, if it is a runtime.
void notice_library(void *address);
