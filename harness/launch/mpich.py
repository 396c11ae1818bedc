"""Hydra, the mpiexec of MPICH."""

from solvemeter.harness.launch.placement import Placement


def options(job: Placement) -> list[str]:
    words = ["-n", str(job.ranks)]
    if job.policy:
        words += ["-ppn", str(job.ranks_per_node)]
    if job.is_oversubscribed or job.policy == "agents":
        return words
    if job.policy:
        words += ["-map-by", "socket" if job.policy == "span" else "core"]
    return [*words, "-bind-to", f"core:{job.threads}"]
