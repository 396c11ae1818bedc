"""What one job's files say: the program's results, with the whole job's time and energy."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from solvemeter.analysis.jobs.from_run import JOB_TABLES, job_of_run, time_and_energy
from solvemeter.analysis.jobs.nodes import NODE_TABLES, OF_THE_WHOLE_JOB, nodes_of_run
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.campaign.attempt import RESULT, SAMPLES, SESSION
from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.saving import recover
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.output import spools_of
from solvemeter.harness.storage.run_file import RunFile, read_run

_TABLES = (*JOB_TABLES, *NODE_TABLES, "sensors", "samples")


@dataclass
class JobFiles:
    """A row of the job table, one for each node, and its long tables. Any may be empty."""

    row: Row = field(default_factory=dict)
    nodes: list[Row] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def read_job_files(folder: Path | None) -> JobFiles:
    if folder is None:
        return JobFiles()
    files, nodes = JobFiles(), {}

    def read(name: str) -> RunFile | None:
        try:
            return read_run(folder / name, _TABLES) if (folder / name).exists() else None
        except HarnessError as error:
            files.problems.append(str(error))
            return None

    for name in (RESULT, SESSION, SAMPLES):
        if spools_of(folder / name):
            try:
                recover(folder / name, has_ended=True).require_in_place()
            except (HarnessError, OSError) as error:
                files.problems.append(str(error))
    run, sampled = read(RESULT), read(SAMPLES)
    if run and run.kind in ("command", "traced"):  # The user's own, which may have a Session.
        run, sampled = read(SESSION) or run, run
    if run:
        files.row, nodes = job_of_run(run, folder), nodes_of_run(run)
        files.tables = {"phases": run.tables["phases"], "faults": _faults_of(run)}
    if sampled and sampled is not run:
        _cover_whole_job(files.row, run, sampled)
        _cover_whole_job_on(nodes, sampled)
    if whole_job := sampled or run:
        files.tables |= {name: whole_job.tables[name] for name in ("sensors", "samples")}
    files.nodes = list(nodes.values())
    return files


def _cover_whole_job(row: Row, run: RunFile | None, sampled: RunFile) -> None:
    # The run's own components cover less time than the samplers' total.
    for part in run.result.component_joules if run else ():
        del row[f"{part}_energy_joules"]
    whole_job = time_and_energy(sampled)
    if joules := _estimate_from_ranks(row, sampled):
        whole_job["energy_joules"] = joules
    if sampled.result.energy_complete is False:
        row["notes"] = "; ".join(filter(None, [row.get("notes"), *sampled.result.notes]))
    elif run and run.result.energy_complete is False:  # The flag speaks for the whole job's here.
        row["solve_energy_joules"] = None
    if whole_job["node_shared"] is None:
        del whole_job["node_shared"]
    row |= whole_job


def _cover_whole_job_on(nodes: dict[str, Row], sampled: RunFile) -> None:
    for name, whole_job in nodes_of_run(sampled).items():
        node = nodes.setdefault(name, whole_job)
        node |= {column: whole_job.get(column) for column in OF_THE_WHOLE_JOB}
        if not node["energy_measured"] and (joules := _estimate_from_ranks(node, sampled)):
            node["energy_joules"] = joules


def _estimate_from_ranks(row: Row, sampled: RunFile) -> float | None:
    """The ranks know their CPU time even where the launcher hides it from the samplers."""
    return (sampled.result.estimate_watts_per_core or 0) * (row.get("cpu_seconds") or 0) or None


def _faults_of(run: RunFile) -> Table:
    """A campaign may have jobs from before there were catch-ups."""
    faults = run.tables["faults"]
    return faults and {"during_catch_up": np.zeros(len(faults["step"]), bool)} | faults
