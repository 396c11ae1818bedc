"""Hydra, the mpiexec of MPICH."""

from solvemeter.harness.launch.placement import Placement


def options(job: Placement) -> list[list[str]]:
    words = [["-n", str(job.ranks)]]
    if job.hosts:
        words.append(["-hosts", job.hosts_with_counts()])
    if job.is_on_unnamed_nodes:
        words.append(["-ppn", "1"])
    if job.is_bound and job.policy == "span":
        words.append(["-map-by", "socket"])
    if job.is_bound:
        words.append(["-bind-to", f"core:{job.threads}"])
    return words
