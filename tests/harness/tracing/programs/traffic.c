// Random messages among three ranks, on communicators that differ only in their context or in the
// order of their ranks. Every rank draws the same plan. A message's size is 4 * (its number % 61),
// so a receive that is matched with the wrong send has the wrong size. Each rank prints what it sent.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 3, COMMS = 5, BATCH = 40 };

static int rank, out[64], in[BATCH][64];

// Returns a world rank's rank in a communicator, or in the remote group of the last one.
static int rank_in(int comm, int world) {
    return comm == 3 ? RANKS - 1 - world : comm == 4 ? world == 2 : world;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm comms[COMMS] = {MPI_COMM_WORLD}, side;
    MPI_Request requests[BATCH], last_word;
    long messages[RANKS] = {0}, bytes[RANKS] = {0};
    int final;
    unsigned seed = 1;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_dup(MPI_COMM_WORLD, &comms[1]), MPI_Comm_free(&comms[1]);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &comms[3]);
    MPI_Comm_dup(MPI_COMM_WORLD, &comms[1]), MPI_Comm_dup(MPI_COMM_WORLD, &comms[2]);
    MPI_Comm_split(MPI_COMM_WORLD, rank > 0, rank, &side);
    MPI_Intercomm_create(side, 0, MPI_COMM_WORLD, rank == 0, 9, &comms[4]);
    // This receive stays open during all the others.
    MPI_Irecv(&final, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, side, &last_word);

    for (int first = 0; first < atoi(argv[1]); first += BATCH) {
        int count = 0, source = rand_r(&seed) % RANKS, target = (source + 1 + first / BATCH % 2) % RANKS;
        int on[BATCH], tags[BATCH], which;
        for (int place = 0; place < BATCH; place++) {
            on[place] = rand_r(&seed) % (source && target ? COMMS - 1 : COMMS);
            tags[place] = rand_r(&seed) % 3;
        }
        for (int place = 0; rank == source && place < BATCH; place++) {
            int size = (first + place) % 61, peer = rank_in(on[place], target);
            MPI_Isend(out, size, MPI_INT, peer, tags[place], comms[on[place]], &requests[count++]);
            messages[target]++, bytes[target] += 4 * size;
        }
        // The receives are posted one communicator at a time, and so not in the order of the sends.
        for (int comm = COMMS - 1; rank == target && comm >= 0; comm--)
            for (int place = 0; place < BATCH; place++)
                if (on[place] == comm)
                    MPI_Irecv(in[place], 64, MPI_INT, rank_in(comm, source),
                              place % 2 ? MPI_ANY_TAG : tags[place], comms[comm], &requests[count++]);
        if (count) MPI_Waitany(count, requests, &which, MPI_STATUS_IGNORE);
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
        if (first % (50 * BATCH) == 0) MPI_Bcast(out, 0, MPI_INT, 0, comms[3]);
    }
    int other = rank == 0 ? 0 : 2 - rank;
    MPI_Send(out, 1, MPI_INT, other, 0, side), MPI_Wait(&last_word, MPI_STATUS_IGNORE);
    messages[rank ? 3 - rank : 0]++, bytes[rank ? 3 - rank : 0] += 4;
    for (int target = 0; target < RANKS; target++)
        if (messages[target]) printf("%d %d %ld %ld\n", rank, target, messages[target], bytes[target]);
    return MPI_Finalize();
}
