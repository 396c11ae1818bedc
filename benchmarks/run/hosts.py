"""The assignment of ranks to hosts, and the notes that warn the user of a poor placement.

This module makes no MPI calls.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.launch.allocation import short_name
from solvemeter.harness.launch.placement import round_robin
from solvemeter.harness.records.result import TOO_FEW_CORES

_MAX_NAMED_HOSTS = 4


class RankAssignment(NamedTuple):
    """Where one rank or standby process runs: its host, and the physical cores it may use."""

    host: str
    cores: set[int]


def order_processes(problem: Problem, hosts: Sequence[str]) -> list[int]:
    """Choose each process's rank, and return the indices of the processes in rank order.

    `hosts` has the host of each process. The plan's ranks are taken round-robin from the hosts, and
    the other processes come last and stand by. The chosen processes keep their order, unless the
    solve can survive the loss of any one host only when each protected group of ranks is spread
    round-robin over the hosts.
    """
    by_host = defaultdict(list)
    for process, host in enumerate(hosts):
        by_host[host].append(process)
    interleaved = [by_host[host].pop(0) for host in round_robin(Counter(hosts))]
    active, standby = interleaved[: problem.plan.ranks], interleaved[problem.plan.ranks :]

    grouped = (rank for group in problem.workload.protected_groups(problem.plan) for rank in group)
    spread = [process for _, process in sorted(zip(grouped, active, strict=True))]
    for order in (sorted(active), spread):
        if not exposed_hosts(problem, [hosts[process] for process in order]):
            return order + standby
    return sorted(active) + standby


def exposed_hosts(problem: Problem, host_of_rank: Sequence[str]) -> list[str]:
    """Return the hosts that run more ranks of any one protected group than the tolerance.

    The solve could not recover from the loss of such a host. A protected group is a row of the grid
    with its spares for IMe, and all ranks otherwise.
    """
    groups = problem.workload.protected_groups(problem.plan)
    counts = (Counter(host_of_rank[rank] for rank in group) for group in groups)
    exposed = {host for each in counts for host in each if each[host] > problem.plan.tolerance}
    return [host for host in dict.fromkeys(host_of_rank) if host in exposed]


def ranks_by_host(problem: Problem, assignments: Sequence[RankAssignment]) -> dict[str, int]:
    """Count the compute and spare ranks on each host, given the assignments in rank order.

    A host that has only standby processes counts 0.
    """
    counts = Counter(each.host for each in assignments[: problem.plan.ranks])
    return {each.host: counts[each.host] for each in assignments}


def placement_notes(
    problem: Problem, assignments: Sequence[RankAssignment], settings: LaunchSettings
) -> Iterator[str]:
    """Yield a note for the user on each problem with where the ranks run.

    The problems are a placement other than the requested one, idle nodes, more threads than cores,
    and hosts whose loss the tolerance does not cover. `assignments` is in rank order.
    """
    config, got = problem.config, Counter(each.host for each in assignments)
    requested, actual = settings.requested_ranks, f"the launcher placed {_counts(got)}"
    if requested and sorted(requested.values()) != sorted(got.values()):
        yield f"the requested placement of ranks was {_counts(requested)}, but {actual}"
    elif config.nodes and config.nodes != len(got) and not settings.is_supervised:
        yield f"the ranks were requested on {config.nodes} nodes, but {actual}"

    if (idle_count := len(settings.allocated_hosts) - len(got)) > 0:
        used = set(map(short_name, got))
        idle = [host for host in settings.allocated_hosts if short_name(host) not in used]
        names = f" ({_listed(idle)})" if len(idle) == idle_count else ""
        idle_nodes = f"{idle_count} of the {len(settings.allocated_hosts)} nodes{names}"
        yield f"{idle_nodes} got no rank; the energy does not include idle nodes"

    active = assignments[: problem.plan.ranks]
    if crowded := list(_crowded_hosts(active, config.threads)):
        yield f"{TOO_FEW_CORES}, which slows the solve: {_listed(crowded)}"
    if config.tolerance and max(len(got), len(settings.allocated_hosts)) > 1:
        exposed = exposed_hosts(problem, [each.host for each in active])
        if exposed:
            yield (
                f"losing a whole host ({_listed(exposed)}) would take more ranks than a tolerance "
                f"of {config.tolerance} covers; use more hosts, or a larger tolerance"
            )


def _crowded_hosts(assignments: Sequence[RankAssignment], threads: int) -> Iterator[str]:
    """Yield a description of each host with too few cores for all its threads, or for one rank's.

    `threads` is the number of threads per rank.
    """
    by_host = defaultdict(list)
    for each in assignments:
        by_host[each.host].append(each.cores)
    for host, cores_by_rank in by_host.items():
        cores, fewest = len(set().union(*cores_by_rank)), min(map(len, cores_by_rank))
        if threads * len(cores_by_rank) > cores:
            yield f"{host} runs {threads * len(cores_by_rank)} threads on {_cores(cores)}"
        elif threads > fewest:
            yield f"a rank on {host} runs {threads} threads on {_cores(fewest)}"


def _cores(count: int) -> str:
    return "1 core" if count == 1 else f"{count} cores"


def _counts(by_host: Mapping[str, int]) -> str:
    return _listed([f"{count} on {host}" for host, count in by_host.items()])


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MAX_NAMED_HOSTS} more" if items[_MAX_NAMED_HOSTS:] else ""
    return ", ".join(items[:_MAX_NAMED_HOSTS]) + more
