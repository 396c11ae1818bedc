"""The `Scheduler` interface for IBM Spectrum LSF."""

import shlex
from collections.abc import Sequence

from solvemeter.benchmarks.campaign.attempt import LOG, SCRIPT, Attempt
from solvemeter.benchmarks.campaign.schedulers.base import call, id_batches, id_in
from solvemeter.benchmarks.campaign.site import Site

PREFIX, ID_VARIABLE, MAX_QUEUED, LONGEST_POLL_SECONDS = "#BSUB", "$LSB_JOBID", 10_000, 30.0
SURVIVE_LOST_NODE: tuple[str, ...] = ()
SET_KILOHERTZ: tuple[str, ...] = ()
DELETES_DEPENDANTS = False


def directives(label: str, nodes: int, site: Site) -> list[str]:
    named, minutes = {"q": site.queue, "P": site.account}, -(-site.wall_time // 60)
    return [
        f"-J {label}",
        f"-n {nodes * site.cores_per_node}",
        f'-R "span[ptile={site.cores_per_node}]"',
        f"-W {minutes // 60}:{minutes % 60:02d}",
        "-x",
        "-rn",
        f"-o {LOG}",
        *(f"-{option} {shlex.quote(value)}" for option, value in named.items() if value),
    ]


def submit(attempt: Attempt, after_id: str | None, site: Site) -> str:
    after = ["-w", f"ended({after_id})"] if after_id else []
    # bsub reads directives only from its standard input.
    answer = call("bsub", *after, cwd=attempt.folder, script=attempt.read(SCRIPT) + "\n")
    return id_in(answer, r"Job <(\d+)> is submitted")


def poll(attempts: Sequence[Attempt]) -> dict[str, tuple[str, str]]:
    listing = call("bjobs", "-noheader", "-o", "jobid stat job_name", harmless="No unfinished job")
    rows = (words for line in listing.splitlines() if len(words := line.split()) == 3)
    return {
        name: (job_id, "queued" if state in ("PEND", "PSUSP", "WAIT", "PROV") else "running")
        for job_id, state, name in rows
        if state not in ("DONE", "EXIT")
    }


def cancel(attempts: Sequence[Attempt]) -> None:
    for ids in id_batches(attempts):
        call("bkill", *ids, harmless="already finished|No matching job")


def energy_joules(attempts: Sequence[Attempt]) -> dict[str, float | None]:
    """Return each job's energy by job id, from the report that LSF writes into the job's log.

    A job without a report is left out. The energy is None if the report gives none, or gives 0.
    """
    from solvemeter.analysis.formats.schedulers import lsf
    from solvemeter.analysis.formats.text import reading as text

    logs = (log for attempt in attempts if (log := attempt.folder / LOG).exists())
    reports = (
        job for log in logs for job in lsf.parse(log, text.ImportContext(skip_malformed=True))
    )
    return {job["job_id"]: job["energy_joules"] or None for job in reports}
