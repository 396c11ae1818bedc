"""Where a launcher is to put a job's ranks."""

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
    users_launcher,
)
from solvemeter.harness.machine import usable_cores
from solvemeter.harness.records.configuration import LaunchOptions

THIS_MACHINE = "localhost"


@dataclass(frozen=True)
class Placement:
    """Every host gets ranks, if there are enough, and each host's ranks are numbered in a row.

    `span` shares them evenly over the hosts and their sockets. `fill` takes each host's cores in
    order. `agents` puts one unbound process on each host.
    """

    ranks: int
    policy: Literal["fill", "span", "agents"] = "span"
    hosts: Hosts = field(default_factory=available_hosts)
    cores_per_node: int | None = None
    threads: int = 1
    ulfm: bool = False

    @classmethod
    def asked_by(
        cls, options: LaunchOptions, ranks: int, threads: int = 1, ulfm: bool = False
    ) -> "Placement":
        hosts = available_hosts([*(users_launcher() or ["mpiexec"]), *options.launcher_options])
        if options.nodes:
            if options.nodes > (count := len(hosts) or 1):
                raise InputError(f"--nodes is {options.nodes}, but this job has {count}")
            nearest = sorted(hosts, key=lambda host: not is_this_host(host))[: options.nodes]
            hosts = {host: hosts[host] for host in hosts if host in nearest}
        return cls(ranks, options.placement or "span", hosts, options.cores_per_node, threads, ulfm)

    @property
    def is_on_unnamed_nodes(self) -> bool:
        """Agents for nodes that only the launcher knows."""
        return self.policy == "agents" and not self.hosts

    @cached_property
    def cores_by_host(self) -> dict[str, int]:
        """Slots may be hardware threads, or be left unsaid; then the hosts are like this one."""
        if self.is_on_unnamed_nodes:
            return dict.fromkeys(map(str, range(self.ranks)), 1)
        if self.cores_per_node or set(self.hosts.values()) <= {1}:
            return dict.fromkeys(
                self.hosts or [THIS_MACHINE], self.cores_per_node or usable_cores()
            )
        if any(map(is_this_host, self.hosts)) and (cores := psutil.cpu_count(logical=False)):
            return {host: min(slots, cores) for host, slots in self.hosts.items()}
        return self.hosts

    @cached_property
    def ranks_by_host(self) -> dict[str, int]:
        """Of the hosts that get any. On more hosts than it needs, even `fill` shares evenly."""
        room = {host: max(1, cores // self.threads) for host, cores in self.cores_by_host.items()}
        *full, last = room
        rest = self.ranks - sum(room[host] for host in full)
        if self.policy == "fill" and 0 < rest <= room[last]:
            return room | {last: rest}
        turns = deal(room)
        return dict(Counter(turns[rank % len(turns)] for rank in range(self.ranks)))

    @property
    def ranks_per_node(self) -> int:
        return max(self.ranks_by_host.values())

    @property
    def threads_per_core(self) -> float:
        """On the most crowded host."""
        counts = self.ranks_by_host.items()
        return max(ranks * self.threads / self.cores_by_host[host] for host, ranks in counts)

    @property
    def is_bound(self) -> bool:
        return self.threads_per_core <= 1 and self.policy != "agents"

    @property
    def is_filled_in_order(self) -> bool:
        """Whether a launcher gets the shares right if told only the ranks for each host."""
        return set(list(self.ranks_by_host.values())[:-1]) <= {self.ranks_per_node}

    def host_of_each_rank(self) -> list[str]:
        return list(Counter(self.ranks_by_host).elements())

    def hosts_with_counts(self) -> str:
        return ",".join(f"{host}:{ranks}" for host, ranks in self.ranks_by_host.items())


def deal(places: Mapping[str, int]) -> list[str]:
    """Each host in turn, for as long as it has places.

    >>> deal({"a": 2, "b": 1})
    ['a', 'b', 'a']
    """
    return [host for turn in range(max(places.values())) for host in places if places[host] > turn]
