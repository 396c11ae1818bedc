"""What the attributes of a PBS or Torque job mean, wherever they were printed."""

import re
from functools import partial

import polars as pl

from solvemeter.analysis.formats.text.quantities import (
    first_given,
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

Attributes = dict[str, str]
#: Its line, the job's id, and the attributes with their names in lower case.
Record = tuple[int, str, Attributes]

_STATES = {**dict.fromkeys("QHWTM", "queued"), **dict.fromkeys("REBSU", "running")}
_ENDINGS = {None: "cancelled", 0: "completed", -29: "timeout", 271: "cancelled"}
# Torque's exit status for the wall time's limit. To PBS Professional it means a rerun.
_TORQUE_TIMEOUT = -11
_NCAR_ENERGY = re.compile(r"resources_used\.x-ncar-(?:(cpu|memory|gpu\d+)-)?energy")


def status_of(attributes: Attributes) -> str:
    state = attributes.get("job_state", "").strip()
    exit_code = number(attributes.get("exit_status"))
    if state == "requeued" or state.upper() in _STATES:
        return _STATES.get(state.upper(), state)
    if not state and exit_code is None:
        return "unknown"
    if "exceeded resource walltime" in attributes.get("comment", ""):
        return "timeout"
    has_limit = {"resource_list.walltime", "resource_list.select"} & attributes.keys()
    if exit_code == _TORQUE_TIMEOUT and not has_limit:
        return "timeout"
    return _ENDINGS.get(None if exit_code is None else int(exit_code), "failed")


def with_endings(jobs: pl.DataFrame) -> pl.DataFrame:
    """The exit status of a job that was killed does not say why. Its times and a deletion do."""
    jobs = with_columns_present(jobs, "was_deleted")
    code, status = pl.col("exit_code"), pl.col("status")
    is_signalled = code.is_between(129, 128 + 64) | (code > 256)
    is_killed = is_signalled | (code == _TORQUE_TIMEOUT) | code.is_null()
    is_overdue = is_killed & (pl.col("runtime_seconds") >= pl.col("requested_seconds"))
    ending = (
        pl.when(is_overdue & status.is_in(["failed", "cancelled"]))
        .then(pl.lit("timeout"))
        .when(is_signalled & (status == "failed") & pl.col("was_deleted").is_not_null())
        .then(pl.lit("cancelled"))
    )
    return jobs.with_columns(status=ending.otherwise(status)).drop("was_deleted")


def job_of(job_id: str, attributes: Attributes) -> Row:
    first = partial(first_given, attributes)
    status, place = status_of(attributes), first("resource_list.place")
    start, runtime = first("start", "stime", "start_time"), first("resources_used.walltime")
    end = first("end", "obittime", "comp_time")
    if not (end or (start and runtime)):
        end = first("history_timestamp")  # It may be long after the end, so it comes last.
    hosts = dict.fromkeys(host.partition("/")[0] for host in (first("exec_host") or "").split("+"))
    hosts.pop("", None)
    requested = _requested_processors(attributes)
    slots = number(first("total_execution_slots")) or _slots(first("exec_host") or "")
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
    return row


def _slots(exec_host: str) -> int:
    """Torque lists each host's slots. PBS Professional gives an index, and then a count.

    >>> _slots("n1/0-7+n2/0-3,8"), _slots("n3/0+n3/1"), _slots("n8/1*8+n9/0*4")
    (13, 2, 12)
    """
    places = re.findall(r"[/,](\d+)(?:-(\d+))?(?:\*(\d+))?", exec_host)
    return sum(int(count or int(last or first) - int(first) + 1) for first, last, count in places)


def _requested_processors(attributes: Attributes) -> float | None:
    """A queue's default of one CPU may stand beside a request for nodes, so the larger counts."""
    asked = {
        name: text_or_none(attributes.get(f"resource_list.{name}"))
        for name in ("ncpus", "procs", "mppwidth", "select", "nodes")
    }
    ncpus, procs, width = (number(asked[name]) or 0 for name in ("ncpus", "procs", "mppwidth"))
    if asked["select"]:
        return ncpus or _in_chunks(asked["select"], "ncpus")
    in_nodes = _in_chunks(asked["nodes"], "ppn") if asked["nodes"] else 0
    return max(ncpus, width, procs + in_nodes) or None


def _in_chunks(request: str, resource: str) -> int:
    """
    >>> _in_chunks("2:ppn=8:fat+n07:ppn=4+3#excl", "ppn")
    23
    """
    total = 0
    for chunk in request.lower().split("+"):
        count, each = re.match(r"(\d+)(?:[:#]|$)", chunk), re.search(rf"\b{resource}=(\d+)", chunk)
        total += (int(count[1]) if count else 1) * (int(each[1]) if each else 1)
    return total
