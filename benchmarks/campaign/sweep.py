"""The jobs of a campaign: every combination of its dimensions, less the exclusions."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

from solvemeter.benchmarks.campaign.settings import Axes, Settings
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.errors import INPUT_ERRORS, InputError
from solvemeter.harness.storage.configuration import DIMENSIONS, JobSettings, Policy, RunConfig
from solvemeter.solvers.distribution.plan import choose_grid
from solvemeter.solvers.methods import METHODS

MOST_COMBINATIONS = 100_000
# The dimensions of the first release, in their order of sweeping: repetitions are outermost, so
# that a drift of the machine does not fall on one setting. Job names rest on this list.
_ALWAYS_IN_NAMES = (
    *("repetition", "size", "compute_ranks", "nodes", "precision", "placement", "condition"),
    *("block", "tolerance", "faults", "checkpoint_every", "solver", "kernel"),
)
_OF_A_KERNEL = {"kernel", "size", "compute_ranks", "nodes", "placement"}
_OF_THE_RUN = [name for name in DIMENSIONS if name not in JobSettings.__struct_fields__]


@dataclass(frozen=True)
class Job:
    """`specification` is its row in the job table. With a `kernel`, it runs no solver."""

    name: str
    specification: dict[str, Any]
    run: RunConfig
    kernel: str | None
    ranks: int
    nodes: int
    placement: Policy


def plan_jobs(settings: Settings) -> list[Job]:
    given, path = settings.dimensions, settings.path
    if "kernel" in given and (extra := given.keys() - _OF_A_KERNEL):
        raise InputError(f"{path}: dimensions.{min(extra)} does not apply to a kernel")
    combinations = settings.repetitions * math.prod(map(len, given.values()))
    if combinations > MOST_COMBINATIONS:
        raise InputError(
            f"{path} sweeps {combinations:,} combinations, and the limit is "
            f"{MOST_COMBINATIONS:,} jobs; split it into several campaigns"
        )
    axes: Axes = {name: [] for name in _ALWAYS_IN_NAMES}
    axes |= {name: [declared.default] for name, declared in DIMENSIONS.items()}
    axes |= {"compute_ranks": [settings.site.cores_per_node], **given}
    axes["repetition"] = list(range(1, settings.repetitions + 1))
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for key, listed in (pair for exclusion in settings.exclusions for pair in exclusion.items()):
        if not any(_matches(point, {key: listed}) for point in points):
            swept = ", ".join(_spelt(key, value) for value in axes[key])
            raise InputError(f"{path}: exclude.{key} has none of the swept values: {swept}")

    jobs: dict[str, Job] = {}
    for point in points:
        if any(_matches(point, exclusion) for exclusion in settings.exclusions):
            continue
        try:
            job = _job_at(point, settings.site)
        except INPUT_ERRORS as error:
            varied = (f"{key} = {_spelt(key, point[key])}" for key in given if given[key][1:])
            place = ", ".join(varied) or "these dimensions"
            raise InputError(f"{path}: with {place}: {error}; change or exclude it") from None
        jobs.setdefault(job.name, job)
    if not jobs:
        raise InputError(f"{path}: the exclusions leave no job")
    return list(jobs.values())


def _spelt(key: str, value: Any) -> str:
    dimension = DIMENSIONS[key].dimension
    return dimension.unset if value is None and dimension else str(value)


def _matches(point: dict[str, Any], exclusion: Axes) -> bool:
    """As many faults as the tolerance match that word, and that number."""
    return all(
        point[key] in listed or (key == "faults" and _faults_of(point) in listed)
        for key, listed in exclusion.items()
    )


def _faults_of(point: dict[str, Any]) -> int:
    return point["tolerance"] if point["faults"] is None else point["faults"]


def _job_at(point: dict[str, Any], site: Site) -> Job:
    method, grid = METHODS[point["solver"]], _grid(point["compute_ranks"])
    spare_ranks = method.spare_ranks(grid, point["tolerance"])
    ranks = point["compute_ranks"] + spare_ranks
    fewest_nodes = 1 if site.oversubscribe else -(-ranks // site.cores_per_node)
    nodes = point["nodes"] or fewest_nodes
    if not fewest_nodes <= nodes <= (1 if site.is_local else ranks):
        room = f"{nodes} nodes of {site.cores_per_node} cores"
        raise InputError(f"{ranks} ranks cannot be placed on {room} here")
    settings = point.copy()
    settings.update(nodes=nodes, faults=_faults_of(point), spare_ranks=spare_ranks)
    if not (point["checkpoint_dir"] or (method.keeps_snapshots and point["tolerance"])):
        settings["checkpoint_every"] = None  # It takes none, so the intervals are one job.

    # The first ranks are lost together, after half of the steps.
    faults = (f"{','.join(map(str, range(settings['faults'])))}@0.5",) if settings["faults"] else ()
    run = RunConfig(grid=grid, faults=faults, **{name: settings[name] for name in _OF_THE_RUN})
    if point["kernel"]:
        settings["solver"] = None
    else:
        _require_runnable(run)
    name = _name_of(settings)
    specification = {"name": name, "solver": settings["solver"], **settings, "ranks": ranks}
    return Job(name, specification, run, point["kernel"], ranks, nodes, point["placement"])


def _name_of(settings: dict[str, Any]) -> str:
    """It depends on the settings alone, so a job keeps its results when the sweep is edited.

    A dimension that came later counts only off its default, so that no job is renamed.
    """
    later = DIMENSIONS.keys() - _ALWAYS_IN_NAMES
    named = {
        key: value
        for key, value in settings.items()
        if value != (DIMENSIONS[key].default if key in later else None)
    }
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:10]
    program = settings["solver"] or settings["kernel"]
    return f"{program}-n{settings['size']}-p{settings['compute_ranks']}-{digest}"


@cache
def _require_runnable(run: RunConfig) -> None:
    Problem.of(run)


_grid = cache(choose_grid)
