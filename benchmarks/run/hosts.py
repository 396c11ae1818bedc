"""Which rank sits on which host, and what the user should know of that. No MPI."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from solvemeter.benchmarks.run.launch_settings import Briefing
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.launch.allocation import short_name
from solvemeter.harness.launch.placement import deal

_NAMED_HOSTS = 4


class Seat(NamedTuple):
    """Where a process runs."""

    host: str
    cores: set[int]


def order_processes(problem: Problem, hosts: Sequence[str]) -> list[int]:
    """The processes, whose `hosts` are given, in the order of their ranks. The last stand by.

    Neighbouring ranks share a host, unless only dealing them out lets any one host be lost.
    """
    by_host = defaultdict(list)
    for process, host in enumerate(hosts):
        by_host[host].append(process)
    turns = deal(Counter(hosts))
    dealt = [by_host[host].pop(0) for host in turns]
    working, standby = dealt[: problem.plan.ranks], dealt[problem.plan.ranks :]

    grouped = (rank for group in problem.method.protected_groups(problem.plan) for rank in group)
    spread = [process for _, process in sorted(zip(grouped, working, strict=True))]
    for order in (sorted(working), spread):
        if not exposed_hosts(problem, [hosts[process] for process in order]):
            return order + standby
    return sorted(working) + standby


def exposed_hosts(problem: Problem, host_of_rank: Sequence[str]) -> list[str]:
    """Those with more ranks than the solve can lose."""
    groups = problem.method.protected_groups(problem.plan)
    counts = (Counter(host_of_rank[rank] for rank in group) for group in groups)
    exposed = {host for each in counts for host in each if each[host] > problem.plan.tolerance}
    return [host for host in dict.fromkeys(host_of_rank) if host in exposed]


def ranks_by_host(problem: Problem, seats: Sequence[Seat]) -> dict[str, int]:
    """A host whose processes all stand by has 0."""
    counts = Counter(seat.host for seat in seats[: problem.plan.ranks])
    return {seat.host: counts[seat.host] for seat in seats}


def placement_notes(problem: Problem, seats: Sequence[Seat], briefing: Briefing) -> Iterator[str]:
    """`seats` is in the order of the ranks."""
    config, got = problem.config, Counter(seat.host for seat in seats)
    if briefing.asked and sorted(briefing.asked.values()) != sorted(got.values()):
        yield f"the ranks were to be placed as {_counts(briefing.asked)}, but are {_counts(got)}"
    elif config.nodes and config.nodes != len(got) and not briefing.is_supervised:
        yield f"the ranks were to be placed on {config.nodes} nodes, but are {_counts(got)}"

    if (idle_count := len(briefing.allocated) - len(got)) > 0:
        used = set(map(short_name, got))
        idle = [host for host in briefing.allocated if short_name(host) not in used]
        names = f" ({_listed(idle)})" if len(idle) == idle_count else ""
        share = f"{idle_count} of the {len(briefing.allocated)} nodes{names}"
        yield f"{share} got no rank; idle nodes are not in the energy"

    working = seats[: problem.plan.ranks]
    if crowded := list(_crowded_hosts(working, config.threads)):
        yield f"more threads than cores, which slows the solve: {_listed(crowded)}"
    if config.tolerance and max(len(got), len(briefing.allocated)) > 1:
        exposed = exposed_hosts(problem, [seat.host for seat in working])
        if exposed:
            yield (
                f"{_listed(exposed)}: one host holds more ranks than a tolerance of "
                f"{config.tolerance} can lose; use more hosts, or a larger tolerance"
            )


def _crowded_hosts(seats: Sequence[Seat], threads: int) -> Iterator[str]:
    by_host = defaultdict(list)
    for seat in seats:
        by_host[seat.host].append(seat.cores)
    for host, of_ranks in by_host.items():
        cores, fewest = len(set().union(*of_ranks)), min(map(len, of_ranks))
        if threads * len(of_ranks) > cores:
            yield f"{host} has {threads * len(of_ranks)} on {cores}"
        elif threads > fewest:
            yield f"a rank of {host} has {threads} on {fewest}"


def _counts(by_host: Mapping[str, int]) -> str:
    return _listed([f"{count} on {host}" for host, count in by_host.items()])


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _NAMED_HOSTS} more" if items[_NAMED_HOSTS:] else ""
    return ", ".join(items[:_NAMED_HOSTS]) + more
