"""The one way to start ranks: for runs, campaigns' jobs, peers and the nodes' agents."""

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
    users_launcher,
)
from solvemeter.harness.launch.launched import inherited_rank_variables
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import LaunchOptions

#: Each gives its options for a placement, with their values.
LAUNCHERS = {
    "openmpi": openmpi.options,
    "mpich": vendors.mpich_options,
    "intel": vendors.intel_options,
    "pals": vendors.pals_options,
    "srun": vendors.srun_options,
}
THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")
_MAKES_BY_VERSION = {"open-mpi": "openmpi", "Intel(R) MPI": "intel", "HYDRA": "mpich"}
_MAKES_BY_VENDOR = {library.OPEN_MPI: "openmpi", "Intel MPI": "intel"}
_REPEATABLE_OPTIONS = ("mca", "genv", "with-ft", "x")
_VERSION_SECONDS = 10
_HOSTS_ASKED_AT_ONCE = 32


@dataclass(frozen=True)
class Launch:
    """In `environment`, None removes a variable."""

    command: list[str]
    environment: dict[str, str | None]


@dataclass(frozen=True)
class Launcher:
    """`program` has the user's own options, which take the place of ours."""

    make: str
    program: tuple[str, ...]

    @classmethod
    def find(cls, make: str | None = None, program: Sequence[str] = ()) -> "Launcher":
        """By default it is SOLVEMETER_MPIEXEC, or the mpiexec beside Python or on the PATH."""
        program = program or users_launcher()
        if program and Path(program[0]).name == "srun":
            make = "srun"
        elif make == "srun" or not program:
            program = ["srun" if make == "srun" else _default_program()]
        if not (path := shutil.which(program[0])):
            raise InputError(f"{program[0]} was not found; {library.INSTALL_MPI}")
        return cls(make or _make_of(path), tuple(program))

    @classmethod
    def asked_by(cls, options: LaunchOptions) -> "Launcher":
        found = cls.find(options.launcher)
        return cls(found.make, (*found.program, *options.launcher_options))

    def plan(self, job: Placement) -> Launch:
        """Ranks get cores of their own where there are enough, and yield them where not."""
        program = split_off_hosts(self.program)[0]
        given = set(map(_option_name, program[1:])).difference(_REPEATABLE_OPTIONS)
        ours = (words for words in LAUNCHERS[self.make](job) if _option_name(words[0]) not in given)
        environment: dict[str, str | None] = dict.fromkeys(inherited_rank_variables())
        environment |= dict.fromkeys(THREAD_VARIABLES, str(job.threads))
        if "SLURM_JOB_ID" in os.environ:
            # mpiexec's own srun would wait for the CPUs of a shell's step, or of a lost node's.
            environment["SLURM_OVERLAP"] = "1"
        if job.policy == "agents" and (kilohertz := os.environ.get(vendors.ASKED_KILOHERTZ)):
            # An agent is to read back the ranks' frequency, and not one set for its own step.
            environment |= {vendors.ASKED_KILOHERTZ: None, vendors.ASKED_OF_OTHER_STEPS: kilohertz}
        if os.geteuid() == 0:
            environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        return Launch([*program, *(word for words in ours for word in words)], environment)

    def living(self, hosts: Hosts, timeout_seconds: float) -> Hosts:
        """Those on which it can still start a process."""

        def answers(host: str) -> bool:
            start = self.plan(Placement(1, "agents", {host: 1}))
            command = [*start.command, "printf", "%s-%s", "is", "alive"]
            ask = partial(processes.output_of, command, start.environment, timeout_seconds)
            # Open MPI hangs in a few such starts of a thousand, so one silence proves nothing.
            return "is-alive" in ask() or "is-alive" in ask()

        others = [host for host in hosts if not is_this_host(host)]
        with ThreadPoolExecutor(_HOSTS_ASKED_AT_ONCE) as pool:
            lost = set(others).difference(compress(others, pool.map(answers, others)))
        # If it cannot start one even here, the fault is its own, such as a mistyped option.
        if lost and lost == set(others) and not all(map(answers, hosts.keys() - lost)):
            return hosts
        return {host: slots for host, slots in hosts.items() if host not in lost}


def _default_program() -> str:
    """A wheel's lies beside Python. The system's there would hide that of a loaded module."""
    beside = Path(sys.executable).with_name("mpiexec")
    if sys.prefix != "/usr" and beside.exists():
        return str(beside)
    names = ["mpiexec", "mpirun", *(["srun"] if "SLURM_JOB_ID" in os.environ else [])]
    return next(filter(shutil.which, names), "mpiexec")


@cache
def _make_of(path: str) -> str:
    if Path(path).name == "srun":
        return "srun"
    if "pals" in Path(path).resolve().parts:
        return "pals"
    version = processes.output_of([path, "--version"], timeout_seconds=_VERSION_SECONDS)
    makes = (make for mark, make in _MAKES_BY_VERSION.items() if mark in version)
    return next(makes, None) or _MAKES_BY_VENDOR.get(library.vendor(), "mpich")


def _option_name(word: str) -> str:
    return word.partition("=")[0].lstrip("-") if word.startswith("-") else ""
