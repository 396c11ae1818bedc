// A profiling layer whose frames have another size at each call.
#include <alloca.h>
#include <mpi.h>

static volatile int calls;

static __attribute__((noinline)) int pass_on(MPI_Comm comm) {
    volatile char *scratch = alloca(64 + calls++ % 3 * 400);
    *scratch = 0;
    return PMPI_Barrier(comm) + *scratch;
}

static __attribute__((noinline)) int count(MPI_Comm comm) {
    int error = pass_on(comm);
    return calls++, error;
}

int MPI_Barrier(MPI_Comm comm) {
    volatile char *scratch = alloca(64 + calls % 5 * 96);
    *scratch = 0;
    return count(comm) + *scratch;
}
