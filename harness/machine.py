"""Facts about this node and this process: names, CPUs, memory and library versions."""

import getpass
import os
import platform
import re
import resource
import socket
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_info

from solvemeter.harness.records.result import Blas, Provenance
from solvemeter.version import exact_version

_PACKAGES = ("numpy", "scipy", "mpi4py", "h5py", "python-papi")


def node_name() -> str:
    """Return this node's name: the value of SOLVEMETER_NODE, or else the host name."""
    return os.environ.get("SOLVEMETER_NODE") or socket.gethostname()


def user_name() -> str:
    """Return the user's login name, or the numeric user id if there is no name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def sysfs() -> Path:
    """Return the root of sysfs: the value of SOLVEMETER_SYSFS, or else /sys."""
    return Path(os.environ.get("SOLVEMETER_SYSFS") or "/sys")


@cache
def cpu_description(field: str = "model name") -> str:
    """Return a field of /proc/cpuinfo, or the machine's architecture if that field is missing."""
    return field_of("/proc/cpuinfo", field) or platform.machine()


def allowed_cpus() -> list[int]:
    """Return the numbers of the logical CPUs that this process may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def allowed_cores() -> set[int]:
    """Return the physical cores that this process may run on, each as its first CPU's number."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = (read_text(topology.format(cpu)) or str(cpu) for cpu in allowed_cpus())
    return {int(re.split("[,-]", cpus)[0]) for cpus in siblings}


def usable_cores() -> int:
    """Return how many physical cores this process may use, given its affinity and CPU quota."""
    cores = len(allowed_cores())
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    with suppress(ValueError):
        quota, period = map(int, read_text("/sys/fs/cgroup/cpu.max").split())
        cores = min(cores, max(1, quota // period))
    return cores


def binding() -> str:
    """Return the CPUs that this process may run on, as text such as `0-3,8`."""
    runs = groupby(enumerate(allowed_cpus()), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)


def available_memory_bytes() -> int:
    """Return the node's available memory, or the control group's limit if that is less."""
    return min(int(psutil.virtual_memory().available), total_memory_bytes())


def total_memory_bytes() -> int:
    """Return the node's physical memory, or the limit of this job's control group if less."""
    limits = [int(psutil.virtual_memory().total)]
    for line in read_text("/proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            folders = (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)
            texts = (read_text(Path("/sys/fs/cgroup", controller, f, name)) for f in folders)
            limits += [int(text) for text in texts if text.isdecimal()]
    return min(limits)


def peak_memory_bytes() -> int:
    """Return the peak resident memory of this process so far."""
    # The peak from getrusage survives exec, so it may be that of the launcher.
    if kilobytes := field_of("/proc/self/status", "VmHWM"):
        return int(kilobytes.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def blas(of_native_library: bool = False) -> Blas:
    """Return the name, kernel and thread count of the BLAS library that the solver calls.

    The wheels of SciPy and NumPy each bundle a BLAS, and solvemeter's solvers call SciPy's. Set
    `of_native_library` for a solver such as ScaLAPACK, which links a BLAS that is neither of those.
    The fields are empty if no such library is loaded.
    """

    def precedence(library: dict[str, Any]) -> tuple[bool, bool]:
        folder = Path(library["filepath"]).parent.name
        return folder.startswith("numpy"), folder.startswith("scipy") == of_native_library

    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    library = min(libraries, key=precedence) if libraries else {}
    if not library or (of_native_library and any(precedence(library))):
        return Blas()
    name, kernel = f"{library['internal_api']} {library['version']}", library.get("architecture")
    return Blas(blas=name, blas_kernel=kernel, blas_threads=library.get("num_threads"))


def mpi_name(library_version: str) -> str:
    """Return the MPI vendor and version, taken from the text of MPI_Get_library_version."""
    first_line = library_version.strip("\0").partition("\n")[0]
    return " ".join(first_line.partition(",")[0].split())


def provenance() -> Provenance:
    """Return the user, CPU, operating system and package versions, to store with a result."""
    versions: dict[str, Any] = {"python_version": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[f"{package.replace('-', '_')}_version"] = metadata.version(package)
    cpu, system = cpu_description(), platform.platform()
    return Provenance(
        user=user_name(), cpu=cpu, system=system, solvemeter_version=exact_version(), **versions
    )


def field_of(path: str, field: str) -> str:
    """Return the first value of a field in a file of `name: value` lines, or an empty string."""
    pairs = (line.partition(":") for line in read_text(path).splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == field), "")


def read_text(path: str | Path) -> str:
    """Return the stripped text of a file, as in /sys or /proc, or an empty string on an error."""
    try:
        return Path(path).read_text("utf-8-sig", "replace").strip()
    except OSError:
        return ""
