"""The options of Open MPI's mpiexec, and the settings that its fault tolerance (ULFM) needs.

The options of the other launchers are in vendors.py.
"""

import os
import re

from solvemeter.errors import InputError
from solvemeter.harness.counters.papi import hint_for_other_hosts
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import PAPI_VARIABLES

#: The environment variable that lists the variables to export to the ranks on every host.
EXPORT_VARIABLE = "SOLVEMETER_EXPORT"
# These variables tell every rank and agent where to find its meter and its PAPI.
_OWN_VARIABLES = ("SOLVEMETER_REDFISH", *PAPI_VARIABLES)
# Without the second option, MPI_Finalize sometimes hangs after a death.
_ULFM_OPTIONS = ("--with-ft", "ulfm", "--mca", "async_mpi_finalize", "1")
#: Under ULFM, mpiexec reports a rank's death only in its state log. This environment turns that log
#: on, and the patterns match any of its lines, a rank's death, and the report of a rank's crash.
LOG_STATES = {"PRTE_MCA_state_base_verbose": "1"}
STATE_LINE = re.compile(r"\] ACTIVAT\w+ (?:PROC|JOB) ")
DEATH_LINE = re.compile(r"\] ACTIVATING PROC \[\S+@[1-9]\d*,\d+\] STATE ABORTED BY SIGNAL")
CRASH_LINE = re.compile(r"\] Signal: (.+) \(\d+\)")


def options(job: Placement) -> list[list[str]]:
    """Return the options of Open MPI's mpiexec for a placement, each as a list of words."""
    words = [["-n", str(job.ranks)]]
    if job.hosts:
        words.append(["--host", job.hosts_with_counts()])
    if job.ulfm:
        words.append(list(_ULFM_OPTIONS))
    if job.ulfm and len(job.ranks_by_host) == 1:
        words.append(["--mca", "btl_tcp_if_include", "lo"])  # Spawned ranks talk over TCP.
    if job.threads_per_core > 1:
        words.append(["--mca", "mpi_yield_when_idle", "1"])
    # Unlike the other launchers, Open MPI does not pass the environment on to remote hosts.
    exported = *os.environ.get(EXPORT_VARIABLE, "").split(), *_OWN_VARIABLES
    words += (["-x", name] for name in exported if name in os.environ)
    words += (["-x", f"{name}={value}"] for name, value in hint_for_other_hosts().items())
    binding = "core:overload-allowed" if job.is_bound else "none"
    return [*words, ["--map-by", _mapping(job)], ["--bind-to", binding]]


def avoid_fragile_collectives() -> None:
    """Disable Open MPI's hierarchical (HAN) collectives, unless the user has set their priority.

    This sets an environment variable of this process, so call it before MPI is initialised. HAN
    splits a communicator at its first use, and crashes if the split fails.
    """
    os.environ.setdefault("OMPI_MCA_coll_han_priority", "-1")


def require_ulfm_options() -> None:
    """Raise `InputError` unless this rank's environment shows that mpirun turned ULFM on."""
    if os.environ.get("OMPI_MCA_mpi_ft_enable") not in ("1", "true"):  # noqa: SIM112
        words = " ".join(_ULFM_OPTIONS)
        raise InputError(f"--fault-mode kill needs ULFM turned on; give mpirun {words}")


def _mapping(job: Placement) -> str:
    """Return the value of Open MPI's --map-by option for a placement.

    When oversubscription is allowed, only mapping by slot respects the rank count of each host.
    """
    if job.is_on_unnamed_nodes:
        return "ppr:1:node"
    cores = f":PE={job.threads}" if job.is_bound and job.threads > 1 else ""
    fits_slots = all(ranks <= job.hosts.get(h, 0) for h, ranks in job.ranks_by_host.items())
    by = "socket" if job.policy == "span" and job.is_bound else "slot"
    if len(job.ranks_by_host) == 1:
        return f"{by}{cores}:oversubscribe"
    return f"{by}{cores}" if fits_slots and not job.ulfm else f"slot{cores}:oversubscribe"
