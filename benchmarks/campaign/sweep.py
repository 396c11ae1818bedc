"""The jobs of a campaign: every combination of its dimensions, less the exclusions."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

from solvemeter.benchmarks.campaign.settings import Settings, Site
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.solvers.distribution.plan import choose_grid, count_spares
from solvemeter.solvers.errors import InputError

MOST_COMBINATIONS = 100_000
_DEFAULTS: dict[str, list[Any]] = {
    "repetition": [],  # Outermost, so that a drift of the machine does not fall on one setting.
    "size": [],
    "compute_ranks": [],
    "nodes": ["fewest"],
    "precision": ["double"],
    "placement": ["fill"],
    "condition": [None],
    "block": ["auto"],
    "tolerance": [0],
    "faults": [0],
    "checkpoint_every": ["auto"],
    "solver": ["lu"],
    "kernel": [None],
}


@dataclass(frozen=True)
class Job:
    """`faults` ranks, the first ones, are lost together after half of the steps."""

    repetition: int
    size: int
    compute_ranks: int
    nodes: int
    precision: str
    placement: str
    condition: float | None
    block: int | None
    tolerance: int
    faults: int
    checkpoint_every: int | None
    solver: str | None
    kernel: str | None
    spare_ranks: int

    @property
    def ranks(self) -> int:
        return self.compute_ranks + self.spare_ranks

    @cached_property
    def name(self) -> str:
        """It depends on the settings alone, so a job keeps its results when the sweep is edited."""
        settings = {key: value for key, value in vars(self).items() if value is not None}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return f"{self.solver or self.kernel}-n{self.size}-p{self.compute_ranks}-{digest[:10]}"

    def specification(self) -> dict[str, Any]:
        return {"name": self.name, "solver": self.solver, **vars(self), "ranks": self.ranks}

    def run_options(self) -> dict[str, Any]:
        """Fields of `RunConfig`."""
        shared = (
            "solver",
            "size",
            "precision",
            "condition",
            "block",
            "tolerance",
            "checkpoint_every",
        )
        victims = ",".join(map(str, range(self.faults)))
        faults = (f"{victims}@0.5",) if victims else ()
        return {name: getattr(self, name) for name in shared} | {
            "grid": _grid(self.compute_ranks),
            "faults": faults,
        }


def plan_jobs(settings: Settings) -> list[Job]:
    given = dict(settings.dimensions)
    if "kernel" in given and (
        extra := given.keys()
        - {"kernel", "size", "compute_ranks", "nodes", "placement", "repetitions"}
    ):
        raise InputError(f"{settings.path}: dimensions.{min(extra)} does not apply to a kernel")
    repetitions: Any = given.pop("repetitions", 1)
    axes = _DEFAULTS | {"compute_ranks": [settings.site.cores_per_node]} | given
    combinations = repetitions * math.prod(len(values) for values in axes.values() if values)
    if combinations > MOST_COMBINATIONS:
        raise InputError(
            f"{settings.path} sweeps {combinations:,} combinations, and the limit is "
            f"{MOST_COMBINATIONS:,} jobs; split it into several campaigns"
        )
    axes["repetition"] = list(range(1, repetitions + 1))
    _require_meaningful_exclusions(settings, axes)

    jobs: dict[Job, None] = {}
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        if any(_matches(point, exclusion) for exclusion in settings.exclusions):
            continue
        try:
            jobs[_job_at(point, settings.site)] = None
        except InputError as error:
            varied = (key for key in given if axes[key][1:])
            place = ", ".join(f"{key} = {point[key]}" for key in varied) or "these dimensions"
            raise InputError(
                f"{settings.path}: with {place}: {error}; change or exclude it"
            ) from None
    if not jobs:
        raise InputError(f"{settings.path}: the exclusions leave no job")
    return list(jobs)


def _matches(point: dict[str, Any], exclusion: dict[str, list[Any]]) -> bool:
    def values_of(key: str) -> tuple[Any, ...]:
        return point[key], point["tolerance"] if point[key] == "tolerance" else point[key]

    return all(
        any(value in listed for value in values_of(key)) for key, listed in exclusion.items()
    )


def _require_meaningful_exclusions(settings: Settings, axes: dict[str, list[Any]]) -> None:
    for exclusion in settings.exclusions:
        for key, listed in exclusion.items():
            swept = [*axes[key], *(axes["tolerance"] if "tolerance" in axes[key] else ())]
            if not any(value in swept for value in listed):
                raise InputError(
                    f"{settings.path}: exclude.{key} has none of the swept values {swept}"
                )


def _job_at(point: dict[str, Any], site: Site) -> Job:
    solver, tolerance = None if point["kernel"] else point["solver"], point["tolerance"]
    spare_ranks = count_spares(solver or "", _grid(point["compute_ranks"]), tolerance)
    ranks = point["compute_ranks"] + spare_ranks
    fewest_nodes = 1 if site.oversubscribe else -(-ranks // site.cores_per_node)
    nodes = fewest_nodes if point["nodes"] == "fewest" else point["nodes"]
    most_nodes = 1 if site.scheduler == "local" else ranks
    if not fewest_nodes <= nodes <= most_nodes:
        raise InputError(
            f"{ranks} ranks cannot be placed on {nodes} nodes of {site.cores_per_node} cores here"
        )
    # Only LU with a tolerance takes checkpoints; for the others, the intervals are one job.
    has_interval = solver == "lu" and tolerance and point["checkpoint_every"] != "auto"
    settled = {
        "solver": solver,
        "nodes": nodes,
        "spare_ranks": spare_ranks,
        "faults": tolerance if point["faults"] == "tolerance" else point["faults"],
        "block": None if point["block"] == "auto" else point["block"],
        "checkpoint_every": point["checkpoint_every"] if has_interval else None,
    }
    job = Job(**point | settled)
    if solver:
        _require_runnable(ranks, **job.run_options())
    return job


@cache
def _require_runnable(ranks: int, **options: Any) -> None:
    config = RunConfig("", **options)
    config.schedule(config.plan(config.open_system().size, 1, ranks))


@cache
def _grid(compute_ranks: int) -> tuple[int, int]:
    return choose_grid("lu", compute_ranks)
