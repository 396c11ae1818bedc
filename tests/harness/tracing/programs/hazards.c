// Usage: hazards NAME. Each scene returns 0 if it went as it does without a trace.
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FILES = 256, THREADS = 300 };

static void barriers(int count) {
    while (count--) MPI_Barrier(MPI_COMM_SELF);
}

// It closes every descriptor that MPI_Init has not left to MPI, and opens files in their places.
static int reuse_descriptors(void) {
    int first = FILES / 2, wrong = 0;
    barriers(1);
    for (int number = first; number < 20000; number++) close(number);
    for (int number = first; number < FILES; number++) {
        char name[32];
        sprintf(name, "own-%d", number);
        int file = open(name, O_RDWR | O_CREAT, 0600);
        wrong |= write(file, "hello", 5) != 5 || lseek(file, 0, SEEK_SET);
        dup2(file, number), close(file);
    }
    MPI_Pcontrol(1);
    barriers(20000);
    for (int number = first; number < FILES; number++) {
        struct stat status;
        wrong |= fstat(number, &status) || status.st_size != 5 || lseek(number, 0, SEEK_CUR);
    }
    return wrong;
}

static int fork_and_call(void) {
    int status;
    if (!fork()) MPI_Pcontrol(3), exit(0);
    wait(&status);
    barriers(3);
    return status != 0;
}

static pthread_barrier_t all_alive;

static void *call_and_stay(void *unused) {
    barriers(1);
    pthread_barrier_wait(&all_alive), pthread_barrier_wait(&all_alive);
    return NULL;
}

static int open_beside_many_threads(void) {
    pthread_t threads[THREADS];
    int opened = 0;
    pthread_barrier_init(&all_alive, NULL, THREADS + 1);
    for (int each = 0; each < THREADS; each++) pthread_create(&threads[each], 0, call_and_stay, 0);
    pthread_barrier_wait(&all_alive);
    int files[FILES];
    while (opened < 150 && (files[opened] = open("/dev/null", O_RDONLY)) >= 0) opened++;
    for (int each = 0; each < opened; each++) close(files[each]);
    pthread_barrier_wait(&all_alive);
    for (int each = 0; each < THREADS; each++) pthread_join(threads[each], NULL);
    return opened < 150;
}

static int keep_errno(void) {
    errno = 0;
    MPI_Pcontrol(1, (char *)8);
    barriers(10000);
    return errno != 0;
}

static int exceed_file_size(void) {
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20});
    barriers(100000);
    return 0;
}

// It prints the share of its time that it spent outside MPI, by its own clock.
static int compute_between_calls(void) {
    double began = MPI_Wtime(), in_mpi = 0;
    for (int turn = 0; turn < 600; turn++) {
        for (volatile int step = 0; step < 200000; step++) continue;
        double called = MPI_Wtime();
        barriers(1);
        in_mpi += MPI_Wtime() - called;
    }
    return printf("%f\n", 1 - in_mpi / (MPI_Wtime() - began)) < 0;
}

static void *start_mpi(void *unused) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    return NULL;
}

int main(int count, char **words) {
    const char *scene = words[1];
    int wrong = 0;
    pthread_t starter;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){FILES, FILES});
    if (!strcmp(scene, "started-by-thread"))
        pthread_create(&starter, NULL, start_mpi, NULL), pthread_join(starter, NULL);
    else
        start_mpi(NULL);
    if (!strcmp(scene, "descriptors")) wrong = reuse_descriptors();
    else if (!strcmp(scene, "fork")) wrong = fork_and_call();
    else if (!strcmp(scene, "threads")) wrong = open_beside_many_threads();
    else if (!strcmp(scene, "errno")) wrong = keep_errno();
    else if (!strcmp(scene, "file-size")) wrong = exceed_file_size();
    else if (!strcmp(scene, "contended")) wrong = compute_between_calls();
    else if (!strcmp(scene, "preloaded")) wrong = !strstr(getenv("LD_PRELOAD"), "other.so"), barriers(3);
    else barriers(3);
    MPI_Finalize();
    return wrong;
}
