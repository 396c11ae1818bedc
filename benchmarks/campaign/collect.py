"""Collecting the result files of a campaign's jobs into one dataset."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.dataset import Dataset, creating_dataset
from solvemeter.analysis.jobs.from_run import (
    JOB_TABLES,
    NODE_TABLES,
    WHOLE_JOB_COLUMNS,
    job_of_run,
    node_frame,
    nodes_of_run,
    time_and_energy,
)
from solvemeter.analysis.jobs.schema import FILE_LOST, Row, job_frame, with_columns_present
from solvemeter.analysis.jobs.zones import choose_zone
from solvemeter.analysis.traces.identity import identify
from solvemeter.analysis.traces.scaling_figures import measure_run
from solvemeter.analysis.traces.span import EVERYTHING
from solvemeter.analysis.traces.studies import TRACES_TABLE, why_unusable
from solvemeter.benchmarks.campaign.attempt import RESULT, SAMPLES, SESSION, Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.results import store_missing_settings
from solvemeter.benchmarks.campaign.schedulers.base import Refused
from solvemeter.errors import INPUT_ERRORS, HarnessError
from solvemeter.harness.assembly.saving import recover
from solvemeter.harness.machine import usable_cores
from solvemeter.harness.meters.limits import matches_requested_limit
from solvemeter.harness.records.configuration import PowerLimits
from solvemeter.harness.records.result import NOT_ENDED, SUCCEEDED
from solvemeter.harness.storage.hdf5 import NewFile, Table, TableWriter
from solvemeter.harness.storage.output import spools_of
from solvemeter.harness.storage.run_file import RunFile, read_run

#: The dataset's tables that repeat some columns of the job table, with those columns.
_SUBTABLES = {
    "job_data": "job_id submit_unix_seconds start_unix_seconds end_unix_seconds hosts binding",
    "results": """status exit_code error residual backward_error row_backward_error relative_error
        solve_seconds gflops faults_recovered cpu_seconds mean_memory_bytes peak_memory_bytes
        runtime_seconds turnaround_seconds""",
}
_MAX_READERS = 4
_BATCH_FILES = 200
_BATCH_SAMPLES = 10**6
_TABLES = (*JOB_TABLES, *NODE_TABLES, "flips", "sensors", "samples")


@dataclass
class _JobFiles:
    """The data that was read from the files of one job. Any part may be empty.

    `row` is the job's row of the job table, and `nodes` has a row for each node. `tables` has the
    phases, faults, flips, sensors and samples. `problems` has a message for each file that could
    not be read or recovered. `trace` is what a scaling study needs of a traced job.
    """

    row: Row = field(default_factory=dict)
    nodes: list[Row] = field(default_factory=list)
    tables: dict[str, Table] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    trace: Row = field(default_factory=dict)


def collect(campaign: Campaign, output: Path) -> None:
    """Write a dataset of all of a campaign's jobs, including those that failed or have not run.

    This queries the scheduler, and recovers the result files of killed jobs in their directories.
    Raises `HarnessError` if no job has been submitted.
    """
    settings, attempts = campaign.settings, campaign.journal.attempts
    if not attempts:
        raise HarnessError(
            f"{settings.path} has no submitted job yet; run: solvemeter campaign submit"
        )
    dataset = Dataset(f"campaign {settings.name}", choose_zone())
    try:
        campaign.refresh(record=False)
    except (Refused, *INPUT_ERRORS) as error:
        dataset.notes.append(f"jobs last seen in the queue may have ended since: {error}")
    row_of_job = {job.name: row for row, job in enumerate(campaign.jobs)}
    if dropped := len(attempts.keys() - row_of_job.keys()):
        dataset.notes.append(f"jobs that are no longer in the sweep, left out: {dropped:,}")

    store_missing_settings(campaign)
    site, statuses = settings.site, [campaign.status_of(job) for job in campaign.jobs]
    facts = {"queue": site.queue, "account": site.account, "requested_seconds": site.wall_time}
    folders = [
        None if status in NOT_ENDED else attempts[job.name].folder
        for job, status in zip(campaign.jobs, statuses, strict=True)
    ]
    readers = min(usable_cores(), _MAX_READERS, 1 + len(folders) // _BATCH_FILES)
    with creating_dataset(output, dataset) as file, get_context("spawn").Pool(readers) as pool:
        streams, rows, nodes = _TableStreams(file), list[Row](), list[Row]()
        unread, traces = list[str](), list[Row]()
        contents = pool.imap(read_job_files, folders, chunksize=10)
        for job, status, files in zip(campaign.jobs, statuses, contents, strict=True):
            row = files.row
            unread += files.problems
            if status in SUCCEEDED and (files.problems or "status" not in row):
                row["flags"] = FILE_LOST
                unread += [] if files.problems else [f"the job {job.name} has no result file"]
            streams.add(len(rows), files.tables)
            file.sink.raise_if_failed()
            nodes += ({"job": len(rows)} | node for node in files.nodes)
            if files.trace and status in SUCCEEDED:
                traces.append({"job": len(rows)} | files.trace)
            if status != "planned":
                row |= _submission_facts(attempts[job.name], row_of_job)
            row |= {"source": "campaign", "status": status, **facts}
            # A setting that the campaign left open, such as the block size, keeps the run's value.
            asked = {key: value for key, value in job.specification.items() if value is not None}
            # A node may not have applied its limits, so the values that were read back are kept.
            limits = {key: row[key] for key in PowerLimits.__struct_fields__ if key in row}
            rows.append(row | asked | limits)
        streams.flush()
        if unread:
            dataset.notes.append(f"files whose results are missing: {len(unread):,}; {unread[0]}")
        dataset.tables = _tables(job_frame(rows), campaign, dataset.notes)
        dataset.tables["nodes"] = node_frame(nodes)
        if traces:
            dataset.tables[TRACES_TABLE] = pl.from_dicts(traces, infer_schema_length=None)
        dataset.notes += _notes_on_limits(rows, campaign)


def read_job_files(folder: Path | None) -> _JobFiles:
    """Read the results in an attempt's directory, recovering them first if the job was killed.

    If the program and the job around it were recorded in separate files, the results come from the
    program's file, and the time and energy from the whole job's. With None, return an empty record.
    A file that cannot be read raises no error, and is reported in the record's `problems`.
    """
    if folder is None:
        return _JobFiles()
    files, nodes = _JobFiles(), {}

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
    if run and run.kind == "traced" and not why_unusable(run):
        try:
            own = identify(folder / RESULT, run)
            files.trace = asdict(own) | measure_run(folder / RESULT, own, EVERYTHING)
        except HarnessError as error:
            files.problems.append(str(error))
    if run and run.kind in ("command", "traced"):  # The user's command may have a Session.
        run, sampled = read(SESSION) or run, run
    if run:
        files.row, nodes = job_of_run(run, folder), nodes_of_run(run)
        files.tables = {"phases": run.tables["phases"], "faults": _faults_of(run)}
        files.tables["flips"] = run.tables["flips"]
    if sampled and sampled is not run:
        _use_whole_job_totals(files.row, run, sampled)
        _use_whole_job_node_totals(nodes, sampled)
    if whole_job := sampled or run:
        files.tables |= {name: whole_job.tables[name] for name in ("sensors", "samples")}
    files.nodes = list(nodes.values())
    return files


def _use_whole_job_totals(row: Row, run: RunFile | None, sampled: RunFile) -> None:
    """Overwrite the time and energy in a job's row with the values for the whole job.

    `run` is the program's own file, and `sampled` is the file that covers the whole job. An
    estimated energy is recomputed from the row's CPU time. The program's energy by component is
    removed, and so is its solve energy if the program's energy is incomplete but the job's is not.
    """
    # The program's energy by component covers less time than the whole job's total.
    for part in run.result.component_joules if run else ():
        del row[f"{part}_energy_joules"]
    whole_job = time_and_energy(sampled)
    if joules := _estimate_from_ranks(row, sampled):
        whole_job["energy_joules"] = joules
    if sampled.result.energy_complete is False:
        row["notes"] = "; ".join(filter(None, [row.get("notes"), *sampled.result.notes]))
    elif run and run.result.energy_complete is False:
        # The row's `energy_complete` describes the whole job, so it cannot mark this as partial.
        row["solve_energy_joules"] = None
    if whole_job["node_shared"] is None:
        del whole_job["node_shared"]
    row |= whole_job


def _use_whole_job_node_totals(nodes: dict[str, Row], sampled: RunFile) -> None:
    """Overwrite the energy and power in each node's row with the values for the whole job.

    A node that only `sampled` has is added. An energy that was not measured is estimated from the
    row's CPU time.
    """
    for name, whole_job in nodes_of_run(sampled).items():
        node = nodes.setdefault(name, whole_job)
        node |= {column: whole_job.get(column) for column in WHOLE_JOB_COLUMNS}
        if not node["energy_measured"] and (joules := _estimate_from_ranks(node, sampled)):
            node["energy_joules"] = joules


def _estimate_from_ranks(row: Row, sampled: RunFile) -> float | None:
    """Estimate the joules of a job or node from its row's CPU time and `sampled`'s watts per core.

    Return None if either is missing or zero. The ranks know their CPU time even where the launcher
    hides it from the node's sampler.
    """
    return (sampled.result.estimate_watts_per_core or 0) * (row.get("cpu_seconds") or 0) or None


def _faults_of(run: RunFile) -> Table:
    """Return a run's table of faults, with the columns that an older file lacks left empty."""
    if not (faults := run.tables["faults"]):
        return faults
    count = len(faults["step"])
    return {"during_catch_up": np.zeros(count, bool), "operation": np.full(count, "")} | faults


def _notes_on_limits(rows: list[Row], campaign: Campaign) -> Iterator[str]:
    """Yield notes that count the jobs whose CPU frequency or power cap was not as requested.

    `rows` has the values that were read back, in the order of the campaign's jobs. A job that has
    no such value is counted too.
    """
    for name in PowerLimits.__struct_fields__:
        asked = (job.specification[name] for job in campaign.jobs)
        pairs = [(row.get(name) or 0, a) for row, a in zip(rows, asked, strict=True) if a]
        if missed := sum(not matches_requested_limit(*pair) for pair in pairs):
            yield f"jobs whose {name} was read back different from the request: {missed:,}"


def _submission_facts(attempt: Attempt, row_of_job: dict[str, int]) -> Row:
    """Return an attempt's job id, submission time, predecessor and exit code as job columns.

    The predecessor is given as its row number in the job table, or None.
    """
    return {
        "job_id": attempt.scheduler_id,
        "submit_unix_seconds": attempt.submit_unix_seconds,
        "preceding_row": row_of_job.get(attempt.preceding_job or ""),
        "exit_code": attempt.exit_code(),
    }


def _tables(jobs: pl.DataFrame, campaign: Campaign, notes: list[str]) -> dict[str, pl.DataFrame]:
    """Return the job table and the tables derived from it, appending any caveats to `notes`.

    The job table gains the waiting times, and the energy that the scheduler reports.
    """
    ended = [attempt for attempt in campaign.journal.attempts.values() if attempt.scheduler_id]
    try:
        scheduler_joules = campaign.scheduler.energy_joules(ended)
    except (Refused, *INPUT_ERRORS) as error:
        scheduler_joules = {}
        notes.append(f"the scheduler reported no energy: {error}")
    specifications = job_frame([job.specification for job in campaign.jobs])
    subtables = {name: ["name", *columns.split()] for name, columns in _SUBTABLES.items()}
    jobs = with_columns_present(
        jobs,
        *specifications.columns,
        *chain(*subtables.values()),
        "energy_joules",
        "energy_measured",
    )
    has_ended = ~pl.col("status").is_in(NOT_ENDED)
    jobs = jobs.with_columns(
        wait_seconds=pl.col("start_unix_seconds") - pl.col("submit_unix_seconds"),
        turnaround_seconds=pl.col("end_unix_seconds") - pl.col("submit_unix_seconds"),
        processors="ranks",
        scheduler_energy_joules=pl.when(has_ended).then(
            pl.col("job_id").replace_strict(scheduler_joules, default=None, return_dtype=pl.Float64)
        ),
    )
    if estimated := jobs.filter(~pl.col("energy_measured"))["energy_joules"].count():
        notes.append(f"jobs whose energy is an estimate from CPU time: {estimated:,}")
    jobs = jobs.select(*dict.fromkeys([*specifications.columns, *jobs.columns]))
    tables = {"jobs": jobs, "specifications": specifications}
    return tables | {name: jobs.select(columns) for name, columns in subtables.items()}


class _TableStreams:
    """A writer that appends the jobs' phases, faults, flips and samples to a dataset in batches.

    The added column `job` is the number of the job's row in the job table. A sample belongs to its
    job through its sensor.
    """

    def __init__(self, file: NewFile) -> None:
        names = ("phases", "faults", "flips", "sensors", "samples")
        self._writers = {name: TableWriter(file, name) for name in names}
        self._waiting: dict[str, list[Table]] = {name: [] for name in self._writers}
        self._sensor_count = self._waiting_samples = 0

    def add(self, job_row: int, tables: dict[str, Table]) -> None:
        for name in ("phases", "faults", "flips", "sensors"):
            if table := tables.get(name):
                jobs = np.full(len(next(iter(table.values()))), job_row)
                self._waiting[name].append({"job": jobs} | table)
        if samples := tables.get("samples"):
            samples["sensor"] += self._sensor_count
            self._waiting["samples"].append(samples)
            self._sensor_count += len(tables["sensors"]["name"])
            self._waiting_samples += len(samples["sensor"])
        if len(self._waiting["samples"]) >= _BATCH_FILES or self._waiting_samples >= _BATCH_SAMPLES:
            self.flush()

    def flush(self) -> None:
        for name, tables in self._waiting.items():
            if tables:
                joined = {key: np.concatenate([t[key] for t in tables]) for key in tables[0]}
                self._writers[name].append(joined)
            tables.clear()
        self._waiting_samples = 0
