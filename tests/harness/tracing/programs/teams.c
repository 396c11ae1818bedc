// Scenes with OpenMP, each in a phase of its name. Every thread times its own work, and the program
// prints each scene's name with the sum of that work.
#include <mpi.h>
#include <omp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static long useful_us;

// This sleeps, so that the scenes need no free cores. A trace cannot tell that from computing.
static void work(int milliseconds) {
    double start = omp_get_wtime();
    usleep(1000 * milliseconds);
    __atomic_fetch_add(&useful_us, 1e6 * (omp_get_wtime() - start), __ATOMIC_RELAXED);
}

static void serial(void) {
    work(40);
#pragma omp parallel
    work(10);
}

static void imbalance(void) {
#pragma omp parallel
    work(omp_get_thread_num() == 2 ? 60 : 20);
}

static void barriers(void) {
#pragma omp parallel
    for (int turn = 0; turn < 4; turn++) {
        if (omp_get_thread_num() == turn) work(10);
#pragma omp barrier
    }
}

static void loops(void) {
    int copied;
#pragma omp parallel for schedule(dynamic)
    for (int each = 0; each < 2; each++) work(15);
#pragma omp parallel private(copied)
    {
#pragma omp for schedule(dynamic)
        for (int each = 0; each < 2; each++) work(15);
#pragma omp sections
        {
            work(10);
#pragma omp section
            work(10);
        }
#pragma omp single copyprivate(copied)
        work(copied = 10);
        work(copied);
    }
}

static void critical(void) {
#pragma omp parallel
    {
#pragma omp critical
        work(10);
#pragma omp critical(named)
        work(5);
    }
}

static void locks(void) {
    omp_lock_t lock;
    omp_nest_lock_t nested;
    omp_init_lock(&lock), omp_init_nest_lock(&nested);
#pragma omp parallel
    omp_set_lock(&lock), work(8), omp_unset_lock(&lock);
#pragma omp parallel
    omp_set_nest_lock(&nested), work(8), omp_unset_nest_lock(&nested);
}

static void ordered(void) {
#pragma omp parallel for ordered schedule(static, 1)
    for (int each = 0; each < 8; each++) {
#pragma omp ordered
        work(4);
    }
#pragma omp parallel for ordered(1) schedule(static, 1)
    for (int each = 0; each < 8; each++) {
#pragma omp ordered depend(sink : each - 1)
        work(4);
#pragma omp ordered depend(source)
    }
}

static void tasks(void) {
#pragma omp parallel
#pragma omp single
    {
        for (int each = 1; each <= 3; each++) {
#pragma omp task
            work(10 * each);
        }
#pragma omp taskwait
#pragma omp taskloop num_tasks(2)
        for (int each = 1; each <= 2; each++) work(10 * each);
    }
#pragma omp parallel
#pragma omp master
    for (int each = 0; each < 6; each++) {
#pragma omp task
        work(10);
    }
}

static void reduction(void) {
    int sum = 0;
#pragma omp parallel reduction(task, + : sum)
    {
#pragma omp task in_reduction(+ : sum)
        work(20), sum++;
    }
    if (sum != 4) MPI_Abort(MPI_COMM_WORLD, 3);
}

static void nested(void) {
    omp_set_max_active_levels(2);
#pragma omp parallel num_threads(2)
    for (int round = 0; round < 2; round++) {
        work(10);
#pragma omp parallel num_threads(2)
        work(20);
    }
}

static void small(void) {
#pragma omp parallel num_threads(2)
    work(40);
#pragma omp parallel if (0)
    work(10);
}

// Rank 1 joins the barrier late, so rank 0 waits in MPI inside its region.
static void funnelled(void) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#pragma omp parallel
    {
        work(rank ? 50 : 10);
#pragma omp master
        MPI_Barrier(MPI_COMM_WORLD);
#pragma omp barrier
        work(10);
    }
}

static void killed(void) {
#pragma omp parallel
    {
        work(20);
#pragma omp barrier
#pragma omp master
        work(20), MPI_Barrier(MPI_COMM_SELF), raise(SIGKILL);
    }
}

#define SCENE(name) {#name, name}
static const struct {
    const char *name;
    void (*play)(void);
} scenes[] = {
    SCENE(serial), SCENE(imbalance), SCENE(barriers), SCENE(loops), SCENE(critical),
    SCENE(locks), SCENE(ordered), SCENE(tasks), SCENE(reduction), SCENE(nested),
    SCENE(small), SCENE(funnelled), SCENE(killed),
};

int main(int argc, char **argv) {
    int provided;
#pragma omp parallel num_threads(6)
    work(1);
    omp_set_num_threads(4);
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    for (int word = 1; word < argc; word++) {
        int scene = 0;
        while (strcmp(scenes[scene].name, argv[word])) scene++;
        useful_us = 0;
        MPI_Pcontrol(1, argv[word]);
        scenes[scene].play();
        MPI_Pcontrol(-1, argv[word]);
        printf("%s %f\n", argv[word], useful_us / 1e6);
    }
    MPI_Finalize();
#pragma omp parallel num_threads(6)
    work(1);
    return 0;
}
