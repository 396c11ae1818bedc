// Each burst between two barriers touches pages in another way. The program prints the CPU seconds
// of the last one. With WITH_PAPI, it also counts its own page faults through PAPI.
#include <assert.h>
#include <mpi.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_PAPI
#include <papi.h>
#endif

static sem_t may_work, has_worked;

static void *touch(void *pages) {
    size_t bytes = (size_t)pages * getpagesize();
    void *memory = mmap(NULL, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    memset(memory, 1, bytes);
    munmap(memory, bytes);
    return NULL;
}

static double seconds_of(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void *spin(void *unused) {
    while (seconds_of(CLOCK_THREAD_CPUTIME_ID) < 0.03) continue;
    return NULL;
}

static void on_threads(int count, void *(*work)(void *), size_t pages) {
    pthread_t threads[count];
    for (int each = 0; each < count; each++)
        pthread_create(&threads[each], NULL, work, (void *)pages);
    for (int each = 0; each < count; each++) pthread_join(threads[each], NULL);
}

static void *touch_when_told(void *pages) {
    sem_wait(&may_work), touch(pages), sem_post(&has_worked);
    sem_wait(&may_work), on_threads(1, touch, 2 * (size_t)pages), sem_post(&has_worked);
    return NULL;
}

static void *call_mpi(void *pages) {
    MPI_Barrier(MPI_COMM_SELF), touch(pages), MPI_Barrier(MPI_COMM_SELF);
    return NULL;
}

static void barrier(void) { MPI_Barrier(MPI_COMM_SELF); }

int main(void) {
    int provided, rank;
    pthread_t early;
    sem_init(&may_work, 0, 0), sem_init(&has_worked, 0, 0);
    pthread_create(&early, NULL, touch_when_told, (void *)1000);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#ifdef WITH_PAPI
    int set = PAPI_NULL;
    long long faults;
    assert(!PAPI_is_initialized() && PAPI_library_init(PAPI_VER_CURRENT) == PAPI_VER_CURRENT);
    assert(!PAPI_create_eventset(&set) && !PAPI_add_named_event(set, "perf::PAGE-FAULTS"));
    assert(!PAPI_start(set) && !touch((void *)500) && !PAPI_stop(set, &faults));
    assert(500 <= faults && faults < 550);
    PAPI_shutdown();
#endif
    barrier(), barrier(), barrier();
    sem_post(&may_work), sem_wait(&has_worked), barrier();  // A thread that is older than MPI.
    sem_post(&may_work), sem_wait(&has_worked), barrier();  // A thread that this one creates.
    on_threads(3, touch, 1000), barrier();                  // Threads that have ended.
    on_threads(1, call_mpi, 4000), barrier();               // A thread with bursts of its own.
    if (!fork()) touch((void *)5000), _exit(0);
    wait(NULL), barrier();
    double began = seconds_of(CLOCK_PROCESS_CPUTIME_ID);
    on_threads(2, spin, 0);
    double seconds = seconds_of(CLOCK_PROCESS_CPUTIME_ID) - began;
    barrier();
    printf("%d %f\n", rank, seconds);
    return MPI_Finalize();
}
