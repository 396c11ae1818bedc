"""The `Scheduler` interface for OpenPBS and PBS Professional."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from solvemeter.benchmarks.campaign.attempt import LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.schedulers.base import call, clock, id_batches, id_in
from solvemeter.benchmarks.campaign.site import Site

PREFIX, ID_VARIABLE, MAX_QUEUED, LONGEST_POLL_SECONDS = "#PBS", "$PBS_JOBID", 10_000, 30.0
SURVIVE_LOST_NODE: tuple[str, ...] = ("-W tolerate_node_failures=all",)
SET_KILOHERTZ: tuple[str, ...] = ()
DELETES_DEPENDANTS = True
_GONE = "Unknown Job Id|Job has finished"


def directives(label: str, nodes: int, site: Site) -> list[str]:
    named, cores = {"q": site.queue, "A": site.account}, site.cores_per_node
    return [
        f"-N {label}",
        f"-l select={nodes}:ncpus={cores}:mpiprocs={cores}",
        "-l place=scatter:excl",
        f"-l walltime={clock(site.wall_time)}",
        "-r n",
        "-S /bin/bash",
        "-j oe",
        f"-o {LOG}",
        *(f"-{option} {shlex.quote(value)}" for option, value in named.items() if value),
    ]


def submit(attempt: Attempt, after_id: str | None, site: Site) -> str:
    after = ["-W", f"depend=afterany:{after_id}"] if after_id else []
    return id_in(call("qsub", *after, SCRIPT, cwd=attempt.folder), r"^(\d\S*)$")


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    labels = {attempt.scheduler_id: attempt.label for attempt in attempts}
    for attempt in (attempt for attempt in attempts if not attempt.scheduler_id):
        labels |= dict.fromkeys(call("qselect", "-N", attempt.label).split(), attempt.label)
    ids = [job_id for job_id in labels if job_id]
    # qstat may spell a server's name more or less fully than qsub did.
    by_number = {job_id.partition(".")[0]: job_id for job_id in ids}
    return {
        labels[job_id]: (job_id, job["status"])
        for job in _describe(ids)
        if job["status"] in ("queued", "running")
        and (job_id := by_number.get(job["job_id"].partition(".")[0]))
    }


def cancel(attempts: Sequence[Attempt]) -> None:
    for ids in id_batches(attempts):
        call("qdel", *ids, harmless=_GONE)


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    jobs = (job for ids in id_batches(attempts) for job in _describe(ids, "-x"))
    return {job["job_id"]: job["energy_joules"] or None for job in jobs}


def _describe(ids: Sequence[str], *options: str) -> Iterator[dict[str, Any]]:
    """Run `qstat -f` for these job ids, and yield each job as a row of the job table.

    A job that `qstat` calls unknown or finished is left out, without an error.
    """
    from solvemeter.analysis.formats.schedulers import pbs, pbs_attributes

    listing = call("qstat", "-f", *options, *ids, harmless=_GONE) if ids else ""
    for _, job_id, attributes in pbs.parse_qstat(enumerate(listing.splitlines())):
        yield pbs_attributes.pbs_job_row(job_id, attributes)
