"""Slurm's srun."""

from solvemeter.harness.launch.placement import Placement


def options(job: Placement) -> list[str]:
    words = ["--overlap", f"--nodes={min(job.nodes, job.ranks)}", f"--ntasks={job.ranks}"]
    if job.is_oversubscribed:
        return [*words, "--overcommit"]
    words.append(f"--ntasks-per-node={job.ranks_per_node}")
    if job.policy == "agents":
        return [*words, "--unbuffered", "--mpi=none"]
    if job.threads > 1:
        words.append(f"--cpus-per-task={job.threads}")
    order = "cyclic" if job.policy == "span" else "block"
    return [*words, "--cpu-bind=cores", f"--distribution=block:{order}"]
