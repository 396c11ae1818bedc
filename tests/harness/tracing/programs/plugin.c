// A plugin whose two builds have the same code at the same addresses, but other names and lines.
#include <mpi.h>

static volatile int returns;

#ifdef FIRST
static __attribute__((noinline)) void first(void) {
    MPI_Barrier(MPI_COMM_SELF), returns++;  // site: first
}
void run(void) { first(), returns++; }
#else
static __attribute__((noinline)) void other(void) {
    MPI_Barrier(MPI_COMM_SELF), returns++;  // site: other
}
void run(void) { other(), returns++; }
#endif
