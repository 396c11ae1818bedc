"""One clock for the whole job."""

import time

from mpi4py import MPI

_ROUND_TRIPS = 16


def find_origin_ns(comm: MPI.Intracomm, nodes: list[str], first_origin_ns: int) -> int:
    """The reading of this node's monotonic clock when rank 0's read `first_origin_ns`. Collective.

    The ranks of a node share its clock. Nodes learn it from each other along a binomial tree, each
    from the shortest of several round trips.
    """
    leaders = sorted({node: rank for rank, node in reversed(list(enumerate(nodes)))}.values())
    origin_ns = first_origin_ns
    if comm.rank in leaders:
        position, reach = leaders.index(comm.rank), 1
        while reach < len(leaders):
            if position < reach and position + reach < len(leaders):
                _serve_time(comm, leaders[position + reach], origin_ns)
            elif reach <= position < 2 * reach:
                origin_ns = _request_time(comm, leaders[position - reach])
            reach *= 2
    return int(comm.allgather(origin_ns)[nodes.index(nodes[comm.rank])])


def _serve_time(comm: MPI.Intracomm, client: int, origin_ns: int) -> None:
    for _ in range(_ROUND_TRIPS):
        comm.recv(source=client)
        comm.send(time.monotonic_ns() - origin_ns, client)


def _request_time(comm: MPI.Intracomm, server: int) -> int:
    trips = []
    for _ in range(_ROUND_TRIPS):
        asked_ns = time.monotonic_ns()
        comm.send(None, server)
        job_ns = comm.recv(source=server)
        answered_ns = time.monotonic_ns()
        trips.append((answered_ns - asked_ns, (asked_ns + answered_ns) // 2 - job_ns))
    return int(min(trips)[1])
