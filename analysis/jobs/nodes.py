"""What each node of a job did. docs/formats.md describes the table."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from solvemeter.analysis.jobs.schema import Row
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.result import SOLVING_PHASES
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
