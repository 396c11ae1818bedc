"""Facts about this node and this process."""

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
    return os.environ.get("SOLVEMETER_NODE") or socket.gethostname()


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def sysfs() -> Path:
    return Path(os.environ.get("SOLVEMETER_SYSFS") or "/sys")


@cache
def cpu_description(field: str = "model name") -> str:
    return field_of("/proc/cpuinfo", field) or platform.machine()


def allowed_cpus() -> list[int]:
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def allowed_cores() -> set[int]:
    """The physical cores that this process may run on, each known by its first CPU."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = (read_text(topology.format(cpu)) or str(cpu) for cpu in allowed_cpus())
    return {int(re.split("[,-]", cpus)[0]) for cpus in siblings}


def usable_cores() -> int:
    """How many physical cores this process may keep busy."""
    cores = len(allowed_cores())
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    with suppress(ValueError):
        quota, period = map(int, read_text("/sys/fs/cgroup/cpu.max").split())
        cores = min(cores, max(1, quota // period))
    return cores


def binding() -> str:
    """The CPUs that this process may run on, as in `0-3,8`."""
    runs = groupby(enumerate(allowed_cpus()), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)


def available_memory_bytes() -> int:
    return min(int(psutil.virtual_memory().available), total_memory_bytes())


def total_memory_bytes() -> int:
    """What the node has, or the limit of this job's control group if that is less."""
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
    # getrusage would report the launcher's peak if that was higher: it survives exec.
    if kilobytes := field_of("/proc/self/status", "VmHWM"):
        return int(kilobytes.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def blas(of_native_library: bool = False) -> Blas:
    """The BLAS that the solve calls. Wheels of SciPy and NumPy each bring one of their own."""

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
    """The make and version, from what MPI_Get_library_version gives."""
    first_line = library_version.strip("\0").partition("\n")[0]
    return " ".join(first_line.partition(",")[0].split())


def provenance() -> Provenance:
    versions: dict[str, Any] = {"python_version": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[f"{package.replace('-', '_')}_version"] = metadata.version(package)
    cpu, system = cpu_description(), platform.platform()
    return Provenance(
        user=user_name(), cpu=cpu, system=system, solvemeter_version=exact_version(), **versions
    )


def field_of(path: str, field: str) -> str:
    pairs = (line.partition(":") for line in read_text(path).splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == field), "")


def read_text(path: str | Path) -> str:
    """A file of /sys or /proc; empty if it cannot be read."""
    try:
        return Path(path).read_text("utf-8-sig", "replace").strip()
    except OSError:
        return ""
