#include "sizes.h"

enum { LEAST_PACKED_BYTES = 1024 };  // Packing less than this takes no time that matters.

bool is_inter(Word comm) {
    int flag = 0;
    mpi.comm_test_inter(comm, &flag);
    return flag;
}

int rank_in(Word comm) {
    int rank = 0;
    mpi.comm_rank(comm, &rank);
    return rank;
}

Peers own_group(Word comm) {
    Peers peers = {0};
    mpi.comm_size(comm, &peers.count);
    return peers;
}

Peers group(Word comm) {
    Peers peers = {0};
    (is_inter(comm) ? mpi.comm_remote_size : mpi.comm_size)(comm, &peers.count);
    return peers;
}

static Peers neighbors(Word comm, bool are_sources) {
    int topology, first = 0, second = 0, weighted;
    mpi.topo_test(comm, &topology);
    if (topology == mpi.cartesian) {
        mpi.cartdim_get(comm, &first);
        return (Peers){.count = 2 * first, .is_cartesian = true, .comm = comm};
    }
    if (topology == mpi.graph) {
        mpi.graph_neighbors_count(comm, rank_in(comm), &first);
        return (Peers){.count = first};
    }
    mpi.dist_graph_neighbors_count(comm, &first, &second, &weighted);
    return (Peers){.count = are_sources ? first : second};
}

Peers sources(Word comm) { return neighbors(comm, true); }
Peers destinations(Word comm) { return neighbors(comm, false); }

bool is_root(int root, Word comm) { return root == (is_inter(comm) ? mpi.root : rank_in(comm)); }

int64_t data(int64_t count, Word type) {
    int64_t bytes_each = 0;
    if (count) mpi.type_size(type, &bytes_each);  // With a count of 0, the type may be invalid.
    return count * bytes_each;
}

bool needs_packing(int64_t count, Word type) {
    int64_t bytes = data(count, type), lower_bound, extent;
    if (bytes < LEAST_PACKED_BYTES || mpi.type_extent(type, &lower_bound, &extent)) return false;
    return count * extent != bytes;
}

int64_t received(Word status) {
    int64_t bytes = 0;
    mpi.get_elements(status, mpi.byte, &bytes);
    return bytes;
}

static bool exists(Peers peers, int peer) {
    int sides[2];
    if (!peers.is_cartesian) return true;
    mpi.cart_shift(peers.comm, peer / 2, 1, &sides[0], &sides[1]);
    return sides[peer % 2] != mpi.proc_null;
}

static int64_t count_for(Peers peers, Counts counts, int peer) {
    if (!exists(peers, peer)) return 0;
    return counts.bytes_each == sizeof(int) ? ((const int *)counts.values)[peer]
                                            : ((const int64_t *)counts.values)[peer];
}

int64_t each(Peers peers, int64_t count, Word type) {
    int existing = peers.count;
    for (int peer = 0; peers.is_cartesian && peer < peers.count; peer++)
        existing -= !exists(peers, peer);
    return data(existing * count, type);
}

int64_t sum_varying(Peers peers, Counts counts, Word type) {
    int64_t count = 0;
    for (int peer = 0; peer < peers.count; peer++) count += count_for(peers, counts, peer);
    return data(count, type);
}

int64_t sum_typed(Peers peers, Counts counts, Word types) {
    int64_t bytes = 0;
    for (int peer = 0; peer < peers.count; peer++)
        bytes += data(count_for(peers, counts, peer), handle_at(types, peer));
    return bytes;
}
