"""Slurm's srun.

The mpiexec of Cray's Parallel Application Launch Service.

Intel MPI's mpiexec. It ignores Hydra's options for binding, and the counts in `-hosts`.

Hydra, the mpiexec of MPICH.
"""

from solvemeter.harness.launch.placement import Placement


def mpich_options(job: Placement) -> list[list[str]]:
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


def intel_options(job: Placement) -> list[list[str]]:
    words = [["-n", str(job.ranks)]]
    settings = {"I_MPI_PIN": "on" if job.is_bound else "off"}
    if job.hosts:
        hosts, each = list(job.ranks_by_host), job.ranks_per_node
        if not job.is_filled_in_order:
            hosts, each = job.host_of_each_rank(), 1
        words += [["-hosts", ",".join(hosts)], ["-ppn", str(each)]]
        settings["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = "off"  # Or the batch system's wins.
    if job.is_on_unnamed_nodes:
        words.append(["-ppn", "1"])
    if job.is_bound:
        settings["I_MPI_PIN_DOMAIN"] = "core" if job.threads == 1 else "auto"
        settings["I_MPI_PIN_ORDER"] = "bunch" if job.policy == "span" else "compact"
    return [*words, *(["-genv", name, value] for name, value in settings.items())]


def pals_options(job: Placement) -> list[list[str]]:
    words = [["-n", str(job.ranks)]]
    if job.hosts:
        words.append(["--hosts", ",".join(job.ranks_by_host)])
    # Without a number for each host, it deals the ranks out in turn.
    if job.is_filled_in_order:
        words.append(["--ppn", str(job.ranks_per_node)])
    if not job.is_bound:
        return [*words, ["--cpu-bind", "none"]]
    depth = job.threads
    if job.policy == "span":
        depth = max(depth, min(job.cores_by_host.values()) // job.ranks_per_node)
    return [*words, ["--cpu-bind", "depth"], ["--depth", str(depth)]]


#: What sbatch --cpu-freq asked for, and where an agent finds that.
ASKED_KILOHERTZ, ASKED_OF_OTHER_STEPS = "SLURM_CPU_FREQ_REQ", "SOLVEMETER_CPU_FREQ_REQ"


def srun_options(job: Placement) -> list[list[str]]:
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
