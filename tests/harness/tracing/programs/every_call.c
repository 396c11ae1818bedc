// Calls of every family, on three ranks. Each rank writes a line for each call, with the bytes that
// it should be given: the larger of what the rank sends and receives.
#include <mpi.h>
#include <stdio.h>

#define DO(bytes, function, ...) (printf(#function " %d\n", bytes), function(__VA_ARGS__))
#define IGNORE MPI_STATUS_IGNORE
#define INT MPI_INT
#define WORLD MPI_COMM_WORLD

static int rank, next, previous, a[1000], b[1000], c[1000], flag, which, many[4];
static int counts[] = {1, 2, 3}, places[] = {0, 10, 20}, byte_places[] = {0, 80, 160};
static MPI_Request r[4];

static void point_to_point(void) {
    MPI_Datatype strided;
    MPI_Message matched;
    MPI_Type_vector(5, 2, 7, INT, &strided);
    MPI_Type_commit(&strided);

    DO(40, MPI_Irecv, b, 1000, INT, MPI_ANY_SOURCE, 1, WORLD, &r[0]);
    DO(40, MPI_Send, a, 1, strided, next, 1, WORLD);
    DO(0, MPI_Wait, &r[0], IGNORE);
    DO(12, MPI_Issend, a, 3, INT, next, 2, WORLD, &r[0]);
    DO(0, MPI_Probe, previous, 2, WORLD, IGNORE);
    DO(12, MPI_Recv, b, 1000, INT, previous, 2, WORLD, IGNORE);
    DO(0, MPI_Waitany, 1, r, &which, IGNORE);
    DO(0, MPI_Send, a, 9, INT, MPI_PROC_NULL, 0, WORLD);
    DO(0, MPI_Recv, a, 9, INT, MPI_PROC_NULL, 0, WORLD, IGNORE);
    DO(4 * (1 + (rank > previous ? rank : previous)), MPI_Sendrecv, a, rank + 1, INT, next, 3, b,
       99, INT, previous, 3, WORLD, IGNORE);
    DO(24, MPI_Sendrecv_replace, a, 6, INT, next, 4, previous, 4, WORLD, IGNORE);

    DO(20, MPI_Isend, a, 5, INT, next, 5, WORLD, &r[0]);
    DO(28, MPI_Isend, a, 7, INT, next, 6, WORLD, &r[1]);
    DO(0, MPI_Irecv, c, 9, INT, MPI_PROC_NULL, 0, WORLD, &r[2]);
    DO(0, MPI_Mprobe, previous, 5, WORLD, &matched, IGNORE);
    DO(20, MPI_Mrecv, b, 99, INT, &matched, IGNORE);
    DO(0, MPI_Mprobe, previous, 6, WORLD, &matched, IGNORE);
    DO(28, MPI_Imrecv, b, 99, INT, &matched, &r[3]);
    DO(0, MPI_Waitall, 4, r, MPI_STATUSES_IGNORE);

    DO(0, MPI_Irecv, b, 99, INT, previous, 7, WORLD, &r[0]);
    DO(0, MPI_Cancel, &r[0]);
    DO(0, MPI_Wait, &r[0], IGNORE);
}

// The receive's row has left the buffer for the file by the time that it completes.
static void late_completion(void) {
    r[0] = MPI_REQUEST_NULL;
    DO(44, MPI_Irecv, b, 99, INT, previous, 8, WORLD, &r[1]);
    for (int call = 0; call < 5000; call++) MPI_Barrier(MPI_COMM_SELF);
    printf("MPI_Barrier 0 5000\n");
    DO(44, MPI_Ssend, a, 11, INT, next, 8, WORLD);
    DO(0, MPI_Waitsome, 2, r, &which, many, MPI_STATUSES_IGNORE);
}

static void polls(void) {
    int tests = 0, probes = 0;
    MPI_Status status;
    DO(8, MPI_Irecv, b, 99, INT, rank, 9, WORLD, &r[1]);
    for (; tests < 20000; tests++) {
        MPI_Testany(2, r, &which, &flag, IGNORE);
        if (tests % 3 == 0) MPI_Iprobe(rank, 10, WORLD, &flag, IGNORE), probes++;
    }
    DO(8, MPI_Send, a, 2, INT, rank, 9, WORLD);
    for (flag = 0; !flag; tests++) MPI_Testany(2, r, &which, &flag, &status);
    if (status.MPI_TAG != 9 || which != 1) MPI_Abort(WORLD, 3);
    printf("MPI_Testany 0 %d\nMPI_Iprobe 0 %d\n", tests, probes);
}

static void persistent(void) {
    DO(0, MPI_Recv_init, b, 99, INT, previous, 11, WORLD, &r[0]);
    DO(0, MPI_Send_init, a, 13, INT, next, 11, WORLD, &r[1]);
    for (int round = 0; round < 2; round++) {
        DO(104, MPI_Startall, 2, r);
        DO(0, MPI_Waitall, 2, r, MPI_STATUSES_IGNORE);
    }
    DO(52, MPI_Start, &r[0]);
    DO(52, MPI_Start, &r[1]);
    for (int again = 0; again < 2; again++) DO(0, MPI_Waitall, 2, r, MPI_STATUSES_IGNORE);
    DO(0, MPI_Request_free, &r[0]);
    DO(0, MPI_Request_free, &r[1]);
#if MPI_VERSION >= 4
    DO(0, MPI_Allreduce_init, a, b, 4, INT, MPI_SUM, WORLD, MPI_INFO_NULL, &r[0]);
    DO(16, MPI_Start, &r[0]);
    DO(0, MPI_Wait, &r[0], IGNORE);
    DO(0, MPI_Request_free, &r[0]);
    DO(12, MPI_Isendrecv, a, 3, INT, next, 12, b, 3, INT, previous, 12, WORLD, &r[0]);
    DO(0, MPI_Wait, &r[0], IGNORE);
    MPI_Count wide[] = {1, 2, 3};
    MPI_Aint wide_places[] = {0, 10, 20};
    MPI_Allgatherv_c(a, rank + 1, INT, b, wide, wide_places, INT, WORLD);
    printf("MPI_Allgatherv 24\n");
#endif
}

// What only the root reads is null or invalid elsewhere.
static void collectives(void) {
    int is_root = rank == 1, own = 4 * (rank + 1), equal[] = {rank + 1, rank + 1, rank + 1};
    MPI_Datatype at_root = is_root ? INT : MPI_DATATYPE_NULL, types[] = {MPI_CHAR, INT, MPI_DOUBLE};
    MPI_Datatype own_types[] = {types[rank], types[rank], types[rank]};
    int ones[] = {1, 1, 1}, *root_counts = is_root ? counts : NULL;
    DO(400, MPI_Bcast, a, 100, INT, 1, WORLD);
    DO(8, MPI_Reduce, a, b, 2, INT, MPI_SUM, 1, WORLD);
    DO(8, MPI_Allreduce, MPI_IN_PLACE, b, 2, INT, MPI_SUM, WORLD);
    DO(8, MPI_Scan, a, b, 2, INT, MPI_SUM, WORLD);
    DO(is_root ? 24 : 8, MPI_Gather, a, 2, INT, b, 2, at_root, 1, WORLD);
    DO(is_root ? 24 : own, MPI_Gatherv, a, rank + 1, INT, b, root_counts, places, at_root, 1,
       WORLD);
    DO(is_root ? 24 : 8, MPI_Scatter, a, 2, at_root, b, 2, INT, 1, WORLD);
    DO(is_root ? 24 : own, MPI_Scatterv, a, root_counts, places, at_root, b, rank + 1, INT, 1,
       WORLD);
    DO(24, MPI_Allgather, MPI_IN_PLACE, 77, MPI_DATATYPE_NULL, b, 2, INT, WORLD);
    DO(24, MPI_Allgatherv, a, rank + 1, INT, b, counts, places, INT, WORLD);
    DO(60, MPI_Alltoall, a, 5, INT, b, 5, INT, WORLD);
    DO(rank == 2 ? 36 : 24, MPI_Alltoallv, a, counts, places, INT, b, equal, places, INT, WORLD);
    DO(rank == 2 ? 24 : 13, MPI_Alltoallw, a, ones, byte_places, types, b, ones, byte_places,
       own_types, WORLD);
    DO(24, MPI_Reduce_scatter, a, b, counts, INT, MPI_SUM, WORLD);
    DO(24, MPI_Reduce_scatter_block, a, b, 2, INT, MPI_SUM, WORLD);
    DO(36, MPI_Iallgather, a, 3, INT, b, 3, INT, WORLD, &r[0]);
    DO(0, MPI_Ibarrier, WORLD, &r[1]);
    DO(0, MPI_Waitall, 2, r, MPI_STATUSES_IGNORE);
}

static void other_communicators(void) {
    MPI_Comm line, ring, half, both;
    int three = 3, is_periodic = 0, others[] = {next, previous}, one = 1;
    DO(0, MPI_Cart_create, WORLD, 1, &three, &is_periodic, 0, &line);
    DO(rank == 1 ? 16 : 8, MPI_Neighbor_alltoall, a, 2, INT, b, 2, INT, line);
    DO(0, MPI_Dist_graph_create_adjacent, WORLD, 1, others + 1, &one, 1, others, &one,
       MPI_INFO_NULL, 0, &ring);
    DO(12, MPI_Neighbor_allgather, a, 3, INT, b, 3, INT, ring);

    // Ranks 0 and 1 are one side, and rank 2 the other.
    DO(0, MPI_Comm_split, WORLD, rank / 2, rank, &half);
    DO(0, MPI_Intercomm_create, half, 0, WORLD, rank < 2 ? 2 : 0, 0, &both);
    int roots[] = {MPI_ROOT, MPI_PROC_NULL, 0};
    DO(rank == 1 ? 0 : 20, MPI_Bcast, a, 5, INT, roots[rank], both);
    DO(rank == 2 ? 16 : 8, MPI_Gather, a, 2, INT, b, 2, INT, rank == 2 ? MPI_ROOT : 0, both);
    DO(0, MPI_Comm_free, &both);
}

static void one_sided(void) {
    MPI_Win window;
    int *memory;
    DO(0, MPI_Win_allocate, 400, 4, MPI_INFO_NULL, WORLD, &memory, &window);
    DO(0, MPI_Win_fence, 0, window);
    DO(16, MPI_Put, a, 4, INT, next, 0, 4, INT, window);
    DO(20, MPI_Get, b, 5, INT, next, 10, 5, INT, window);
    DO(24, MPI_Accumulate, a, 6, INT, next, 20, 6, INT, MPI_SUM, window);
    DO(0, MPI_Win_fence, MPI_MODE_NOSUCCEED, window);
    DO(0, MPI_Win_lock, MPI_LOCK_SHARED, next, 0, window);
    DO(4, MPI_Fetch_and_op, a, b, INT, next, 30, MPI_SUM, window);
    DO(12, MPI_Rget_accumulate, a, 3, INT, c, 3, INT, next, 40, 3, INT, MPI_SUM, window, &r[0]);
    DO(0, MPI_Wait, &r[0], IGNORE);
    DO(0, MPI_Win_unlock, next, window);
    DO(0, MPI_Win_free, &window);
}

// MPI makes calls of its own inside these. The file gets 120 bytes.
static void input_and_output(void) {
    MPI_File file;
    DO(0, MPI_File_open, WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    DO(0, MPI_File_set_view, file, 0, INT, INT, "native", MPI_INFO_NULL);
    DO(40, MPI_File_write_at_all, file, 10 * rank, a, 10, INT, IGNORE);
    DO(0, MPI_File_sync, file);
    DO(0, MPI_Barrier, WORLD);
    DO(20, MPI_File_read_at, file, 25, b, 99, INT, IGNORE);
    DO(28, MPI_File_iread, file, b, 7, INT, &r[0]);
    DO(0, MPI_Wait, &r[0], IGNORE);
    DO(0, MPI_File_close, &file);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    char name[32];
    sprintf(name, "expected.%d", rank);
    if (!freopen(name, "w", stdout)) return 1;
    next = (rank + 1) % 3, previous = (rank + 2) % 3;
    point_to_point(), late_completion(), polls(), persistent(), collectives();
    other_communicators(), one_sided(), input_and_output();
    printf("MPI_Init 0\nMPI_Finalize 0\n");
    return MPI_Finalize();
}
