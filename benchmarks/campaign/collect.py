"""One dataset from a campaign's folders."""

from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import polars as pl

from solvemeter.analysis.formats.times import choose_zone
from solvemeter.analysis.jobs.dataset import Dataset, creating_dataset
from solvemeter.analysis.jobs.from_run import job_of_run, time_and_energy
from solvemeter.analysis.jobs.schema import NOT_ENDED, Row, job_frame, with_columns_present
from solvemeter.analysis.run_file import RunFile, read_run
from solvemeter.benchmarks.campaign.attempt import RESULT, SAMPLES, Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers.base import Refused
from solvemeter.benchmarks.errors import INPUT_ERRORS
from solvemeter.harness.errors import HarnessError
from solvemeter.harness.storage.hdf5 import Table, TableWriter

_BLOCKS = {
    "job_data": "job_id submit_unix_seconds start_unix_seconds end_unix_seconds hosts binding",
    "results": """status exit_code error residual relative_error solve_seconds gflops
        faults_recovered cpu_seconds mean_memory_bytes peak_memory_bytes runtime_seconds
        turnaround_seconds""",
}
_BATCH_FILES = 200
_BATCH_SAMPLES = 10**6


def collect(campaign: Campaign, output: Path) -> None:
    settings, attempts = campaign.settings, campaign.journal.attempts
    if not attempts:
        raise HarnessError(f"{settings.path} has no job yet; run: solvemeter campaign submit")
    dataset = Dataset(f"campaign {settings.name}", choose_zone())
    try:
        campaign.refresh(record=False)
    except (Refused, *INPUT_ERRORS) as error:
        dataset.notes.append(f"jobs last seen in the queue may have ended since: {error}")
    row_of_job = {job.name: row for row, job in enumerate(campaign.jobs)}
    if dropped := len(attempts.keys() - row_of_job.keys()):
        dataset.notes.append(f"jobs that are no longer in the sweep, left out: {dropped:,}")

    with creating_dataset(output, dataset) as file:
        samples, rows = _Samples(file), list[Row]()
        for job in campaign.jobs:
            row, attempt = {"status": campaign.status_of(job)}, attempts.get(job.name)
            if attempt and row["status"] != "planned":
                found = {} if row["status"] in NOT_ENDED else _findings(attempt, samples, len(rows))
                row = found | _history(attempt, row_of_job) | row
            facts = {
                "source": "campaign",
                "queue": settings.site.queue,
                "account": settings.site.account,
            }
            rows.append(
                job.specification()
                | row
                | job.specification()
                | facts
                | {"requested_seconds": settings.site.wall_time}
            )
        samples.flush()
        dataset.tables = _tables(job_frame(rows), campaign, dataset.notes)


def _history(attempt: Attempt, row_of_job: dict[str, int]) -> Row:
    return {
        "job_id": attempt.scheduler_id,
        "submit_unix_seconds": attempt.submit_unix_seconds,
        "preceding_row": row_of_job.get(attempt.preceding_job or ""),
        "exit_code": attempt.exit_code(),
    }


def _findings(attempt: Attempt, samples: "_Samples", job_row: int) -> Row:
    """The solver's results, with the time and energy of the whole job from the nodes' samplers."""
    run, nodes = (
        _read(attempt.folder / RESULT, "ranks"),
        _read(attempt.folder / SAMPLES, "sensors", "samples"),
    )
    row = job_of_run(run, attempt.folder) if run else {}
    if nodes:
        samples.add(job_row, nodes)
        whole_job = time_and_energy(nodes)
        if not whole_job["energy_measured"] and row.get("cpu_seconds"):
            # The ranks know their CPU time even where the launcher hides it from the samplers.
            whole_job["energy_joules"] = (
                row["cpu_seconds"] * nodes.result["estimate_watts_per_core"]
            )
        if whole_job["node_shared"] is None:
            del whole_job["node_shared"]
        of_run = {
            key: value
            for key, value in row.items()
            if not key.endswith("_energy_joules") or key.startswith("solve")
        }
        row = (
            of_run
            | whole_job
            | {"hosts": ",".join(nodes.provenance["hosts"]), "user": nodes.provenance["user"]}
        )
    return row


def _read(path: Path, *tables: str) -> RunFile | None:
    with suppress(HarnessError):
        return read_run(path, tables)
    return None


def _tables(jobs: pl.DataFrame, campaign: Campaign, notes: list[str]) -> dict[str, pl.DataFrame]:
    ended = [attempt for attempt in campaign.journal.attempts.values() if attempt.scheduler_id]
    try:
        scheduler_joules = campaign.scheduler.energy_joules(ended)
    except (Refused, *INPUT_ERRORS) as error:
        scheduler_joules = {}
        notes.append(f"the scheduler gave no energy figures: {error}")
    blocks = {"specifications": list(campaign.jobs[0].specification())}
    blocks |= {name: ["name", *columns.split()] for name, columns in _BLOCKS.items()}
    jobs = with_columns_present(
        jobs, *blocks["job_data"], *blocks["results"], "energy_joules", "energy_measured"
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
    return {"jobs": jobs} | {name: jobs.select(columns) for name, columns in blocks.items()}


class _Samples:
    """Streams each job's samples into the dataset. `job` is its row in the job table."""

    def __init__(self, file: h5py.File) -> None:
        self._writers = {name: TableWriter(file, name) for name in ("sensors", "samples")}
        self._waiting: dict[str, list[Table]] = {name: [] for name in self._writers}
        self._sensor_count = self._waiting_samples = 0

    def add(self, job_row: int, nodes: RunFile) -> None:
        sensors, samples = nodes.tables["sensors"], nodes.tables["samples"]
        if not samples:
            return
        self._waiting["sensors"].append({"job": np.full(len(sensors["name"]), job_row)} | sensors)
        self._waiting["samples"].append(
            samples | {"sensor": samples["sensor"] + self._sensor_count}
        )
        self._sensor_count += len(sensors["name"])
        self._waiting_samples += len(samples["sensor"])
        if len(self._waiting["samples"]) >= _BATCH_FILES or self._waiting_samples >= _BATCH_SAMPLES:
            self.flush()

    def flush(self) -> None:
        for name, tables in self._waiting.items():
            if tables:
                self._writers[name].append(
                    {key: np.concatenate([t[key] for t in tables]) for key in tables[0]}
                )
            tables.clear()
        self._waiting_samples = 0
