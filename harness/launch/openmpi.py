"""Open MPI's mpiexec."""

import os

from solvemeter.errors import InputError
from solvemeter.harness.launch.placement import Placement

# Without the second option, MPI_Finalize sometimes hangs after a death.
ULFM_OPTIONS = ("--with-ft", "ulfm", "--mca", "async_mpi_finalize", "1")


def options(job: Placement) -> list[str]:
    words = ["-n", str(job.ranks)]
    if job.ulfm:
        words += ULFM_OPTIONS
    if job.ulfm and job.nodes == 1:
        words += ["--mca", "btl_tcp_if_include", "lo"]  # Spawned ranks talk over TCP.
    if job.is_oversubscribed:
        return [*words, "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
    words += ["--map-by", _mapping(job)] if job.policy else ["--oversubscribe"]
    is_bound = job.threads == 1 and not job.ulfm and job.policy != "agents"
    return [*words, "--bind-to", "core:if-supported" if is_bound else "none"]


def require_ulfm_options() -> None:
    """For a rank that the user's own launcher started."""
    if os.environ.get("OMPI_MCA_mpi_ft_enable") not in ("1", "true"):  # noqa: SIM112
        words = " ".join(ULFM_OPTIONS)
        raise InputError(f"--fault-mode kill needs ULFM turned on; give mpirun {words}")


def _mapping(job: Placement) -> str:
    if job.policy == "span":
        return f"ppr:{-(-job.ranks // (job.sockets_per_node * job.nodes))}:socket"
    if job.policy == "fill" and (job.ranks_per_node == job.cores_per_node or job.nodes == 1):
        return "core"
    return f"ppr:{job.ranks_per_node}:node"
