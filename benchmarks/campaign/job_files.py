"""What one job's files say: the solver's results, with the whole job's time and energy."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from solvemeter.analysis.jobs import from_run
from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.run_file import RunFile, read_run
from solvemeter.benchmarks.campaign.attempt import RESULT, SAMPLES
from solvemeter.harness.errors import HarnessError
from solvemeter.harness.storage.hdf5 import Table

_OF_THE_NODES = from_run.TIME_AND_ENERGY_NAMES.union(
    ("node", "meter", "name", "quantity", "unit", "component", "update_seconds", "wrap_joules"),
    ("sensor", "time_seconds", "value", "estimate_watts_per_core"),
)


def read_job_files(folder: Path | None) -> tuple[Row, dict[str, Table]]:
    """A row of the job table, and the tables of sensors and samples. Either may be empty."""
    if folder is None:
        return {}, {}
    run = _read(folder / RESULT, ["ranks"], from_run.JOB_NAMES)
    nodes = _read(folder / SAMPLES, ["sensors", "samples"], _OF_THE_NODES)
    row = from_run.job_of_run(run, folder) if run else {}
    if nodes is None:
        return row, {}
    # The run's own components cover less time than the samplers' total.
    for part in run.result["component_joules"] if run else ():
        del row[f"{part}_energy_joules"]
    return row | _whole_job(nodes, row), nodes.tables


def _whole_job(nodes: RunFile, of_run: Row) -> Row:
    row = from_run.time_and_energy(nodes)
    row |= {"hosts": ",".join(nodes.provenance["hosts"]), "user": nodes.provenance["user"]}
    # The ranks know their CPU time even where the launcher hides it from the samplers.
    if not row["energy_measured"] and of_run.get("cpu_seconds"):
        row["energy_joules"] = of_run["cpu_seconds"] * nodes.result["estimate_watts_per_core"]
    if row["node_shared"] is None:
        row["node_shared"] = of_run.get("node_shared")
    return row


def _read(path: Path, tables: list[str], only: Collection[str]) -> RunFile | None:
    with suppress(HarnessError):
        return read_run(path, tables, only)
    return None
