"""Datasets whose jobs are made up, so that the truth about them is known."""

from itertools import product
from pathlib import Path

from solvemeter.analysis.jobs.dataset import Dataset, save_dataset
from solvemeter.analysis.jobs.from_run import node_frame
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.report.chapters import Request, build_chapters

JOB = {"source": "campaign", "status": "passed", "solver": "lu", "precision": "double"}
JOB |= {"size": 1000, "compute_ranks": 1, "ranks": 1, "nodes": 1, "tolerance": 0, "faults": 0}
JOB |= {"energy_measured": True, "energy_scope": "node"}


def sweep(figures, repetitions=1, **axes):
    """`figures` gives what was measured of a job. A number stands for its time, at 100 W."""
    rows = []
    for _, *values in product(range(repetitions), *axes.values()):
        job = JOB | dict(zip(axes, values, strict=True))
        measured = figures(job)
        job |= measured if isinstance(measured, dict) else {"solve_seconds": measured}
        seconds = job["solve_seconds"]
        whole = {"runtime_seconds": seconds + 3, "energy_joules": 100.0 * (seconds + 3)}
        rows.append(whole | {"solve_energy_joules": 100.0 * seconds} | job)
    return rows


def dataset(rows, name="jobs.h5", nodes=()):
    tables = {"jobs": job_frame(rows)} | ({"nodes": node_frame(nodes)} if nodes else {})
    save_dataset(Path(name), Dataset("campaign", "UTC", tables))
    return Path(name)


def blocks_of(chapter):
    return {block.title: block for block in chapter.blocks}


def reported(path, **request):
    """The blocks of the first chapter."""
    return blocks_of(build_chapters([Path(path)], Request(**request))[0])
