// Usage: scenes NAME [NUMBER]
#include <dlfcn.h>
#include <mpi.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <string>
#include <thread>

static int rank, number;

// As a program does that loads its functions by name.
static auto barrier = (int (*)(MPI_Comm))dlsym(RTLD_DEFAULT, "MPI_Barrier");

// A profiling layer of the program's own.
int MPI_Iprobe(int source, int tag, MPI_Comm comm, int *flag, MPI_Status *status) {
    return number++, PMPI_Iprobe(source, tag, comm, flag, status);
}

static void barriers(int count, MPI_Comm comm = MPI_COMM_SELF) {
    while (count--) barrier(comm);
}

static void phases() {
    MPI_Pcontrol(2);
    barriers(2);
    MPI_Pcontrol(1, "halo exchange");
    barriers(3);
    MPI_Pcontrol(-1, "halo exchange");
    barriers(4);
    MPI_Pcontrol(1, "left in a register");
    barriers(5);
    MPI_Pcontrol(1, 8);
    MPI_Pcontrol(0);
}

static void touch_pages_then_sleep() {
    size_t bytes = 1000 * getpagesize();
    void *pages = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(pages, bytes, MADV_NOHUGEPAGE);
    barriers(1);
    memset(pages, 1, bytes);
    barriers(1);
    for (int nap = 0; nap < 21; nap++) usleep(300), barriers(1);
}

static void threads() {
    for (int turn = 0; turn < 50; turn++) std::thread([] { barriers(2); }).join();
    std::thread([] {
        if (rank) usleep(100000);
        barriers(1, MPI_COMM_WORLD);
    }).join();
}

static void work_between_polls() {
    int flag;
    for (int turn = 0; turn < 20; turn++) {
        for (int poll = 0; poll < 3; poll++)
            MPI_Iprobe(0, 0, MPI_COMM_SELF, &flag, MPI_STATUS_IGNORE);
        usleep(2000);
    }
}

int main(int argc, char **argv) {
    int provided;
    std::string scene = argv[1];
    number = argc > 2 ? atoi(argv[2]) : 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (scene == "phases") phases();
    if (scene == "pages") touch_pages_then_sleep();
    if (scene == "threads") threads();
    if (scene == "polls") work_between_polls();
    if (scene == "calls") barriers(number);
    if (scene == "levels")
        for (int level = 1; level <= number; level++) MPI_Pcontrol(level);
    if (scene == "signal") {
        barriers(10000), barriers(1, MPI_COMM_WORLD);
        if (rank) usleep(300000), raise(number);
        MPI_Recv(&number, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
    return scene == "exit" || scene == "polls" ? number : 0;
}
