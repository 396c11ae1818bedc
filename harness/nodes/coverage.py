"""Which nodes a measured command runs on, as far as that can be known beforehand."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from solvemeter.harness.launch.allocation import (
    Hosts,
    available_hosts,
    batch_hosts,
    count_batch_nodes,
    is_this_host,
)
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.machine import node_name

_MPIEXEC = re.compile(r"(?:mpiexec|mpirun|prterun|orterun)(?:\.\w+)?")
_UNREAD_PLACEMENT = re.compile(r"rankfile|configfile|^--app$|^--?rf$", re.IGNORECASE)


@dataclass(frozen=True)
class Coverage:
    """The nodes to sample. `mpiexec` is the command's own, where only that knows of the hosts."""

    count: int = 1
    hosts: Hosts | None = None
    mpiexec: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_local(self) -> bool:
        return self.count == 1 and not self.hosts

    def launcher(self) -> Launcher:
        if self.mpiexec:
            return Launcher.find(program=[self.mpiexec])
        return Launcher.find(
            "srun" if "SLURM_JOB_ID" in os.environ and shutil.which("srun") else None
        )

    def placement(self) -> Placement:
        return Placement(self.count, "agents", self.hosts or {})


def cover(command: Sequence[str], nodes: int | None) -> Coverage:
    """`nodes` is the user's count. A batch job holds its nodes, whatever runs on them."""
    own_words = _launcher_words(command)
    if nodes or count_batch_nodes() > 1:
        count = nodes or count_batch_nodes()
        hosts = batch_hosts() or available_hosts(own_words)
        nearest = sorted(hosts, key=lambda host: not is_this_host(host))[:count]
        return Coverage(count, {host: hosts[host] for host in nearest} if count > 1 else None)
    hosts = available_hosts(own_words)
    lack = f"only {node_name()} was metered"
    if any(map(_UNREAD_PLACEMENT.search, own_words)) or (own_words and ":" in command):
        return Coverage(notes=(f"{lack}; the launcher may have used other hosts",))
    if all(map(is_this_host, hosts)):
        return Coverage()
    if not own_words:
        return Coverage(
            notes=(f"{lack}, though MPI knows of {len(hosts)} hosts; --nodes meters more",)
        )
    note = f"every host named to MPI was metered, whether or not it got ranks: {', '.join(hosts)}"
    return Coverage(len(hosts), hosts, command[0], (note,))


def _launcher_words(command: Sequence[str]) -> list[str]:
    """Those up to the program, if the command is an mpiexec."""
    if not _MPIEXEC.fullmatch(Path(command[0]).name):
        return []
    for place, word in enumerate(command[1:], 1):
        # A value may be the name of a program too, as in `--map-by node` or `--mca plm ssh`.
        is_value = re.search(r"-(?:by|to|\w*file|launcher\S*|bootstrap\S*)$", command[place - 1])
        is_value = is_value or re.fullmatch(r"-\S*(?:mca|env)", command[max(0, place - 2)])
        if shutil.which(word) and not is_value:
            return list(command[:place])
    return list(command)
