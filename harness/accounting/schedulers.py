"""What Slurm, PBS and LSF say about a job: its description, and where its cgroup is."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import CompletedProcess, TimeoutExpired

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetError
from ClusterShell.RangeSet import RangeSet, RangeSetException

from solvemeter.errors import InputError
from solvemeter.harness.accounting.shares import Job
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import short_name
from solvemeter.harness.machine import read_text, sysfs

Variables = Mapping[str, str]

#: The variables that each scheduler's hook passes to the service. The PBS hook sets its own.
VARIABLES = {
    "slurm": "SLURM_JOB_ID SLURM_JOB_USER SLURM_JOB_ACCOUNT SLURM_JOB_PARTITION SLURM_JOB_GPUS "
    "SLURM_CLUSTER_NAME SLURM_CONF SLURM_SCRIPT_CONTEXT SLURMD_NODENAME",
    "pbs": "NODE JOB_ID JOB_NAME JOB_USER JOB_ACCOUNT JOB_QUEUE JOB_NODES JOB_CORES "
    "JOB_EXIT_STATUS JOBS_ON_NODE",
    "lsf": "LSB_JOBID LSB_JOBINDEX LSB_JOBNAME LSFUSER LSB_PROJECT_NAME LSB_QUEUE LSB_MCPU_HOSTS "
    "LSB_JOBEXIT_STAT LSB_JOBPEND",
}
#: The status of a PBS job for each exit status that does not mean "failed".
PBS_STATUSES = {0: "completed", -29: "timeout", 271: "cancelled"}
_PBS_RERUNS = -3, -11  # These are JOB_EXEC_RETRY and JOB_EXEC_RERUN.

# A job's cgroup in the hierarchies of version 1 (cpuacct) and of version 2.
_CGROUPS = {
    "slurm": ("cpuacct/slurm*/uid_*/job_{id}", "system.slice/*slurmstepd.scope/job_{id}"),
    "pbs": (
        "cpuacct/pbs*.service/jobid/{id}",
        "pbs_jobs.service/job*/{id}",
        "pbs_jobs.service/job*/{number}",
    ),
    "lsf": ("cpuacct/lsf/*/job.{id}.*", "lsf/*/job.{id}.*"),
}
_TIMEOUT_SECONDS = 5


def job_id_of(scheduler: str, variables: Variables) -> str | None:
    """Return the id of the job that a hook ran for, or None if the hook did not get one."""
    if scheduler == "lsf" and _integer(index := variables.get("LSB_JOBINDEX")):
        return f"{variables.get('LSB_JOBID')}[{index}]"
    name = {"slurm": "SLURM_JOB_ID", "pbs": "JOB_ID", "lsf": "LSB_JOBID"}[scheduler]
    return variables.get(name) or None


def describe(scheduler: str, variables: Variables, node: str) -> Job:
    """Describe the job that is beginning on `node`, from the variables of the scheduler's hook."""
    given = {name: value for name, value in variables.items() if value}
    job = {"slurm": _slurm_job, "pbs": _pbs_job, "lsf": _lsf_job}[scheduler](given, node)
    job.job_id = job_id_of(scheduler, variables)
    return job


def is_on_node(scheduler: str, variables: Variables, node: str) -> bool | None:
    """Ask Slurm or LSF whether a job still has `node`. Return None if there is no answer.

    PBS is not asked, because its hook reports the node's jobs from time to time.
    """
    job_id = job_id_of(scheduler, variables) or ""
    if scheduler == "slurm":
        done = _ask(["squeue", "-h", "-a", "-j", job_id, "-w", node, "-o", "%A"], variables)
        if done.returncode:
            return False if "Invalid job id" in done.stderr else None
        return job_id in done.stdout.split()
    if scheduler == "lsf" and job_id[0].isdigit():
        done = _ask(["bjobs", "-noheader", "-o", "stat", job_id], variables)
        state = done.stdout.strip()
        if state in ("DONE", "EXIT", "PEND", "PSUSP") or "is not found" in done.stderr:
            return False
        return True if state in ("RUN", "USUSP", "SSUSP") else None
    return None


def outcome(variables: Variables) -> tuple[str | None, int | None]:
    """Return the status and exit code of a job that has ended, where its hook was told them."""
    if (code := _integer(variables.get("JOB_EXIT_STATUS"))) is not None:
        return "requeued" if code in _PBS_RERUNS else PBS_STATUSES.get(code, "failed"), code
    if variables.get("LSB_JOBPEND"):
        return "requeued", None
    if (status := _integer(variables.get("LSB_JOBEXIT_STAT"))) is not None:
        signal = status & 0x7F  # The value is in the format of wait(2).
        return "failed" if status else "completed", 128 + signal if signal else status >> 8
    return None, None


def find_cgroup(job: Job) -> Path | None:
    """Return the directory of the job's cgroup on this node, or None while it has none."""
    if not re.fullmatch(r"\d[\w.@\[\]-]*", job_id := job.job_id or ""):
        return None
    names = {"id": glob.escape(job_id), "number": glob.escape(job_id.partition(".")[0])}
    patterns = (pattern.format(**names) for pattern in _CGROUPS[job.scheduler])
    return next((path for each in patterns for path in (sysfs() / "fs/cgroup").glob(each)), None)


def read_cpu_seconds(cgroup: Path) -> float | None:
    """Return the CPU time of a cgroup of version 1 or 2, or None if the cgroup is gone."""
    if nanoseconds := read_text(cgroup / "cpuacct.usage"):
        return int(nanoseconds) / 1e9
    match = re.search(r"^usage_usec (\d+)", read_text(cgroup / "cpu.stat"), re.MULTILINE)
    return int(match[1]) / 1e6 if match else None


def _pbs_job(given: Variables, node: str) -> Job:
    return Job(
        scheduler="pbs",
        name=given.get("JOB_NAME"),
        user=given.get("JOB_USER"),
        account=given.get("JOB_ACCOUNT"),
        queue=given.get("JOB_QUEUE"),
        nodes=_integer(given.get("JOB_NODES")) or None,
        cores=_integer(given.get("JOB_CORES")) or None,
    )


def _lsf_job(given: Variables, node: str) -> Job:
    words = given.get("LSB_MCPU_HOSTS", "").split()  # Each host is followed by its slots.
    slots = list(zip(map(short_name, words[::2]), words[1::2], strict=False))
    here = (_integer(count) or 0 for host, count in slots if host == short_name(node))
    return Job(
        scheduler="lsf",
        name=given.get("LSB_JOBNAME"),
        user=given.get("LSFUSER"),
        account=given.get("LSB_PROJECT_NAME"),
        queue=given.get("LSB_QUEUE"),
        nodes=len(dict(slots)) or None,
        cores=sum(here) or None,
    )


def _slurm_job(given: Variables, node: str) -> Job:
    """Describe a Slurm job, and ask the controller for what a prolog's variables lack."""
    job_id = given.get("SLURM_JOB_ID", "")
    job = Job(
        scheduler="slurm",
        user=given.get("SLURM_JOB_USER"),
        account=given.get("SLURM_JOB_ACCOUNT"),
        queue=given.get("SLURM_JOB_PARTITION"),
        cluster=given.get("SLURM_CLUSTER_NAME"),
        gpus=tuple(f"gpu{index}" for index in re.findall(r"\d+", given.get("SLURM_JOB_GPUS", ""))),
    )
    # The id of an array's last task also stands for the whole array, so others may be listed too.
    # The name is the user's text. It may imitate a line, but cannot know the marker.
    marker = os.urandom(8).hex()
    form = f"{marker}%A %i %D %C %h %j"
    listing = _ask(["squeue", "-h", "-a", "-t", "all", "-j", job_id, "-o", form], given)
    line = rf"{re.escape(job_id)} (\S+) (\d+) (\d+) (\S+) (.*)\n"
    for entry in listing.stdout.split(marker):
        if match := re.fullmatch(line, entry, re.DOTALL):
            job.array_task = match[1] if match[1] != job_id else None
            job.nodes, job.name = int(match[2]), match[5]
            job.cores = int(match[3]) / job.nodes
            # A job that has whole nodes needs no exact count, which spares the controller a call.
            if job.nodes > 1 and match[4] != "NO":
                command = ["scontrol", "-a", "-d", "show", "job", job.array_task or job_id]
                details = _ask(command, given).stdout.replace(f"JobName={job.name}", "", 1)
                job.cores = _slurm_cores(details, node) or job.cores
    return job


def _slurm_cores(details: str, node: str) -> int | None:
    """Return the CPUs that `scontrol -d show job` lists for a node, unless it lists it twice.

    A second listing would come from a user's text, such as the job's comment.

    >>> _slurm_cores("   Nodes=n[1-2] CPU_IDs=0-3,8 Mem=0\\n   Nodes=n3 CPU_IDs=0 Mem=0", "n2")
    5
    """
    counts = []
    # The lengths are limited because a range is expanded as it is parsed.
    pattern = r"^ +Nodes=((?:(?!\d{7})\S)+) CPU_IDs=((?:\d{1,5}[-,]?)+?) "
    for nodes, cpus in re.findall(pattern, details, re.MULTILINE):
        with suppress(NodeSetError, RangeSetException):
            if node in NodeSet(nodes, resolver=RESOLVER_NOGROUP):
                counts.append(len(RangeSet(cpus)))
    return counts[0] if len(counts) == 1 else None


def _ask(command: Sequence[str], given: Variables) -> "CompletedProcess[str]":
    """Run one of the scheduler's commands, which fails without output if it is missing or hangs."""
    with suppress(InputError, TimeoutExpired):
        environment = {"SLURM_CONF": given.get("SLURM_CONF") or None}
        return processes.run(command, environment, _TIMEOUT_SECONDS, dies_with_parent=False)
    return CompletedProcess(command, 1, "", "")


def _integer(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,9}", text) else None
