"""Slurm."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from solvemeter.benchmarks.campaign.attempt import LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.schedulers.base import call, clock, id_batches, id_in
from solvemeter.benchmarks.campaign.site import Site

PREFIX, ID_VARIABLE, MOST_QUEUED, LONGEST_POLL_SECONDS = "#SBATCH", "$SLURM_JOB_ID", 10_000, 30.0
SURVIVE_LOST_NODE: tuple[str, ...] = ("--no-kill",)


def directives(label: str, nodes: int, site: Site) -> list[str]:
    named = {"partition": site.queue, "account": site.account}
    return [
        f"--job-name={label}",
        f"--nodes={nodes}",
        f"--ntasks-per-node={site.cores_per_node}",
        f"--time={clock(site.wall_time)}",
        "--exclusive",
        "--no-requeue",
        f"--output={LOG}",
        *(f"--{option}={shlex.quote(value)}" for option, value in named.items() if value),
    ]


def submit(attempt: Attempt, after_id: str | None, site: Site) -> str:
    after = [f"--dependency=afterany:{after_id}"] if after_id else []
    answer = call("sbatch", "--parsable", *after, SCRIPT, cwd=attempt.folder)
    return id_in(answer, r"(\d+)(?:;\S+)?$")


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    listing = call("squeue", "--noheader", f"--user={os.getuid()}", "--format=%i %T %j")
    rows = (words for line in listing.splitlines() if len(words := line.split(None, 2)) == 3)
    return {name: (job, "queued" if state == "PENDING" else "running") for job, state, name in rows}


def cancel(attempts: Sequence[Attempt]) -> None:
    for ids in id_batches(attempts):
        call("scancel", *ids, harmless="Invalid job id|already completing")


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    from solvemeter.analysis.formats.schedulers import sacct
    from solvemeter.analysis.formats.text import reading as text

    joules: dict[str, float | None] = {}
    for ids in id_batches(attempts):
        listing = call("sacct", "-P", "-o", "JobID,ConsumedEnergyRaw", "-j", ",".join(ids))
        rows = sacct.parse(enumerate(listing.splitlines(), 1), Path("sacct"), text.Reading())
        joules |= {row["job_id"]: row["energy_joules"] for row in rows}
    return joules
