"""Slurm's srun."""

from solvemeter.harness.launch.placement import Placement

#: What sbatch --cpu-freq asked for, and where an agent finds that.
ASKED_KILOHERTZ, ASKED_OF_OTHER_STEPS = "SLURM_CPU_FREQ_REQ", "SOLVEMETER_CPU_FREQ_REQ"


def options(job: Placement) -> list[list[str]]:
    counts, hosts = job.ranks_by_host.values(), list(job.ranks_by_host)
    words = ["--overlap", f"--ntasks={job.ranks}"]
    # By blocks, it shares the tasks as evenly as the nodes' CPUs allow.
    if max(counts) - min(counts) > 1:
        hosts = job.host_of_each_rank()
        words.append("--distribution=arbitrary")
    else:
        by_socket = "cyclic" if job.policy == "span" else "block"
        words += [f"--nodes={len(hosts)}", f"--distribution=block:{by_socket}"]
    if job.hosts:
        words.append(f"--nodelist={','.join(hosts)}")
    if max(counts) == min(counts):
        words.append(f"--ntasks-per-node={job.ranks_per_node}")
    if job.policy == "agents":
        # Not --unbuffered, with which one node's output cuts into another's lines.
        words += ["--mpi=none", "--no-kill", "--kill-on-bad-exit=0"]
    elif job.is_bound:
        words += ["--kill-on-bad-exit=1", f"--cpus-per-task={job.threads}", "--cpu-bind=cores"]
    else:
        words += ["--kill-on-bad-exit=1", "--overcommit"]
    return [[word] for word in words]
