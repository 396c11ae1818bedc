"""The placement of a job's ranks on hosts and cores, independent of any launcher."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import psutil

from solvemeter.errors import InputError
from solvemeter.harness.launch.allocation import (
    Hosts,
    available_hosts,
    is_this_host,
    slurm_cores,
    user_launcher_command,
)
from solvemeter.harness.machine import usable_cores
from solvemeter.harness.records.configuration import LaunchOptions

_THIS_MACHINE = "localhost"


@dataclass(frozen=True)
class Placement:
    """The distribution of a job's ranks over its hosts.

    The policy `span` spreads the ranks evenly over the hosts and their sockets. `fill` takes each
    host's cores in order. `agents` puts one unbound process on each host. Every host gets ranks if
    there are enough, and the ranks of a host are numbered consecutively. `threads` is the number of
    threads per rank, and `ulfm` turns on MPI's fault tolerance.
    """

    ranks: int
    policy: Literal["fill", "span", "agents"] = "span"
    hosts: Hosts = field(default_factory=available_hosts)
    cores_per_node: int | None = None
    threads: int = 1
    ulfm: bool = False

    @classmethod
    def from_options(
        cls, options: LaunchOptions, ranks: int, threads: int = 1, ulfm: bool = False
    ) -> "Placement":
        """Create the placement of `ranks` that the user's launch options select.

        With --nodes, only that many hosts are used, and the local host is preferred. Raise
        `InputError` if the job has fewer hosts.
        """
        hosts = available_hosts(
            [*(user_launcher_command() or ["mpiexec"]), *options.launcher_options]
        )
        if options.nodes:
            if options.nodes > (count := len(hosts) or 1):
                raise InputError(f"--nodes is {options.nodes}, but this job has only {count}")
            nearest = sorted(hosts, key=lambda host: not is_this_host(host))[: options.nodes]
            hosts = {host: hosts[host] for host in hosts if host in nearest}
        return cls(ranks, options.placement or "span", hosts, options.cores_per_node, threads, ulfm)

    @property
    def is_on_unnamed_nodes(self) -> bool:
        """Whether this places one agent per node on nodes whose names only the launcher knows."""
        return self.policy == "agents" and not self.hosts

    @cached_property
    def cores_by_host(self) -> dict[str, int]:
        """The number of cores that the job can use on each host.

        `cores_per_node` applies if it is set. Otherwise each host has its slots. These may count
        hardware threads, so they are limited to the physical cores that Slurm has allocated there,
        and to this machine's if it is one of the hosts. Outside Slurm, if no host has more than one
        slot, each is assumed to have as many cores as this process may use.
        """
        if self.is_on_unnamed_nodes:
            return dict.fromkeys(map(str, range(self.ranks)), 1)
        if self.cores_per_node or not self.hosts:
            return dict.fromkeys(
                self.hosts or [_THIS_MACHINE], self.cores_per_node or usable_cores()
            )
        allocated = {} if self.policy == "agents" else slurm_cores()
        counts = {host: allocated[host].cores for host in self.hosts if host in allocated}
        if set(self.hosts.values()) == {1}:
            cores = dict.fromkeys(self.hosts, usable_cores()) | counts
        else:
            cores = {
                host: min(slots, counts.get(host, slots)) for host, slots in self.hosts.items()
            }
        if self.includes_this_host and (own := psutil.cpu_count(logical=False)):
            return {host: min(count, own) for host, count in cores.items()}
        return cores

    @property
    def includes_this_host(self) -> bool:
        """Whether this machine is one of the hosts, which the login node of a cluster is not."""
        return not self.hosts or any(map(is_this_host, self.hosts))

    @cached_property
    def ranks_by_host(self) -> dict[str, int]:
        """The number of ranks on each host that gets any.

        The policy `fill` fills the hosts in order, unless that would leave one empty or overfill
        one. Otherwise the hosts get a rank each in turn, and a full host is skipped until all are
        full.
        """
        capacity = {
            host: max(1, cores // self.threads) for host, cores in self.cores_by_host.items()
        }
        *full, last = capacity
        rest = self.ranks - sum(capacity[host] for host in full)
        if self.policy == "fill" and 0 < rest <= capacity[last]:
            return capacity | {last: rest}
        turns = round_robin(capacity)
        return dict(Counter(turns[rank % len(turns)] for rank in range(self.ranks)))

    @property
    def ranks_per_node(self) -> int:
        """The largest number of ranks on any one host."""
        return max(self.ranks_by_host.values())

    @property
    def threads_per_core(self) -> float:
        """The number of threads per core on the most heavily loaded host."""
        counts = self.ranks_by_host.items()
        return max(ranks * self.threads / self.cores_by_host[host] for host, ranks in counts)

    @property
    def is_bound(self) -> bool:
        """Whether processes are bound to cores. Agents and oversubscribed ranks are not."""
        return self.threads_per_core <= 1 and self.policy != "agents"

    @property
    def fits_cores_with_hardware_threads(self) -> bool:
        """Whether Slurm's CPUs are hardware threads, and each thread can have a core to itself."""
        allocated = slurm_cores()
        return any(node.cpus_each > 1 for node in allocated.values()) and all(
            host in allocated and ranks * self.threads <= allocated[host].cores
            for host, ranks in self.ranks_by_host.items()
        )

    @property
    def is_filled_in_order(self) -> bool:
        """Whether all hosts but the last get `ranks_per_node` ranks.

        A launcher then needs only that one number, and no count for each host.
        """
        return set(list(self.ranks_by_host.values())[:-1]) <= {self.ranks_per_node}

    def host_of_each_rank(self) -> list[str]:
        return list(Counter(self.ranks_by_host).elements())

    def hosts_with_counts(self) -> str:
        """Return the hosts with their rank counts in mpiexec's syntax, such as "a:2,b:1"."""
        return ",".join(f"{host}:{ranks}" for host, ranks in self.ranks_by_host.items())


def round_robin(slots: Mapping[str, int]) -> list[str]:
    """List the hosts in round-robin order, each as many times as it has slots.

    >>> round_robin({"a": 2, "b": 1})
    ['a', 'b', 'a']
    """
    return [host for turn in range(max(slots.values())) for host in slots if slots[host] > turn]
