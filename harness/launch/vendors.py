"""The options of the launchers of MPICH, Intel MPI, Cray PALS and Slurm.

Each function returns a list of options, and each option is a list of words. Open MPI's options are
in openmpi.py.
"""

from solvemeter.harness.launch.placement import Placement

#: The variable that holds the frequency requested by sbatch --cpu-freq, in kHz.
SLURM_FREQUENCY_VARIABLE = "SLURM_CPU_FREQ_REQ"
#: The variable in which an agent gets that frequency, so that Slurm does not apply it to the agent.
AGENT_FREQUENCY_VARIABLE = "SOLVEMETER_CPU_FREQ_REQ"


def mpich_options(job: Placement) -> list[list[str]]:
    """Return the options of Hydra, MPICH's mpiexec, for a placement."""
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
    """Return the options of Intel MPI's mpiexec for a placement.

    Intel's mpiexec ignores both Hydra's binding options and rank counts in `-hosts`, so the
    placement is given through the `I_MPI_PIN` variables and `-ppn`.
    """
    words = [["-n", str(job.ranks)]]
    settings = {"I_MPI_PIN": "on" if job.is_bound else "off"}
    if job.hosts:
        hosts, per_host = list(job.ranks_by_host), job.ranks_per_node
        if not job.is_filled_in_order:
            hosts, per_host = job.host_of_each_rank(), 1
        words += [["-hosts", ",".join(hosts)], ["-ppn", str(per_host)]]
        # Otherwise the batch system's placement overrides these options.
        settings["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = "off"
    if job.is_on_unnamed_nodes:
        words.append(["-ppn", "1"])
    if job.is_bound:
        settings["I_MPI_PIN_DOMAIN"] = "core" if job.threads == 1 else "auto"
        settings["I_MPI_PIN_ORDER"] = "bunch" if job.policy == "span" else "compact"
    return [*words, *(["-genv", name, value] for name, value in settings.items())]


def pals_options(job: Placement) -> list[list[str]]:
    """Return the mpiexec options of Cray's Parallel Application Launch Service for a placement."""
    # By default PALS runs a copy of the program, and a copy of Python has no virtual environment.
    words = [["--no-transfer"], ["-n", str(job.ranks)]]
    if job.hosts:
        words.append(["--hosts", ",".join(job.ranks_by_host)])
    # Without --ppn, PALS places the ranks round-robin.
    if job.is_filled_in_order:
        words.append(["--ppn", str(job.ranks_per_node)])
    if not job.is_bound:
        return [*words, ["--cpu-bind", "none"]]
    depth = job.threads
    if job.policy == "span":
        depth = max(depth, min(job.cores_by_host.values()) // job.ranks_per_node)
    return [*words, ["--cpu-bind", "depth"], ["--depth", str(depth)]]


def srun_options(job: Placement) -> list[list[str]]:
    """Return the options of Slurm's srun for a placement."""
    counts, hosts = job.ranks_by_host.values(), list(job.ranks_by_host)
    words = ["--overlap", f"--ntasks={job.ranks}"]
    # A block distribution is as even as the nodes' CPUs allow, so uneven counts need a full list.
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
        # Do not add --unbuffered, which mixes the output of different nodes within a line.
        words += ["--mpi=none", "--no-kill", "--kill-on-bad-exit=0"]
    elif job.is_bound:
        words += ["--kill-on-bad-exit=1", f"--cpus-per-task={job.threads}", "--cpu-bind=cores"]
        # Where Slurm's CPUs are hardware threads, it would otherwise pack them onto fewer cores.
        if job.fits_cores_with_hardware_threads:
            words.append("--threads-per-core=1")
    else:
        words += ["--kill-on-bad-exit=1", "--overcommit"]
    return [[word] for word in words]
