"""The `Scheduler` interface for Slurm.

If a job was submitted to a named cluster, its id has the form `number;cluster`, as sbatch prints
it.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from solvemeter.benchmarks.campaign.attempt import LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.schedulers.base import call, clock, id_batches, id_in
from solvemeter.benchmarks.campaign.site import Site

PREFIX, ID_VARIABLE, MAX_QUEUED, LONGEST_POLL_SECONDS = "#SBATCH", "$SLURM_JOB_ID", 10_000, 30.0
SURVIVE_LOST_NODE: tuple[str, ...] = ("--no-kill",)
SET_KILOHERTZ: tuple[str, ...] = ("--cpu-freq={}",)
DELETES_DEPENDANTS = False
# A job in a state that is in neither of these lists is waiting or held, and counts as queued.
_RUNNING = "RUNNING COMPLETING SUSPENDED STOPPED RESIZING SIGNALING STAGE_OUT"
_FINISHED = (
    "COMPLETED CANCELLED FAILED TIMEOUT DEADLINE NODE_FAIL BOOT_FAIL OUT_OF_MEMORY PREEMPTED "
    "REVOKED"
)
_CLUSTERS_DIRECTIVE = re.compile(
    r"^#SBATCH(?: .*)? (?:-M ?|--clusters?[= ])([\w,.-]+)", re.MULTILINE
)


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
    # `poll` finds the job by its name. SBATCH_JOB_NAME overrides a directive, but not this option.
    options = ["--parsable", f"--job-name={attempt.label}"]
    if re.search(r"[%\\]", str(attempt.folder)):
        # Slurm prefixes the script's --output with the directory, and expands patterns in both.
        options.append(f"--output={_as_literal_pattern(attempt.folder / LOG)}")
    if after_id:
        number, _, cluster = after_id.partition(";")
        options += [f"--dependency=afterany:{number}", *_cluster_option(cluster)]
    return id_in(call("sbatch", *options, SCRIPT, cwd=attempt.folder), r"(\d+(?:;\S+)?)$")


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    queue = {}
    for cluster in sorted({cluster for attempt in attempts for cluster in _clusters_of(attempt)}):
        where = ["--all", f"--user={os.getuid()}", *(_cluster_option(cluster) or ["--federation"])]
        for line in call("squeue", "--noheader", *where, "--format=%i %T %j").splitlines():
            if len(words := line.split(None, 2)) == 3 and words[1] not in _FINISHED.split():
                number, state, name = words
                job_id = f"{number};{cluster}" if cluster else number
                queue[name] = job_id, "running" if state in _RUNNING.split() else "queued"
    return queue


def cancel(attempts: Sequence[Attempt]) -> None:
    for cluster, numbers in _numbers_by_cluster(attempts):
        call(
            "scancel",
            *_cluster_option(cluster),
            *numbers,
            harmless="Invalid job id|already completing",
        )


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    from solvemeter.analysis.formats.schedulers import sacct
    from solvemeter.analysis.formats.text import reading as text

    joules: dict[str, float | None] = {}
    for cluster, numbers in _numbers_by_cluster(attempts):
        which = [*_cluster_option(cluster), "-j", ",".join(numbers)]
        listing = call("sacct", "-P", "-o", "JobID,ConsumedEnergyRaw", *which)
        for row in sacct.parse(
            enumerate(listing.splitlines(), 1), Path("sacct"), text.ImportContext()
        ):
            joules[";".join(filter(None, [row["job_id"], cluster]))] = row["energy_joules"]
    return joules


def _as_literal_pattern(path: Path) -> str:
    """Escape a path so that Slurm's `--output` takes it literally, by doubling each %.

    Slurm expands no % in a name that has a backslash, so there the backslashes are doubled instead.
    """
    name = str(path)
    return name.replace("\\", "\\\\") if "\\" in name else name.replace("%", "%%")


def _cluster_option(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _clusters_of(attempt: Attempt) -> list[str]:
    """Return the names of the Slurm clusters that may hold an attempt, with "" for the default one.

    A stored job id may lack its cluster, so the directives in the job's script are searched too.
    """
    if cluster := (attempt.scheduler_id or "").partition(";")[2]:
        return [cluster]
    named = _CLUSTERS_DIRECTIVE.findall(attempt.read(SCRIPT))
    return named[-1].split(",") if named else [""]


def _numbers_by_cluster(attempts: Sequence[Attempt]) -> Iterator[tuple[str, list[str]]]:
    """Yield a cluster's name with each batch of the attempts' job numbers on that cluster.

    A cluster may be yielded several times. An attempt that may be on several counts for the first.
    """
    for cluster, members in groupby(attempts, lambda attempt: _clusters_of(attempt)[0]):
        for ids in id_batches(list(members)):
            yield cluster, [job_id.partition(";")[0] for job_id in ids]
