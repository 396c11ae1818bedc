"""What one job's files say: the solver's results, with the whole job's time and energy."""

from contextlib import suppress
from pathlib import Path

from solvemeter.analysis.jobs.from_run import job_of_run, time_and_energy
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.campaign.attempt import RESULT, SAMPLES
from solvemeter.errors import HarnessError
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import RunFile, read_run


def read_job_files(folder: Path | None) -> tuple[Row, dict[str, Table]]:
    """A row of the job table, and the tables of sensors and samples. Either may be empty."""
    if folder is None:
        return {}, {}
    run, nodes = _read(folder / RESULT, "ranks"), _read(folder / SAMPLES, "sensors", "samples")
    row = job_of_run(run, folder) if run else {}
    if nodes is None:
        return row, {}
    # The run's own components cover less time than the samplers' total.
    for part in run.result.component_joules if run else ():
        del row[f"{part}_energy_joules"]
    whole_job, watts_per_core = time_and_energy(nodes), nodes.result.estimate_watts_per_core
    # The ranks know their CPU time even where the launcher hides it from the samplers.
    if watts_per_core and row.get("cpu_seconds"):
        whole_job["energy_joules"] = row["cpu_seconds"] * watts_per_core
    if nodes.result.energy_complete is False:
        row["notes"] = "; ".join(filter(None, [row.get("notes"), *nodes.result.notes]))
    elif run and run.result.energy_complete is False:  # The flag speaks for the whole job's here.
        row["solve_energy_joules"] = None
    if whole_job["node_shared"] is None:
        del whole_job["node_shared"]
    return row | whole_job, nodes.tables


def _read(path: Path, *tables: str) -> RunFile | None:
    with suppress(HarnessError):
        return read_run(path, tables)
    return None
