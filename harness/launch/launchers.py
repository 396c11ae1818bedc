"""Construction of the mpiexec or srun command that starts ranks.

Runs, campaign jobs, reference implementations and node agents are all started through this module.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.launch import library, openmpi, processes, vendors
from solvemeter.harness.launch.allocation import (
    Hosts,
    is_this_host,
    split_off_hosts,
    user_launcher_command,
)
from solvemeter.harness.launch.launched import inherited_rank_variables
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import LaunchOptions

#: For each vendor, a function that returns the options for a placement, each as a list of words.
LAUNCHERS = {
    "openmpi": openmpi.options,
    "mpich": vendors.mpich_options,
    "intel": vendors.intel_options,
    "pals": vendors.pals_options,
    "srun": vendors.srun_options,
}
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")
_VENDORS_BY_VERSION_TEXT = {"open-mpi": "openmpi", "Intel(R) MPI": "intel", "HYDRA": "mpich"}
_VENDORS_BY_MPI_LIBRARY = {library.OPEN_MPI: "openmpi", "Intel MPI": "intel"}
_REPEATABLE_OPTIONS = ("mca", "genv", "with-ft", "x")
_VERSION_SECONDS = 10
_MAX_PARALLEL_PROBES = 32


@dataclass(frozen=True)
class Launch:
    """A launcher's command line, to which the program is appended, and its environment changes.

    A value of None in `environment` removes that variable.
    """

    command: list[str]
    environment: dict[str, str | None]


@dataclass(frozen=True)
class Launcher:
    """An MPI launcher, such as Open MPI's mpiexec or Slurm's srun.

    `vendor` is a key of `LAUNCHERS`. `program` is the executable followed by the user's own
    options, which override solvemeter's options of the same name.
    """

    vendor: str
    program: tuple[str, ...]

    @classmethod
    def find(cls, vendor: str | None = None, program: Sequence[str] = ()) -> "Launcher":
        """Locate the MPI launcher, and detect its vendor unless that is given.

        `program` defaults to SOLVEMETER_MPIEXEC, or else the mpiexec next to Python or on the PATH.
        The vendor "srun" replaces any other program by srun, and a program named srun overrides
        the vendor. Raise `InputError` if the program does not exist.
        """
        program = program or user_launcher_command()
        if program and Path(program[0]).name == "srun":
            vendor = "srun"
        elif vendor == "srun" or not program:
            program = ["srun" if vendor == "srun" else _default_program()]
        if not (path := shutil.which(program[0])):
            raise InputError(f"{program[0]} was not found; {library.INSTALL_MPI}")
        return cls(vendor or _detect_vendor(path), tuple(program))

    @classmethod
    def from_options(cls, options: LaunchOptions) -> "Launcher":
        """Return the launcher selected by the user's --launcher and --launcher-option."""
        found = cls.find(options.launcher)
        return cls(found.vendor, (*found.program, *options.launcher_options))

    def plan(self, job: Placement) -> Launch:
        """Build the command line and environment that start ranks with the placement `job`.

        Ranks are bound to cores if there are enough. Otherwise they are left unbound, and Open
        MPI's ranks yield the CPU while they wait. The environment sets the number of BLAS and
        OpenMP threads. Any hosts in the user's own options are replaced by those of `job`.
        """
        program = split_off_hosts(self.program)[0]
        given = set(map(_option_name, program[1:])).difference(_REPEATABLE_OPTIONS)
        options = LAUNCHERS[self.vendor](job)
        generated = (words for words in options if _option_name(words[0]) not in given)
        environment: dict[str, str | None] = dict.fromkeys(inherited_rank_variables())
        environment |= dict.fromkeys(THREAD_VARIABLES, str(job.threads))
        if "SLURM_JOB_ID" in os.environ:
            # Otherwise the srun that mpiexec calls would wait for CPUs that are held by the job
            # step of an interactive shell, or by a step that lost a node.
            environment["SLURM_OVERLAP"] = "1"
        kilohertz = os.environ.get(vendors.SLURM_FREQUENCY_VARIABLE)
        if job.policy == "agents" and kilohertz:
            # An agent must read back the ranks' frequency, so Slurm must not set one for its step.
            environment[vendors.SLURM_FREQUENCY_VARIABLE] = None
            environment[vendors.AGENT_FREQUENCY_VARIABLE] = kilohertz
        if os.geteuid() == 0:
            environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        return Launch([*program, *(word for words in generated for word in words)], environment)

    def reachable_hosts(self, hosts: Hosts, timeout_seconds: float) -> Hosts:
        """Return those of `hosts` on which this launcher can still start a process.

        Each remote host is probed up to twice, for `timeout_seconds` each time. The local host is
        always kept. If the launcher fails on every host including the local one, all hosts are
        kept.
        """

        def responds(host: str) -> bool:
            start = self.plan(Placement(1, "agents", {host: 1}))
            command = [*start.command, "printf", "%s-%s", "is", "alive"]
            probe = partial(processes.output_of, command, start.environment, timeout_seconds)
            # Open MPI hangs in a few of every thousand such launches, so probe twice.
            return "is-alive" in probe() or "is-alive" in probe()

        others = [host for host in hosts if not is_this_host(host)]
        with ThreadPoolExecutor(_MAX_PARALLEL_PROBES) as pool:
            lost = set(others).difference(compress(others, pool.map(responds, others)))
        # If the launcher fails even on this host, it is at fault itself, as with a mistyped option.
        if lost and lost == set(others) and not all(map(responds, hosts.keys() - lost)):
            return hosts
        return {host: slots for host, slots in hosts.items() if host not in lost}


def _default_program() -> str:
    """Return the launcher to use by default: the mpiexec next to Python, or one on the PATH.

    An MPI wheel installs its mpiexec next to Python. That place is skipped for the system's Python,
    where it would hide the mpiexec of a loaded module. On the PATH, mpirun is the second choice,
    and in a Slurm job srun is the third. If none is found, the result is still "mpiexec".
    """
    next_to_python = Path(sys.executable).with_name("mpiexec")
    if sys.prefix != "/usr" and next_to_python.exists():
        return str(next_to_python)
    names = ["mpiexec", "mpirun", *(["srun"] if "SLURM_JOB_ID" in os.environ else [])]
    return next(filter(shutil.which, names), "mpiexec")


@cache
def _detect_vendor(path: str) -> str:
    """Return a launcher's vendor, from its path, its --version output or else the MPI library.

    The result is a key of `LAUNCHERS`, and is "mpich" if nothing else matches.
    """
    if Path(path).name == "srun":
        return "srun"
    if "pals" in Path(path).resolve().parts:
        return "pals"
    version = processes.output_of([path, "--version"], timeout_seconds=_VERSION_SECONDS)
    matches = (vendor for mark, vendor in _VENDORS_BY_VERSION_TEXT.items() if mark in version)
    return next(matches, None) or _VENDORS_BY_MPI_LIBRARY.get(library.vendor(), "mpich")


def _option_name(word: str) -> str:
    """Return an option's name, which `--transfer` and `--no-transfer` have in common."""
    return word.partition("=")[0].lstrip("-").removeprefix("no-") if word.startswith("-") else ""
