"""Discovery of the job's hosts, from the batch system or from MPI's host lists and host files."""

import os
import re
import shlex
import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ClusterShell.NodeSet import NodeSet, NodeSetException

from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.text import read_text

#: The number of slots of each host, in the order given. Empty means only the local machine.
Hosts = dict[str, int]

_BATCH_HOST_FILE_VARIABLES = ("PBS_NODEFILE", "LSB_DJOB_HOSTFILE")
_MPI_HOST_FILE_VARIABLES = (
    *("PRTE_MCA_prte_default_hostfile", "OMPI_MCA_orte_default_hostfile"),
    *("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"),
)
_FILE_OPTION = re.compile(r"--?(?:hostfile|machinefile|default-hostfile)|-f")
_LIST_OPTION = re.compile(r"--?hosts?|-H")
_SLOTS = re.compile(r"(?::|\s(?:slots|count|cpu)\s*=\s*)(\d+)")
_SCONTROL_SECONDS = 20


class SlurmCores(NamedTuple):
    """The physical cores that a Slurm job has on a node, and how many CPUs Slurm sees in each."""

    cores: int
    cpus_each: int


def available_hosts(
    launcher: Sequence[str] = (), variables: Mapping[str, str] = os.environ, folder: Path = Path()
) -> Hosts:
    """Return the hosts on which a launcher command can start ranks, with their slots.

    The hosts come from the command's own options, or else the batch allocation, or else a host file
    that one of MPI's environment variables names. The command defaults to SOLVEMETER_MPIEXEC. An
    empty result means only the local machine. `variables` and `folder` are the launcher's
    environment and working directory.
    """
    named = split_off_hosts(launcher or user_launcher_command(), folder)[1]
    return named or batch_hosts(variables) or _hosts_in_file_of(_MPI_HOST_FILE_VARIABLES, variables)


def batch_hosts(variables: Mapping[str, str] = os.environ) -> Hosts:
    """Return the hosts and slots of the Slurm, PBS or LSF allocation, or {} outside a batch job.

    Under Slurm, a host's slots are its allocated CPUs. Raises `InputError` if Slurm's node list
    cannot be parsed.
    """
    if not (node_list := variables.get("SLURM_JOB_NODELIST")):
        return _hosts_in_file_of(_BATCH_HOST_FILE_VARIABLES, variables)
    try:
        # Expand each range separately: a NodeSet sorts, but the CPU counts are in Slurm's order.
        ranges = re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list)
        names = [name for part in ranges for name in NodeSet(part, resolver=None)]
    except NodeSetException as error:
        raise InputError(f"cannot read SLURM_JOB_NODELIST: {error}") from None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return dict.fromkeys(names, 1) | dict(zip(names, cpus, strict=False))


def slurm_cores() -> dict[str, SlurmCores]:
    """Return the physical cores that the Slurm job has on each of its nodes.

    Slurm's CPUs may be hardware threads, and only its controller knows whether they are. The result
    is empty outside a Slurm job, or if the controller does not tell.
    """
    if not ("SLURM_JOB_ID" in os.environ and (node_list := os.environ.get("SLURM_JOB_NODELIST"))):
        return {}
    # If the job was limited to some of each core's threads, its CPUs are only those.
    limit = os.environ.get("SLURM_THREADS_PER_CORE", "")
    cpus, cores = batch_hosts(), {}
    for line in _describe_slurm_nodes(node_list).splitlines():
        with suppress(KeyError, ValueError, ZeroDivisionError):
            node = dict(re.findall(r"(\w+)=(\S+)", line))
            name, in_node = node["NodeName"], int(node["Sockets"]) * int(node["CoresPerSocket"])
            cpus_each = int(node["CPUTot"]) // in_node
            allocated_each = min(cpus_each, int(limit) if limit.isdecimal() else cpus_each)
            cores[name] = SlurmCores(min(max(1, cpus[name] // allocated_each), in_node), cpus_each)
    return cores


def count_batch_nodes() -> int:
    """Return the number of nodes in the batch allocation, or 0 outside a batch job."""
    slurm_nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    return int(slurm_nodes) if slurm_nodes.isdecimal() else len(batch_hosts())


def user_launcher_command() -> list[str]:
    """Return the words of the launcher command in SOLVEMETER_MPIEXEC, or [] if it is unset."""
    return shlex.split(os.environ.get("SOLVEMETER_MPIEXEC", ""))


def split_off_hosts(launcher: Sequence[str], folder: Path = Path()) -> tuple[list[str], Hosts]:
    """Split an mpiexec command into the words that do not name hosts, and the hosts that it names.

    A host file is read, relative to `folder`, and `InputError` is raised if it names no host. A
    list of hosts takes precedence over a file. An srun command is returned unchanged, with no
    hosts.

    >>> split_off_hosts(["mpiexec", "--host", "a:2,b", "-v"])
    (['mpiexec', '-v'], {'a': 2, 'b': 1})
    """
    if not launcher or Path(launcher[0]).name == "srun":
        return list(launcher), {}
    others, from_list, from_file, words = list[str](), Hosts(), Hosts(), iter(launcher)
    for word in words:
        option, _, value = word.partition("=")
        if _FILE_OPTION.fullmatch(option):
            path = folder / (value or next(words, ""))
            if not (from_file := _parse_hosts(read_text(path).splitlines())):
                raise InputError(f"the host file {path} names no host")
        elif _LIST_OPTION.fullmatch(option):
            from_list = _parse_hosts((value or next(words, "")).split(","))
        else:
            others.append(word)
    return others, from_list or from_file


def short_name(host: str) -> str:
    """Normalise a host name for comparison, by resolving localhost and dropping the domain.

    Batch systems and `hostname` differ in whether they include the domain.
    """
    host = socket.gethostname() if host in ("localhost", "127.0.0.1") else host
    return host if host.replace(".", "").isdecimal() else host.partition(".")[0].lower()


def is_this_host(host: str) -> bool:
    names = socket.gethostname(), os.environ.get("SLURMD_NODENAME", "")
    return short_name(host) in map(short_name, names)


@cache
def _describe_slurm_nodes(node_list: str) -> str:
    """Return scontrol's description of some nodes, with a line for each, or else its error."""
    command = ["scontrol", "--all", "--oneliner", "show", "node", node_list]
    try:
        return processes.output_of(command, None, _SCONTROL_SECONDS, dies_with_parent=False)
    except InputError as error:
        return str(error)


def _hosts_in_file_of(names: Iterable[str], variables: Mapping[str, str]) -> Hosts:
    """Read the hosts from the first existing file that one of the variables in `names` gives."""
    paths = (Path(variables.get(name, "")) for name in names)
    return next((_parse_hosts(read_text(p).splitlines()) for p in paths if p.is_file()), {})


def _parse_hosts(lines: Iterable[str]) -> Hosts:
    """Parse host lines such as `name`, `name:2` or `name slots=2`. Repeated hosts add up."""
    hosts = Counter[str]()
    for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
        slots = _SLOTS.search(line)
        hosts[re.split(r"[:\s]", line)[0]] += int(slots[1]) if slots else 1
    return dict(+hosts)
