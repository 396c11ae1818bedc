"""Interpretation of the attributes of a PBS or Torque job, from any of the formats in pbs.py."""

import re
from functools import partial

import polars as pl

from solvemeter.analysis.formats.text.quantities import (
    first_nonblank,
    number,
    scaled,
    seconds,
    text_or_none,
)
from solvemeter.analysis.jobs.schema import (
    END,
    JOULES_PER_KWH,
    START,
    SUBMIT,
    Row,
    with_columns_present,
)
from solvemeter.harness.accounting.schedulers import PBS_STATUSES

Attributes = dict[str, str]
#: A parsed record: its line number, the job's id, and its attributes keyed by lower-case name.
Record = tuple[int, str, Attributes]

_STATUS_OF_STATE = {**dict.fromkeys("QHWTM", "queued"), **dict.fromkeys("REBSU", "running")}
# Torque's exit status for a job that reached its wall time limit. In PBS Professional the same
# value means a rerun.
_TORQUE_TIMEOUT = -11
_NCAR_ENERGY = re.compile(r"resources_used\.x-ncar-(?:(cpu|memory|gpu\d+)-)?energy")
_HOOK_PREFIX = "resources_used.solvemeter_"


def pbs_job_row(job_id: str, attributes: Attributes) -> Row:
    """Convert a PBS or Torque job's attributes to a row of the job table, with times as text.

    Raises `ValueError` if a number, duration or size cannot be read.
    """
    first = partial(first_nonblank, attributes)
    status, place = _status_of(attributes), first("resource_list.place")
    start, runtime = first("start", "stime", "start_time"), first("resources_used.walltime")
    end = first("end", "obittime", "comp_time")
    if not (end or (start and runtime)):
        # This time may be long after the job's end, so it is the last resort.
        end = first("history_timestamp")
    hosts = dict.fromkeys(host.partition("/")[0] for host in (first("exec_host") or "").split("+"))
    hosts.pop("", None)
    requested = _requested_processors(attributes)
    slots = number(first("total_execution_slots")) or _count_slots(first("exec_host") or "")
    granted = max(slots, number(first("resource_list.ncpus")) or 0) or None
    per_processor = scaled(first("resource_list.pmem"))
    kilowatt_hours = number(first("resources_used.energy"))
    row = {
        "job_id": job_id,
        "name": first("job_name", "jobname"),
        "user": (first("user", "euser", "job_owner", "owner") or "").partition("@")[0] or None,
        "group": first("group", "egroup"),
        "account": first("account", "account_name"),
        "queue": first("queue"),
        "status": status,
        "exit_code": number(first("exit_status")),
        SUBMIT: first("ctime", "qtime"),
        START: start,
        END: end,
        "runtime_seconds": seconds(runtime),
        "requested_seconds": seconds(first("resource_list.walltime")),
        # nodect counts chunks, and several may be on one host.
        "nodes": len(hosts) or number(first("unique_node_count", "resource_list.nodect")),
        "hosts": ",".join(hosts) or None,
        "processors": number(first("resources_used.ncpus")) or granted,
        "requested_processors": requested,
        "cpu_seconds": seconds(first("resources_used.cput")),
        "peak_memory_bytes": scaled(first("resources_used.mem")) or None,
        "requested_memory_bytes": scaled(first("resource_list.mem"))
        or (per_processor * requested if per_processor and requested else None),
        "node_shared": None if place is None or status == "queued" else "excl" not in place,
        "energy_joules": kilowatt_hours and kilowatt_hours * JOULES_PER_KWH,
    }
    for name, value in attributes.items():
        if (match := _NCAR_ENERGY.fullmatch(name)) and (joules := number(value)):
            row[f"{match[1]}_energy_joules" if match[1] else "energy_joules"] = joules
    if from_hook := _energy_from_hook(attributes, row["nodes"]):
        return {name: value for name, value in row.items() if "_joules" not in name} | from_hook
    return row


def _energy_from_hook(attributes: Attributes, nodes: object) -> Row:
    """Return the energy columns for the resources that solvemeter's hook sets, if a job has them.

    PBS has summed each resource over the job's `nodes`. A component that some nodes lack is left
    out, since its sum would be mistaken for the job's. If `nodes` is None, all are trusted.
    """
    used = {
        name.removeprefix(_HOOK_PREFIX): number(value) or 0
        for name, value in attributes.items()
        if name.startswith(_HOOK_PREFIX)
    }
    if not used.get("energy"):
        return {}
    nodes = nodes or used.get("complete_nodes")
    parts = (name.removesuffix("_energy") for name in used if name.endswith("_energy"))
    return {
        **{
            f"{part}_energy_joules": used[f"{part}_energy"]
            for part in parts
            if part.startswith("gpu") or used.get(f"{part}_nodes") == nodes
        },
        "energy_joules": used["energy"],
        "energy_complete": bool(nodes) and used.get("complete_nodes") == nodes,
        "energy_scope": "components" if used.get("component_only_nodes") else "node",
        "energy_share": "unspecified" if used.get("shared_nodes") else None,
        "node_shared": bool(used.get("shared_nodes")),
    }


def refine_statuses(jobs: pl.DataFrame) -> pl.DataFrame:
    """Change the status of killed PBS jobs to `timeout` or `cancelled` where the log shows why.

    The exit status of a killed job does not give the reason. A job that used all of its requested
    wall time timed out, and otherwise a job with a deletion record was cancelled. The column
    `was_deleted`, which marks the jobs with such a record, is dropped.
    """
    jobs = with_columns_present(jobs, "was_deleted")
    code, status = pl.col("exit_code"), pl.col("status")
    is_signalled = code.is_between(129, 128 + 64) | (code > 256)
    is_killed = is_signalled | (code == _TORQUE_TIMEOUT) | code.is_null()
    is_overdue = is_killed & (pl.col("runtime_seconds") >= pl.col("requested_seconds"))
    refined = (
        pl.when(is_overdue & status.is_in(["failed", "cancelled"]))
        .then(pl.lit("timeout"))
        .when(is_signalled & (status == "failed") & pl.col("was_deleted").is_not_null())
        .then(pl.lit("cancelled"))
    )
    return jobs.with_columns(status=refined.otherwise(status)).drop("was_deleted")


def _status_of(attributes: Attributes) -> str:
    """Return the job-table status that a PBS job's state and exit status imply."""
    state = attributes.get("job_state", "").strip()
    exit_code = number(attributes.get("exit_status"))
    if state == "requeued" or state.upper() in _STATUS_OF_STATE:
        return _STATUS_OF_STATE.get(state.upper(), state)
    if not state and exit_code is None:
        return "unknown"
    if "exceeded resource walltime" in attributes.get("comment", ""):
        return "timeout"
    has_limit = {"resource_list.walltime", "resource_list.select"} & attributes.keys()
    if exit_code == _TORQUE_TIMEOUT and not has_limit:
        return "timeout"
    return "cancelled" if exit_code is None else PBS_STATUSES.get(int(exit_code), "failed")


def _count_slots(exec_host: str) -> int:
    """Return the number of CPU slots in a PBS `exec_host` attribute.

    Torque lists the slots of each host. PBS Professional gives an index, followed by a count.

    >>> _count_slots("n1/0-7+n2/0-3,8"), _count_slots("n3/0+n3/1"), _count_slots("n8/1*8+n9/0*4")
    (13, 2, 12)
    """
    ranges = re.findall(r"[/,](\d+)(?:-(\d+))?(?:\*(\d+))?", exec_host)
    return sum(int(count or int(last or first) - int(first) + 1) for first, last, count in ranges)


def _requested_processors(attributes: Attributes) -> float | None:
    """Return the number of processors that a PBS job requested, or None if it is unknown.

    A queue's default of one CPU may appear together with a request for nodes, so the larger of the
    two is used. With a `select` request, `ncpus` is used if it is given.
    """
    requests = {
        name: text_or_none(attributes.get(f"resource_list.{name}"))
        for name in ("ncpus", "procs", "mppwidth", "select", "nodes")
    }
    ncpus, procs, width = (number(requests[name]) or 0 for name in ("ncpus", "procs", "mppwidth"))
    if requests["select"]:
        return ncpus or _sum_over_chunks(requests["select"], "ncpus")
    in_nodes = _sum_over_chunks(requests["nodes"], "ppn") if requests["nodes"] else 0
    return max(ncpus, width, procs + in_nodes) or None


def _sum_over_chunks(request: str, resource: str) -> int:
    """Return the total of a resource, such as `ncpus`, over the chunks of a PBS resource request.

    A chunk that does not name the resource counts as having one.

    >>> _sum_over_chunks("2:ppn=8:fat+n07:ppn=4+3#excl", "ppn")
    23
    """
    total = 0
    for chunk in request.lower().split("+"):
        count, each = re.match(r"(\d+)(?:[:#]|$)", chunk), re.search(rf"\b{resource}=(\d+)", chunk)
        total += (int(count[1]) if count else 1) * (int(each[1]) if each else 1)
    return total
