"""A run's file as one row of the job table."""

from datetime import datetime
from pathlib import Path

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.run_file import RunFile

_OF_THE_RESULT = """status error exit_code solver size precision block tolerance ranks compute_ranks
    spare_ranks faults_recovered residual relative_error solve_seconds gflops cpu_seconds
    solve_energy_joules"""
_OF_THE_METERS = """energy_joules energy_source energy_measured mean_power_watts peak_power_watts
    node_shared"""

#: All that these functions read. Reading no more makes a campaign's thousands of files quick.
TIME_AND_ENERGY_NAMES = frozenset(f"{_OF_THE_METERS} seconds clock_origin hosts user".split())
JOB_NAMES = TIME_AND_ENERGY_NAMES.union(
    _OF_THE_RESULT.split(),
    ("condition", "checkpoint_every", "faults_injected"),
    ("rank", "binding", "mean_memory_bytes", "peak_memory_bytes"),
)


def job_of_run(run: RunFile, path: Path) -> Row:
    """`run` needs its table of ranks."""
    ranks, hosts = run.tables["ranks"], run.provenance["hosts"]
    row = {
        "source": "run",
        "job_id": path.stem,
        "name": path.name,
        "user": run.provenance.get("user"),
    }
    row |= {key: run.result.get(key) for key in _OF_THE_RESULT.split()}
    row |= {key: run.configuration.get(key) for key in ("condition", "checkpoint_every")}
    row |= {"faults": run.result.get("faults_injected"), "processors": run.result.get("ranks")}
    row |= {"nodes": len(hosts) or None, "hosts": ",".join(hosts) or None}
    if "binding" in ranks:
        row["binding"] = " ".join(ranks["binding"][ranks["rank"].argsort()])
        row |= {key: float(ranks[key].sum()) for key in ("mean_memory_bytes", "peak_memory_bytes")}
    return row | time_and_energy(run)


def time_and_energy(run: RunFile) -> Row:
    row = {key: run.result.get(key) for key in _OF_THE_METERS.split()}
    row |= {
        f"{part}_energy_joules": j for part, j in run.result.get("component_joules", {}).items()
    }
    row["runtime_seconds"] = seconds = run.result["seconds"]
    if seconds is not None and "clock_origin" in run.provenance:
        start = datetime.fromisoformat(run.provenance["clock_origin"]).timestamp()
        row |= {"start_unix_seconds": start, "end_unix_seconds": start + seconds}
    return row
