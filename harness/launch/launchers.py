"""The command that starts a job's ranks, and places them.

`fill` takes the cores of each node in order. `span` shares the ranks evenly over all sockets.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from solvemeter.benchmarks.campaign.settings import Site
from solvemeter.benchmarks.campaign.sweep import Job
from solvemeter.harness.launch import library as mpi


def launch_words(job: Job, site: Site) -> list[str]:
    is_mpich = not site.launcher and site.scheduler == "local" and mpi.vendor() != mpi.OPEN_MPI
    launcher = _LAUNCHERS[site.launcher or ("mpich" if is_mpich else "openmpi")]
    return [*launcher(job, site), *site.launcher_options]


def _open_mpi(job: Job, site: Site) -> list[str]:
    if _per_node(job, site) > site.cores_per_node:
        placement = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    elif job.placement == "span":
        placement = ["--map-by", f"ppr:{_per_socket(job, site)}:socket", "--bind-to", "core"]
    else:
        is_packed = _per_node(job, site) == site.cores_per_node or job.nodes == 1
        placement = [
            "--map-by",
            "core" if is_packed else f"ppr:{_per_node(job, site)}:node",
            "--bind-to",
            "core",
        ]
    return [_mpiexec(), "-n", str(job.ranks), *placement]


def _mpich(job: Job, site: Site) -> list[str]:
    words = [_mpiexec(), "-n", str(job.ranks), "-ppn", str(_per_node(job, site))]
    if _per_node(job, site) > site.cores_per_node:
        return words
    return [*words, "-map-by", "socket" if job.placement == "span" else "core", "-bind-to", "core"]


def _srun(job: Job, site: Site) -> list[str]:
    words = ["srun", "--overlap", f"--nodes={job.nodes}", f"--ntasks={job.ranks}"]
    if _per_node(job, site) > site.cores_per_node:
        return [*words, "--overcommit"]
    words += [f"--ntasks-per-node={_per_node(job, site)}", "--cpu-bind=cores"]
    return [*words, f"--distribution=block:{'cyclic' if job.placement == 'span' else 'block'}"]


def _per_node(job: Job, site: Site) -> int:
    """On more nodes than it needs, even `fill` leaves none of them empty."""
    is_fewest = job.nodes == -(-job.ranks // site.cores_per_node)
    if job.placement == "fill" and is_fewest:
        return min(site.cores_per_node, job.ranks)
    return -(-job.ranks // job.nodes)


def _per_socket(job: Job, site: Site) -> int:
    return -(-job.ranks // (site.sockets_per_node * job.nodes))


def _mpiexec() -> str:
    """That of a wheel in this environment, or else whichever the set-up lines put on the PATH."""
    beside = Path(sys.executable).with_name("mpiexec")
    return str(beside) if sys.prefix != sys.base_prefix and beside.exists() else "mpiexec"


_LAUNCHERS: dict[str, Callable[[Job, Site], list[str]]] = {
    "openmpi": _open_mpi,
    "mpich": _mpich,
    "srun": _srun,
}
