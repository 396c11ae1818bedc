"""A run's file as one row of the job table. Every field of its records reaches the row."""

import json
import shlex
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict

from solvemeter.analysis.jobs.schema import END, FIELDS, START, Row
from solvemeter.harness.storage.result import Energy
from solvemeter.harness.storage.run_file import RunFile

#: How a field that is not one value becomes text, if not with commas.
_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "grid": lambda grid: "{}x{}".format(*grid),
    "command": shlex.join,
    "program": shlex.join,
    "faults": " ".join,
    "meters": lambda meters: ",".join(meters) or "none",
    "notes": "; ".join,
    "launcher_options": shlex.join,
    "ranks_by_host": lambda counts: ",".join(f"{host}:{n}" for host, n in counts.items()),
    "parameters": json.dumps,
}


def job_of_run(run: RunFile, path: Path) -> Row:
    """`run` needs its table of ranks. What a run chose takes the place of what was left open."""
    row: Row = {"source": "run", "job_id": path.stem, "name": path.name}
    for record in (run.result, run.configuration, run.provenance):
        for name, value in asdict(record).items():
            if row.get(name) is None:
                row[name] = _as_text(name, value) if isinstance(value, tuple | dict) else value
    row |= {name: None for name in FIELDS if name not in row}  # Every kind has the same columns.
    del row["component_joules"], row["seconds"]
    row["fault_schedule"], row["faults"] = row["faults"], row["faults_injected"]
    row["processors"] = row["ranks"]
    if "binding" in (ranks := run.tables["ranks"]):
        row["binding"] = " ".join(ranks["binding"][ranks["rank"].argsort()])
        for key in ("mean_memory_bytes", "peak_memory_bytes"):
            row[key] = None if np.isnan(total := float(ranks[key].sum())) else total
    return row | time_and_energy(run)


def time_and_energy(run: RunFile) -> Row:
    """With where and when they were measured."""
    result, origin, hosts = run.result, run.provenance.clock_origin, run.provenance.hosts
    row = {name: getattr(result, name) for name in Energy.__struct_fields__}
    row |= {f"{part}_energy_joules": joules for part, joules in row.pop("component_joules").items()}
    row |= {"runtime_seconds": result.seconds, "clock_origin": origin, "user": run.provenance.user}
    row |= {"hosts": ",".join(hosts) or None, "nodes": len(hosts) or None}
    if result.seconds is not None and origin:
        start = datetime.fromisoformat(origin).timestamp()
        row |= {START: start, END: start + result.seconds}
    return row


def _as_text(name: str, value: Any) -> str | None:
    return (_SPELLINGS[name](value) if name in _SPELLINGS else ",".join(map(str, value))) or None
