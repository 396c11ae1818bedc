"""The hosts that a batch system gave this job, or that were named to MPI."""

import os
import re
import shlex
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ClusterShell.NodeSet import NodeSet, NodeSetException

from solvemeter.errors import InputError
from solvemeter.text import read_text

#: Each host's slots, in the order given. It is empty where there is only this machine.
Hosts = dict[str, int]

_BATCH_FILES = ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE")
_MPI_FILES = (
    *("PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"),
    *("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"),
)
_FILE_OPTION = re.compile(r"--?(?:hostfile|machinefile|default-hostfile)|-f")
_LIST_OPTION = re.compile(r"--?hosts?|-H")
_SLOTS = re.compile(r"(?::|\s(?:slots|count|cpu)\s*=\s*)(\d+)")


def available_hosts(launcher: Sequence[str] = ()) -> Hosts:
    """Where a launcher can start ranks. By default it is that of SOLVEMETER_MPIEXEC."""
    named = split_off_hosts(launcher or users_launcher())[1]
    return named or batch_hosts() or _hosts_in_file_of(_MPI_FILES)


def batch_hosts() -> Hosts:
    if not (node_list := os.environ.get("SLURM_JOB_NODELIST")):
        return _hosts_in_file_of(_BATCH_FILES)
    try:
        # Each range by itself, since a NodeSet sorts, and the CPU counts follow Slurm's order.
        ranges = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list)
        names = [name for part in ranges for name in NodeSet(part, resolver=None)]
    except NodeSetException as error:
        raise InputError(f"cannot read SLURM_JOB_NODELIST: {error}") from None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return dict.fromkeys(names, 1) | dict(zip(names, cpus, strict=False))


def count_batch_nodes() -> int:
    slurm_nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    return int(slurm_nodes) if slurm_nodes.isdecimal() else len(batch_hosts())


def users_launcher() -> list[str]:
    return shlex.split(os.environ.get("SOLVEMETER_MPIEXEC", ""))


def split_off_hosts(launcher: Sequence[str]) -> tuple[list[str], Hosts]:
    """An mpiexec's words without those that name hosts, and the hosts.

    >>> split_off_hosts(["mpiexec", "--host", "a:2,b", "-v"])
    (['mpiexec', '-v'], {'a': 2, 'b': 1})
    """
    if not launcher or Path(launcher[0]).name == "srun":
        return list(launcher), {}
    kept, listed, filed, words = list[str](), Hosts(), Hosts(), iter(launcher)
    for word in words:
        option, _, value = word.partition("=")
        if _FILE_OPTION.fullmatch(option):
            path = Path(value or next(words, ""))
            if not (filed := _parse_hosts(read_text(path).splitlines())):
                raise InputError(f"the host file {path} names no host")
        elif _LIST_OPTION.fullmatch(option):
            listed = _parse_hosts((value or next(words, "")).split(","))
        else:
            kept.append(word)
    return kept, listed or filed


def short_name(host: str) -> str:
    """Batch systems and `hostname` differ in whether they give the domain."""
    host = socket.gethostname() if host in ("localhost", "127.0.0.1") else host
    return host if host.replace(".", "").isdecimal() else host.partition(".")[0].lower()


def is_this_host(host: str) -> bool:
    names = socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")
    return short_name(host) in map(short_name, names)


def _hosts_in_file_of(variables: Iterable[str]) -> Hosts:
    paths = (Path(os.environ.get(variable, "")) for variable in variables)
    return next((_parse_hosts(read_text(p).splitlines()) for p in paths if p.is_file()), {})


def _parse_hosts(lines: Iterable[str]) -> Hosts:
    """A line is `name`, `name:2` or `name slots=2`. A name that is repeated adds up."""
    hosts = Counter[str]()
    for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
        slots = _SLOTS.search(line)
        hosts[re.split(r"[:\s]", line)[0]] += int(slots[1]) if slots else 1
    return dict(+hosts)
