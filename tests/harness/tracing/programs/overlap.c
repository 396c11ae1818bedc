// Other threads touch pages while the first thread is inside MPI. The arguments are the numbers of
// idle threads that start before MPI and after it. The program prints its rank, and the CPU seconds
// of its child processes.
#include <mpi.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

typedef struct {
    size_t pages;
    sem_t may_work;
} Worker;

static sem_t has_worked;

static void touch(size_t pages) {
    size_t bytes = pages * getpagesize();
    void *memory = mmap(NULL, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    memset(memory, 1, bytes);
    munmap(memory, bytes);
}

static void *work(void *argument) {
    Worker *worker = argument;
    sem_post(&has_worked);
    sem_wait(&worker->may_work), touch(worker->pages), sem_post(&has_worked);
    return NULL;
}

static Worker *start_worker(size_t pages) {
    Worker *worker = calloc(1, sizeof *worker);
    worker->pages = pages, sem_init(&worker->may_work, 0, 0);
    pthread_create(&(pthread_t){0}, NULL, work, worker);
    sem_wait(&has_worked);
    return worker;
}

// MPI calls this from within MPI_Wait, so these 500 pages are MPI's own.
static int let_work(void *worker, MPI_Status *status) {
    touch(500), sem_post(&((Worker *)worker)->may_work), sem_wait(&has_worked);
    return MPI_SUCCESS;
}

static int release(void *worker) { return MPI_SUCCESS; }

static int cancel(void *worker, int is_complete) { return MPI_SUCCESS; }

static void wait_in_mpi(Worker *worker) {
    MPI_Request request;
    MPI_Grequest_start(let_work, release, cancel, worker, &request);
    MPI_Grequest_complete(request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void poll_in_mpi(Worker *worker) {
    int found;
    sem_post(&worker->may_work);
    while (sem_trywait(&has_worked)) MPI_Iprobe(0, 0, MPI_COMM_SELF, &found, MPI_STATUS_IGNORE);
}

int main(int count, char **words) {
    int provided, rank;
    sem_init(&has_worked, 0, 0);
    for (int idle = atoi(words[1]); idle--;) start_worker(1);
    Worker *early = start_worker(5000);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int idle = atoi(words[2]); idle--;) start_worker(1);
    MPI_Pcontrol(1, "early"), wait_in_mpi(early), MPI_Pcontrol(-1, "early");
    MPI_Pcontrol(1, "late"), wait_in_mpi(start_worker(6000)), MPI_Pcontrol(-1, "late");
    Worker *polled = start_worker(7000);
    MPI_Pcontrol(1, "polled"), poll_in_mpi(polled), MPI_Pcontrol(-1, "polled");

    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    printf("%d %f\n", rank, children.ru_utime.tv_sec + children.ru_utime.tv_usec / 1e6);
    return MPI_Finalize();
}
