"""Open MPI's mpiexec."""

import os
import re

from solvemeter.errors import InputError
from solvemeter.harness.launch.placement import Placement

#: A variable that names others, which the ranks on every host are to get.
EXPORTED = "SOLVEMETER_EXPORT"
# Without the second option, MPI_Finalize sometimes hangs after a death.
ULFM_OPTIONS = ("--with-ft", "ulfm", "--mca", "async_mpi_finalize", "1")
# Under ULFM, mpiexec tells of a death only in the log of its states.
LOG_STATES = {"PRTE_MCA_state_base_verbose": "1"}
STATE_LINE = re.compile(r"\] ACTIVAT\w+ (?:PROC|JOB) ")
DEATH_LINE = re.compile(r"\] ACTIVATING PROC \[\S+@[1-9]\d*,\d+\] STATE ABORTED BY SIGNAL")
CRASH_LINE = re.compile(r"\] Signal: (.+) \(\d+\)")


def options(job: Placement) -> list[list[str]]:
    words = [["-n", str(job.ranks)]]
    if job.hosts:
        words.append(["--host", job.hosts_with_counts()])
    if job.ulfm:
        words.append(list(ULFM_OPTIONS))
    if job.ulfm and len(job.ranks_by_host) == 1:
        words.append(["--mca", "btl_tcp_if_include", "lo"])  # Spawned ranks talk over TCP.
    if job.threads_per_core > 1:
        words.append(["--mca", "mpi_yield_when_idle", "1"])
    # Unlike the other launchers, it leaves the environment behind when it goes to another host.
    words += (["-x", name] for name in os.environ.get(EXPORTED, "").split() if name in os.environ)
    binding = "core:overload-allowed" if job.is_bound else "none"
    return [*words, ["--map-by", _mapping(job)], ["--bind-to", binding]]


def avoid_fragile_collectives() -> None:
    """Before MPI starts. HAN splits a communicator at its first use, and crashes if that fails."""
    os.environ.setdefault("OMPI_MCA_coll_han_priority", "-1")


def require_ulfm_options() -> None:
    """For a rank that the user's own launcher started."""
    if os.environ.get("OMPI_MCA_mpi_ft_enable") not in ("1", "true"):  # noqa: SIM112
        words = " ".join(ULFM_OPTIONS)
        raise InputError(f"--fault-mode kill needs ULFM turned on; give mpirun {words}")


def _mapping(job: Placement) -> str:
    """Allowed to oversubscribe, only the mapping by slot keeps to each host's count."""
    if job.is_on_unnamed_nodes:
        return "ppr:1:node"
    cores = f":PE={job.threads}" if job.is_bound and job.threads > 1 else ""
    fits_slots = all(ranks <= job.hosts.get(h, 0) for h, ranks in job.ranks_by_host.items())
    by = "socket" if job.policy == "span" and job.is_bound else "slot"
    if len(job.ranks_by_host) == 1:
        return f"{by}{cores}:oversubscribe"
    return f"{by}{cores}" if fits_slots and not job.ulfm else f"slot{cores}:oversubscribe"
