// Spends CPU time in known places, and prints how much by its threads' own clocks. Rank 1 only
// waits in MPI. With an argument, each rank is killed before MPI_Finalize.
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

#define BUSY(name, seconds, step)                                \
    static __attribute__((noinline)) void *name(void *unused) {  \
        double start = cpu_seconds();                            \
        while (cpu_seconds() < start + seconds) step;            \
        printf(#name " %f\n", cpu_seconds() - start);            \
        return fflush(stdout), NULL;                             \
    }
#define COUNT for (volatile int count = 0; count < 200000; count++)

static int zeros;
static char buffer[1 << 22];

BUSY(major, 0.3, COUNT)
BUSY(minor, 0.1, COUNT)
BUSY(threaded, 0.2, COUNT)
BUSY(kernel, 0.15, read(zeros, buffer, sizeof buffer))
BUSY(brief, 0.002, COUNT)

static void on_thread(void *(*work)(void *)) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL), pthread_join(thread, NULL);
}

int main(int count, char **words) {
    int rank, provided;
    MPI_Init_thread(&count, &words, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    zeros = open("/dev/zero", O_RDONLY);
    if (rank == 0) {
        // The threads of this team then spin in the OpenMP runtime, for as long as it lets them.
#pragma omp parallel num_threads(2)
        buffer[0] = 0;
        kernel(NULL), major(NULL), on_thread(threaded);
        for (int each = 0; each < 50; each++) on_thread(brief);
        minor(NULL);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (count > 1) raise(SIGKILL);
    MPI_Finalize();
}
