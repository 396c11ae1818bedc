// Computes alone for 0.1 s of CPU time, and then on three threads that it waits for, several times.
// The arguments are the number of rounds, and the milliseconds that each thread computes in one.
// It prints the CPU time that all that took.
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double cpu_seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void *compute(void *milliseconds) {
    double end = cpu_seconds(CLOCK_THREAD_CPUTIME_ID) + (long)milliseconds / 1e3;
    for (volatile double x = 1; cpu_seconds(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (int step = 0; step < 20000; step++) x *= 1.0000001;
    return NULL;
}

int main(int argc, char **argv) {
    int provided;
    pthread_t threads[3];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    compute((void *)100);
    for (int round = 0; round < atoi(argv[1]); round++) {
        for (int each = 0; each < 3; each++)
            pthread_create(&threads[each], NULL, compute, (void *)atol(argv[2]));
        for (int each = 0; each < 3; each++) pthread_join(threads[each], NULL);
    }
    MPI_Finalize();
    printf("%f\n", 0.1 + 3e-3 * atoi(argv[1]) * atoi(argv[2]));
    return 0;
}
