"""The mpiexec of Cray's Parallel Application Launch Service."""

from solvemeter.harness.launch.placement import Placement


def options(job: Placement) -> list[list[str]]:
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
