"""What a PBS job's attributes mean, wherever they were printed."""

import re

from solvemeter.analysis.formats.text.quantities import number, scaled, seconds, text_or_none
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, SUBMIT, Row

Attributes = dict[str, str]

_STATES = {**dict.fromkeys("QHWTM", "queued"), **dict.fromkeys("REBSU", "running")}
_ENDINGS = {None: "cancelled", 0: "completed", -29: "timeout", 271: "cancelled"}
_NCAR_ENERGY = re.compile(r"resources_used\.x-ncar-(?:(cpu|memory|gpu\d+)-)?energy")


def status_of(attributes: Attributes) -> str:
    state = attributes.get("job_state", "").strip()
    exit_code = number(attributes.get("exit_status"))
    if state == "requeued" or state.upper() in _STATES:
        return _STATES.get(state.upper(), state)
    if not state and exit_code is None:
        return "unknown"
    return _ENDINGS.get(None if exit_code is None else int(exit_code), "failed")


def job_of(job_id: str, attributes: Attributes) -> Row:
    """`attributes` has its names in lower case."""

    def first(*names: str) -> str | None:
        return next((text_or_none(attributes[name]) for name in names if name in attributes), None)

    status, place = status_of(attributes), first("resource_list.place")
    hosts = dict.fromkeys(host.partition("/")[0] for host in (first("exec_host") or "").split("+"))
    kilowatt_hours = number(first("resources_used.energy"))
    row = {
        "job_id": job_id,
        "name": first("job_name", "jobname"),
        "user": (first("user", "euser", "job_owner") or "").partition("@")[0] or None,
        "group": first("group", "egroup"),
        "account": first("account", "account_name"),
        "queue": first("queue"),
        "status": status,
        "stage": _stage(status, attributes),
        "exit_code": number(first("exit_status")),
        SUBMIT: first("ctime", "qtime"),
        START: first("start", "stime"),
        END: first("end", "obittime"),
        "runtime_seconds": seconds(first("resources_used.walltime")),
        "requested_seconds": seconds(first("resource_list.walltime")),
        "nodes": number(first("resource_list.nodect")),
        "hosts": ",".join(hosts) or None,
        "processors": number(first("resources_used.ncpus", "resource_list.ncpus")),
        "requested_processors": number(first("resource_list.ncpus")),
        "cpu_seconds": seconds(first("resources_used.cput")),
        "peak_memory_bytes": scaled(first("resources_used.mem")) or None,
        "requested_memory_bytes": scaled(first("resource_list.mem")),
        "node_shared": None if place is None or status == "queued" else "excl" not in place,
        "energy_joules": kilowatt_hours and kilowatt_hours * JOULES_PER_KWH,
    }
    for name, value in attributes.items():
        if (match := _NCAR_ENERGY.fullmatch(name)) and (joules := number(value)):
            row[f"{match[1]}_energy_joules" if match[1] else "energy_joules"] = joules
    return row


def _stage(status: str, attributes: Attributes) -> int:
    """How far on the job was. A deletion says less than the end record that may follow it."""
    if status in ("queued", "running"):
        return int(status == "running")
    return 2 if attributes.get("record") in ("D", "A") else 3
