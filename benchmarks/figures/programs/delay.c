// A library to preload into two ranks of one host, which delays each message by DELAY_SECONDS.
//
// A sender notes the time of each message in the shared file DELAY_FILE, and the receiving call
// does not return before that time plus the delay. The sender is not held up, as on a real network.
// The library knows only the calls of LAMMPS and ScaLAPACK, and takes the nth receive for the nth send.
#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 1 << 20, POINT_TO_POINT = 0, COLLECTIVE = 1 };

static volatile double (*sent_at)[2][SLOTS];  // by sending rank, kind and number
static long sent[2], received[2], posted = -1;
static double delay;
static int rank;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void note_send(int kind) {
    if (!sent_at) {
        int file = open(getenv("DELAY_FILE"), O_RDWR | O_CREAT, 0600);
        if (ftruncate(file, 2 * sizeof *sent_at)) abort();
        sent_at = mmap(NULL, 2 * sizeof *sent_at, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        delay = atof(getenv("DELAY_SECONDS"));
        PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    }
    if (kind >= 0) sent_at[rank][kind][sent[kind]++ % SLOTS] = now();
}

// Holds back a call that has received a message. `error` is that call's result, which is returned.
static int hold(int error, int kind, long number) {
    note_send(-1);
    while (now() < sent_at[1 - rank][kind][number % SLOTS] + delay) continue;
    return error;
}

static int is_shared(MPI_Comm comm) {
    int size;
    return PMPI_Comm_size(comm, &size), size > 1;
}

static int is_root(int root, MPI_Comm comm) {
    int own;
    return PMPI_Comm_rank(comm, &own), own == root;
}

// Makes a call in which this rank sends, receives or does both, if its communicator has both ranks.
#define DELAYED(kind, sends, receives, call)                       \
    if (is_shared(comm) && (sends)) note_send(kind);               \
    int error = call;                                              \
    return is_shared(comm) && (receives) ? hold(error, kind, received[kind]++) : error

int MPI_Send(const void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm) {
    DELAYED(POINT_TO_POINT, 1, 0, PMPI_Send(data, count, type, peer, tag, comm));
}

int MPI_Isend(const void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request *request) {
    DELAYED(POINT_TO_POINT, 1, 0, PMPI_Isend(data, count, type, peer, tag, comm, request));
}

int MPI_Recv(void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
             MPI_Status *status) {
    DELAYED(POINT_TO_POINT, 0, 1, PMPI_Recv(data, count, type, peer, tag, comm, status));
}

int MPI_Irecv(void *data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm,
              MPI_Request *request) {
    posted = received[POINT_TO_POINT]++;
    return PMPI_Irecv(data, count, type, peer, tag, comm, request);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status) {
    long number = posted;
    int error = PMPI_Wait(request, status);
    posted = -1;
    return number < 0 ? error : hold(error, POINT_TO_POINT, number);
}

int MPI_Sendrecv(const void *out, int out_count, MPI_Datatype out_type, int target, int out_tag,
                 void *in, int in_count, MPI_Datatype in_type, int source, int in_tag,
                 MPI_Comm comm, MPI_Status *status) {
    DELAYED(POINT_TO_POINT, 1, 1,
            PMPI_Sendrecv(out, out_count, out_type, target, out_tag, in, in_count, in_type, source,
                          in_tag, comm, status));
}

int MPI_Barrier(MPI_Comm comm) { DELAYED(COLLECTIVE, 1, 1, PMPI_Barrier(comm)); }

int MPI_Allreduce(const void *out, void *in, int count, MPI_Datatype type, MPI_Op op,
                  MPI_Comm comm) {
    DELAYED(COLLECTIVE, 1, 1, PMPI_Allreduce(out, in, count, type, op, comm));
}

int MPI_Bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    DELAYED(COLLECTIVE, is_root(root, comm), !is_root(root, comm),
            PMPI_Bcast(data, count, type, root, comm));
}

int MPI_Reduce(const void *out, void *in, int count, MPI_Datatype type, MPI_Op op, int root,
               MPI_Comm comm) {
    DELAYED(COLLECTIVE, !is_root(root, comm), is_root(root, comm),
            PMPI_Reduce(out, in, count, type, op, root, comm));
}
