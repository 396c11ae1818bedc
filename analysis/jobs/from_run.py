"""Converting a run's file to one row of the job table, and to rows of the table of nodes.

Every field of the run's configuration, provenance and result becomes a column of the job's row.
docs/reference/formats.md describes both tables.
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

from solvemeter.analysis.jobs.schema import END, FIELDS, OVERSUBSCRIBED, START, Row
from solvemeter.harness.records.configuration import PARAMETER_PREFIX, PowerLimits
from solvemeter.harness.records.result import (
    CLIMATE_FIELDS,
    TOO_FEW_CORES,
    Energy,
    FaultRow,
    PhaseRow,
)
from solvemeter.harness.storage.hdf5 import Table, storable
from solvemeter.harness.storage.run_file import RunFile

#: The tables of a run that `nodes_of_run` needs.
NODE_TABLES = ("ranks", "rank_phases", "energy")
#: The columns of a node that cover the whole job, and therefore come from the job's samplers.
WHOLE_JOB_COLUMNS = ("energy_joules", "energy_measured", "energy_complete", "mean_power_watts")
_NODE_SCHEMA = {
    **{"job": pl.Int64, "node": pl.String, "ranks": pl.Int64, "compute_ranks": pl.Int64},
    **dict.fromkeys(("cpu_seconds", "computing_seconds", "solve_energy_joules"), pl.Float64),
    **{"energy_joules": pl.Float64, "energy_measured": pl.Boolean, "energy_complete": pl.Boolean},
    "mean_power_watts": pl.Float64,
}

#: The tables of a run that `job_of_run` needs.
JOB_TABLES = ("ranks", "phases", "faults")
#: How to convert fields with several values to text. Any other such field is joined by commas.
_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "grid": lambda grid: "{}x{}".format(*grid),
    "command": shlex.join,
    "command_without_output": shlex.join,
    "program": shlex.join,
    "faults": " ".join,
    "flips": " ".join,
    "meters": lambda meters: ",".join(meters) or "none",
    "notes": "; ".join,
    "launcher_options": shlex.join,
    "ranks_by_host": lambda counts: ",".join(f"{host}:{n}" for host, n in counts.items()),
    "parameters": json.dumps,
}


def job_of_run(run: RunFile, path: Path) -> Row:
    """Return a run as one row of the job table.

    `run` must have been read with the `JOB_TABLES`. If a setting was left for the run to choose,
    the row has the value that it chose.
    """
    row: Row = {"source": "run", "job_id": storable(path.stem), "name": storable(path.name)}
    for record in (run.result, run.configuration, run.provenance):
        for name, value in asdict(record).items():
            if row.get(name) is None:
                row[name] = _as_text(name, value) if isinstance(value, tuple | dict) else value
    row |= {name: None for name in FIELDS if name not in row}  # Every kind has the same columns.
    del row["component_joules"], row["seconds"]
    row["fault_schedule"], row["faults"] = row["faults"], row["faults_injected"]
    row["processors"] = row["ranks"]
    is_oversubscribed = any(note.startswith(TOO_FEW_CORES) for note in run.result.notes)
    row["flags"] = OVERSUBSCRIBED if is_oversubscribed else None
    if "binding" in (ranks := run.tables["ranks"]):
        row["binding"] = " ".join(ranks["binding"][ranks["rank"].argsort()])
        for key in ("mean_memory_bytes", "peak_memory_bytes"):
            row[key] = None if np.isnan(total := float(ranks[key].sum())) else total
    for name, value in getattr(run.configuration, "parameters", {}).items():
        row[PARAMETER_PREFIX + name.replace("/", "_")] = (
            value  # HDF5 would take a slash for a group.
        )
    return row | time_and_energy(run) | (_protection_costs(run) if run.kind == "solve" else {})


def time_and_energy(run: RunFile) -> Row:
    """Return a run's columns for time and energy, with its hosts, dates, limits and climate.

    `run` must have been read with its table of phases.
    """
    result, origin, hosts = run.result, run.provenance.clock_origin, run.provenance.hosts
    names = *Energy.__struct_fields__, *PowerLimits.__struct_fields__, *CLIMATE_FIELDS
    row = {name: getattr(result, name) for name in names}
    row |= {f"{part}_energy_joules": joules for part, joules in row.pop("component_joules").items()}
    row |= {"runtime_seconds": result.seconds, "clock_origin": origin, "user": run.provenance.user}
    row |= {"hosts": ",".join(hosts) or None, "nodes": len(hosts) or None}
    if result.seconds is not None and origin:
        # The clock starts before idle power is measured, but the job starts with its first phase.
        first_phase_seconds = float(min(run.tables["phases"].get("start_seconds", ()), default=0))
        start = datetime.fromisoformat(origin).timestamp() + first_phase_seconds
        row |= {START: start, END: start + result.seconds}
    return row


def _protection_costs(run: RunFile) -> Row:
    """Return the time that a run's solve spent on encoding, checkpoints, recovery and redone work.

    These times are parts of `solve_seconds`. The row also has the duration of the first checkpoint,
    and the numbers of recoveries and redone steps. Each value is the median over the run's
    repetitions. The row is empty if the run has no solve time or no phases.
    """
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
    """Add up one repetition's time in encoding, checkpoints, recovery and redone work.

    The row also has the duration of the first checkpoint, and the numbers of recoveries and redone
    steps. A checkpoint that a fault cut short counts as redone work. A value that is unknown is
    None.
    """
    seconds = defaultdict(list)
    for row, following in pairwise(phases):
        # A checkpoint that a fault cut short counts towards that fault's redone work.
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
    return (_FORMATTERS[name](value) if name in _FORMATTERS else ",".join(map(str, value))) or None


def node_frame(rows: Sequence[Row]) -> pl.DataFrame:
    """Build the table of nodes from its rows, with all its columns and with null for NaN."""
    return pl.from_dicts(rows, _NODE_SCHEMA).fill_nan(None)


def nodes_of_run(run: RunFile) -> dict[str, Row]:
    """Return a row with the work and energy of each node of a run, keyed by the node's name.

    `run` must have been read with the `NODE_TABLES`.
    """
    nodes: dict[str, Row] = {name: {"node": name} for name in run.provenance.hosts}
    for name, row in nodes.items():
        row |= _node_work(run, _rows_on(name, run.tables["ranks"])) | _node_energy(run, name)
    return nodes


def _rows_on(node: str, table: Table) -> Table:
    """Return the rows of a table that belong to one node, or {} if there are none."""
    is_there = table["node"] == node if "node" in table else np.zeros(0, bool)
    return {name: values[is_there] for name, values in table.items()} if is_there.any() else {}


def _node_work(run: RunFile, ranks: Table) -> Row:
    """Return a node's rank counts, CPU time and mean computing time, from the rows of its ranks.

    `cpu_seconds` is the sum over the ranks. `computing_seconds` is the mean over the compute ranks
    of their time outside MPI. For a solve it covers only the solving phases, of all repetitions
    together. It is left out if the run has no parallel efficiency.
    """
    if "role" not in ranks:
        return {}
    computing = ranks["rank"][~np.isin(ranks["role"], ("spare", "standby"))]
    row: Row = {"ranks": int(np.sum(ranks["role"] != "standby")), "compute_ranks": len(computing)}
    row["cpu_seconds"] = float(ranks["cpu_seconds"].sum())
    # A run has no efficiency if part of some rank's time was not recorded.
    if len(computing) and getattr(run.result, "parallel_efficiency", None):
        phases = run.tables["rank_phases"]
        is_own = np.isin(phases["rank"], computing) & _is_solving(run, phases)
        row["computing_seconds"] = float(phases["useful_seconds"][is_own].sum()) / len(computing)
    return row


def _node_energy(run: RunFile, node: str) -> Row:
    """Return a node's energy and mean power, and the energy that it used for one solve.

    The energy of one solve is the mean over the repetitions. The row is empty if the node has no
    recorded energy, and the mean power is None unless the energy is measured and complete.
    """
    if not (energy := _rows_on(node, run.tables["energy"])):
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
    """Return a mask of the table's rows in solving phases, or of all if the run is no solve."""
    return np.isin(
        table["phase"], run.solve.solving_phases if run.kind == "solve" else table["phase"]
    )
