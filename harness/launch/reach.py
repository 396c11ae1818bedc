"""Working out, from a launcher's command line, the hosts on which it can start processes."""

import getopt
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.launch.allocation import available_hosts, batch_hosts

#: The commands that ask Slurm, PBS, Grid Engine or LSF for a new job.
SUBMITTERS = ("salloc", "sbatch", "qsub", "qrsh", "bsub")
# These start tasks on the nodes of the current job.
_TASK_LAUNCHERS = ("srun", "aprun", "jsrun", "pbsdsh", "blaunch")
_MPIEXEC = re.compile(r"(?:mpiexec|mpirun|prterun|orterun)(?:\.\w+)?")
# Each of these options makes a launcher print something and start nothing.
_QUERIES = ("--version", "-version", "-V", "--help", "-help", "--usage", "--test-only")
_SSH_OPTIONS = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"
_FILE_TRANSFER = re.compile(r"(?:\S*/)?(?:git-\S+|rsync|scp|sftp)\b")


def is_launcher(name: str) -> bool:
    """Return whether the program `name` can start processes on other hosts."""
    return name in (*SUBMITTERS, *_TASK_LAUNCHERS, "ssh") or bool(_MPIEXEC.fullmatch(name))


def hosts_in_reach(
    command: Sequence[str], variables: Mapping[str, str], folder: Path
) -> list[str] | None:
    """Return the hosts that a launcher's command may use, or None if they cannot be known.

    `variables` and `folder` are its environment and working directory. An empty list means that it
    uses at most this host.

    >>> hosts_in_reach(["ssh", "-p", "22", "me@n7", "./solver"], {}, Path())
    ['n7']
    """
    name, options = Path(command[0]).name, _before_program(command)
    if name == "ssh":
        return _ssh_hosts(command[1:])
    # To qsub, -V means that the environment is exported.
    if any(word in _QUERIES and (name, word) != ("qsub", "-V") for word in options):
        return []
    try:
        if _MPIEXEC.fullmatch(name):
            # Each program of an MPMD command may name its own hosts.
            parts = (shlex.split(part) for part in shlex.join(command[1:]).split(" : "))
            launches = (_before_program([name, *part]) for part in parts)
            return [host for each in launches for host in available_hosts(each, variables, folder)]
        if name == "srun":
            return _srun_hosts(" ".join(options), variables)
        return None if name in SUBMITTERS else list(batch_hosts(variables)) or None
    except (InputError, ValueError):
        return None


def mpiexec_words(command: Sequence[str]) -> list[str]:
    """Return an mpiexec command's words before the program, or [] for any other command."""
    return _before_program(command) if _MPIEXEC.fullmatch(Path(command[0]).name) else []


def _before_program(command: Sequence[str]) -> list[str]:
    """Return a launcher's words before the program, or all of them if there is no program.

    The program is the first executable that is not an option's value.
    """
    for index, word in enumerate(command[1:], 1):
        # An option's value may also name a program, as in `--map-by node` or `--mca plm ssh`.
        is_value = re.search(r"-(?:by|to|\w*file|launcher\S*|bootstrap\S*)$", command[index - 1])
        is_value = is_value or re.fullmatch(r"-\S*(?:mca|env)", command[max(0, index - 2)])
        if shutil.which(word) and not is_value:
            return list(command[:index])
    return list(command)


def _srun_hosts(options: str, variables: Mapping[str, str]) -> list[str] | None:
    """Return the nodes that srun may use, or None if it starts a new job or joins another one."""
    job = re.search(r" --jobid[= ](\S+)", options)
    is_in_job = "SLURM_JOB_ID" in variables and (not job or job[1] == variables["SLURM_JOB_ID"])
    # Slurm adds nodes to those that --nodelist names, unless --nodes leaves no room for more.
    named = re.search(r" (?:-w ?|--nodelist[= ])([^\s/]+)(?!\S)", options)
    count = re.search(r" (?:-N ?|--nodes[= ])(?:\d+-)?(\d+)(?!\S)", options)
    if named and count and " : " not in options:
        hosts = list(batch_hosts({"SLURM_JOB_NODELIST": named[1]}))
        if int(count[1]) <= len(hosts):
            return hosts
    return list(batch_hosts(variables)) if is_in_job else None


def _ssh_hosts(arguments: Sequence[str]) -> list[str]:
    """Return the host of an ssh command, unless it only forwards a connection or copies files."""
    try:
        before, (destination, *rest) = getopt.getopt(list(arguments), _SSH_OPTIONS)
        after, remote = getopt.getopt(rest, _SSH_OPTIONS)
    except (getopt.GetoptError, ValueError):
        return []
    runs_nothing = {"-G", "-N", "-O", "-W"} & {option for option, _ in before + after}
    if runs_nothing or _FILE_TRANSFER.match(" ".join(remote)):
        return []
    return [destination.rpartition("@")[2]]
