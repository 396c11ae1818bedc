// Polls with a number of dependent multiplications between them, which is the argument. The program
// first times that work alone, and prints the share of its CPU time that all work took.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 20, POLLS = 50000 };

static double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int argc, char **argv) {
    int multiplications = atoi(argv[1]), found;
    volatile double factor = 1.000000001;
    double product = 1, by = factor, alone = 0, polling = 0;
    MPI_Init(&argc, &argv);
    for (int round = 0; round < ROUNDS; round++) {
        double start = cpu_seconds();
        for (int step = 0; step < POLLS * multiplications; step++) product *= by;
        factor = product, product = 1;
        double middle = cpu_seconds();
        MPI_Pcontrol(1, "polling");
        for (int poll = 0; poll < POLLS; poll++) {
            for (int step = 0; step < multiplications; step++) product *= by;
            MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
        MPI_Pcontrol(-1, "polling");
        factor = product, product = 1;
        alone += middle - start, polling += cpu_seconds() - middle;
    }
    MPI_Finalize();
    printf("%f\n", alone / polling);
    return 0;
}
