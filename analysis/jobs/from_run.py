"""A run's file as one row of the job table. Every field of its records reaches the row.

What each node of a job did. docs/formats.md describes the table.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.schema import END, FIELDS, START, Row
from solvemeter.harness.records.configuration import PARAMETER, PowerLimits
from solvemeter.harness.records.result import SOLVING_PHASES, Energy, FaultRow, PhaseRow
from solvemeter.harness.storage.hdf5 import Table, storable
from solvemeter.harness.storage.run_file import RunFile

NODE_TABLES = ("ranks", "rank_phases", "energy")
#: The columns that cover the whole of a job, and so come from its samplers.
OF_THE_WHOLE_JOB = ("energy_joules", "energy_measured", "energy_complete", "mean_power_watts")
_SCHEMA = {
    **{"job": pl.Int64, "node": pl.String, "ranks": pl.Int64, "compute_ranks": pl.Int64},
    **dict.fromkeys(("cpu_seconds", "computing_seconds", "solve_energy_joules"), pl.Float64),
    **{"energy_joules": pl.Float64, "energy_measured": pl.Boolean, "energy_complete": pl.Boolean},
    "mean_power_watts": pl.Float64,
}


def node_frame(rows: Sequence[Row]) -> pl.DataFrame:
    return pl.from_dicts(rows, _SCHEMA).fill_nan(None)


def nodes_of_run(run: RunFile) -> dict[str, Row]:
    """By name. `run` needs the `NODE_TABLES`."""
    nodes: dict[str, Row] = {name: {"node": name} for name in run.provenance.hosts}
    for name, row in nodes.items():
        row |= _work(run, _on(name, run.tables["ranks"])) | _energy(run, name)
    return nodes


def _on(node: str, table: Table) -> Table:
    is_there = table["node"] == node if "node" in table else np.zeros(0, bool)
    return {name: values[is_there] for name, values in table.items()} if is_there.any() else {}


def _work(run: RunFile, ranks: Table) -> Row:
    if "role" not in ranks:
        return {}
    computing = ranks["rank"][~np.isin(ranks["role"], ("spare", "standby"))]
    row: Row = {"ranks": int(np.sum(ranks["role"] != "standby")), "compute_ranks": len(computing)}
    row["cpu_seconds"] = float(ranks["cpu_seconds"].sum())
    # Without an efficiency, some rank's time is not accounted for.
    if len(computing) and getattr(run.result, "parallel_efficiency", None):
        phases = run.tables["rank_phases"]
        is_own = np.isin(phases["rank"], computing) & _is_solving(run, phases)
        row["computing_seconds"] = float(phases["useful_seconds"][is_own].sum()) / len(computing)
    return row


def _energy(run: RunFile, node: str) -> Row:
    if not (energy := _on(node, run.tables["energy"])):
        return {}
    in_total, seconds = energy["in_total"], run.result.seconds
    joules = float(energy["energy_joules"][in_total].sum())
    is_measured = bool(energy["measured"][in_total].all())
    is_complete = not np.any(energy.get("missing_seconds", 0) * in_total)
    row: Row = {"energy_joules": joules, "energy_measured": is_measured}
    row["energy_complete"] = is_complete and (is_measured or run.result.energy_complete)
    row["mean_power_watts"] = joules / seconds if is_measured and is_complete and seconds else None
    if run.kind == "solve" and row["energy_complete"] is not False and run.solve.repetitions:
        solving = energy["energy_joules"][in_total & _is_solving(run, energy)]
        row["solve_energy_joules"] = float(solving.sum()) / run.solve.repetitions
    return row


def _is_solving(run: RunFile, table: Table) -> np.ndarray:
    return np.isin(table["phase"], SOLVING_PHASES) | (run.kind != "solve")


JOB_TABLES = ("ranks", "phases", "faults")
#: How a field that is not one value becomes text, if not with commas.
_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "grid": lambda grid: "{}x{}".format(*grid),
    "command": shlex.join,
    "command_without_output": shlex.join,
    "program": shlex.join,
    "faults": " ".join,
    "meters": lambda meters: ",".join(meters) or "none",
    "notes": "; ".join,
    "launcher_options": shlex.join,
    "ranks_by_host": lambda counts: ",".join(f"{host}:{n}" for host, n in counts.items()),
    "parameters": json.dumps,
}


def job_of_run(run: RunFile, path: Path) -> Row:
    """`run` needs the `JOB_TABLES`. What a run chose takes the place of what was left open."""
    row: Row = {"source": "run", "job_id": storable(path.stem), "name": storable(path.name)}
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
    for name, value in getattr(run.configuration, "parameters", {}).items():
        row[PARAMETER + name.replace("/", "_")] = value  # HDF5 would take a slash for a group.
    return row | time_and_energy(run) | (_protection_costs(run) if run.kind == "solve" else {})


def time_and_energy(run: RunFile) -> Row:
    """Return a run's time and energy, with where, when and under which limits they were measured.

    `run` needs its table of phases.
    """
    result, origin, hosts = run.result, run.provenance.clock_origin, run.provenance.hosts
    names = *Energy.__struct_fields__, *PowerLimits.__struct_fields__
    row = {name: getattr(result, name) for name in names}
    row |= {f"{part}_energy_joules": joules for part, joules in row.pop("component_joules").items()}
    row |= {"runtime_seconds": result.seconds, "clock_origin": origin, "user": run.provenance.user}
    row |= {"hosts": ",".join(hosts) or None, "nodes": len(hosts) or None}
    if result.seconds is not None and origin:
        # The clock starts before the idle power is measured, and the job with its first phase.
        first_phase_seconds = float(min(run.tables["phases"].get("start_seconds", ()), default=0))
        start = datetime.fromisoformat(origin).timestamp() + first_phase_seconds
        row |= {START: start, END: start + result.seconds}
    return row


def _protection_costs(run: RunFile) -> Row:
    """Parts of `solve_seconds`, and like it the median over the run's repetitions."""
    phases, faults = run.rows(PhaseRow), run.rows(FaultRow)
    if run.solve.solve_seconds is None or not phases:
        return {}
    solves = [
        _costs_of_solve(
            [row for row in phases if row.repetition == number],
            [row for row in faults if row.repetition == number],
        )
        for number in range(run.solve.repetitions or 1)
    ]
    by_name = {name: [costs[name] for costs in solves] for name in solves[0]}
    return {name: None if None in values else median(values) for name, values in by_name.items()}


def _costs_of_solve(phases: list[PhaseRow], faults: list[FaultRow]) -> Row:
    seconds = defaultdict(list)
    for row, following in pairwise(phases):
        # A checkpoint that a fault cut short is in that fault's work redone.
        if row.phase != "checkpoint" or following.phase == "solve":
            seconds[row.phase].append(row.end_seconds - row.start_seconds)
    costs: Row = {f"{p}_seconds": sum(seconds[p]) for p in ("encode", "checkpoint", "recover")}
    costs["first_checkpoint_seconds"] = next(iter(seconds["checkpoint"]), None)
    costs["recoveries"] = len(seconds["recover"])
    for name in ("redone_seconds", "redone_steps"):
        values = [getattr(fault, name) for fault in faults]
        costs[name] = None if None in values else sum(values)
    return costs


def _as_text(name: str, value: Any) -> str | None:
    return (_SPELLINGS[name](value) if name in _SPELLINGS else ",".join(map(str, value))) or None
