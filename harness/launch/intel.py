"""Intel MPI's mpiexec. It ignores Hydra's options for binding, and the counts in `-hosts`."""

from solvemeter.harness.launch.placement import Placement


def options(job: Placement) -> list[list[str]]:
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
