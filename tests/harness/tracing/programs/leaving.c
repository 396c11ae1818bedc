// With no argument, jumps out of two MPI calls, and makes calls from shallower and deeper frames.
// With the path of a build of this file as a library, computes in that and closes it, repeatedly.
#include <dlfcn.h>
#include <mpi.h>
#include <setjmp.h>
#include <time.h>

static jmp_buf caught;
static volatile int returns;

void compute(void) {
    for (clock_t end = clock() + CLOCKS_PER_SEC / 100; clock() < end;)
        for (int step = 0; step < 100000; step++) returns++;
}

static void jump(MPI_Comm *communicator, int *error, ...) {
    MPI_Barrier(MPI_COMM_SELF);  // This one is nested, and so is part of the failing call.
    longjmp(caught, 1);
}

static __attribute__((noinline)) void deeper(void) {
    volatile char room[4096];
    room[0] = MPI_Barrier(MPI_COMM_WORLD), returns += room[0];
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    for (int round = 0; argc > 1 && round < 10; round++) {
        void *library = dlopen(argv[1], RTLD_NOW);
        ((void (*)(void))dlsym(library, "compute"))();
        dlclose(library);
    }
    if (argc > 1) return MPI_Finalize();
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(jump, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    if (!setjmp(caught)) MPI_Send(&argc, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!setjmp(caught)) MPI_Send(&argc, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    compute(), deeper(), deeper();
    return MPI_Finalize();
}
