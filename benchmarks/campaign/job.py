"""One job of a campaign, from one value of each dimension.

The fault of a campaign's job: which ranks it takes, when, and whether the job can survive it.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from solvemeter.benchmarks.campaign import user_command
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    PARAMETER,
    SPREAD,
    JobSettings,
    Policy,
    RunConfig,
)
from solvemeter.solvers.distribution.plan import Plan, choose_grid
from solvemeter.solvers.methods import METHODS

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# From here, even the first one or two repetitions make LU redo about what it does on average.
_FIRST_SHARE = 0.2


def scheduled_fault(lost_ranks: int, moment: str, repetition: int, plan: Plan) -> str:
    """As `--fault` takes it. The first ranks are lost together."""
    when = _after_share_of_work(spread_share(repetition), plan) if moment == SPREAD else moment
    return f"{','.join(map(str, range(lost_ranks)))}@{when}"


def spread_share(repetition: int) -> float:
    """Any number of these lie evenly between 0 and 1, so that repetitions can be added later."""
    return (_FIRST_SHARE + (repetition - 1) * _GOLDEN_RATIO) % 1


def can_recover(problem: Problem) -> bool:
    plan = problem.plan
    groups = problem.method.protected_groups(plan) if plan.tolerance else [[*range(plan.ranks)]]
    losses = (set(fault.ranks).intersection(group) for fault in problem.faults for group in groups)
    return all(len(lost) <= plan.tolerance for lost in losses)


def _after_share_of_work(share: float, plan: Plan) -> str:
    """The nearest end of a step. Failures come evenly in time, and steps differ in length."""
    done = [1 - plan.work_left_after(step) for step in range(plan.steps + 1)]
    step = sum(share > (before + after) / 2 for before, after in pairwise(done))
    number, steps_past = divmod(step, plan.checkpoint_interval_steps)
    has_fixed_checkpoints = plan.keeps_snapshots and not plan.checkpointing.mtbf_seconds
    if has_fixed_checkpoints and not steps_past and step < plan.steps and share < done[step]:
        return f"checkpoint:{number}"  # Rounding must not save the work that it would have lost.
    digits = len(str(plan.steps)) + 1
    return str(math.ceil(step / plan.steps * 10**digits) / 10**digits)


# The dimensions of the first release, in their order of sweeping: repetitions are outermost, so
# that a drift of the machine does not fall on one setting. Job names rest on this list.
ALWAYS_IN_NAMES = (
    *("repetition", "size", "compute_ranks", "nodes", "precision", "placement", "condition"),
    *("block", "tolerance", "faults", "checkpoint_every", "solver", "kernel"),
)
_OF_THE_RUN = [name for name in DIMENSIONS if name not in JobSettings.__struct_fields__]

Point = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`specification` is its row in the job table. With a `kernel` or `command`, it is no solve."""

    name: str
    specification: dict[str, Any]
    run: RunConfig
    kernel: str | None
    command: str | None
    ranks: int
    nodes: int
    placement: Policy
    can_recover: bool

    def settings_named(self, prefix: str) -> dict[str, Any]:
        """Its parameters or its variables, under the user's own names."""
        own = (name for name in self.specification if name.startswith(prefix))
        return {name.removeprefix(prefix): self.specification[name] for name in own}


def job_at(point: Point, site: Site, implied_moment: str) -> Job:
    settings = _without_idle_settings(point, implied_moment)
    grid = _shape_job(settings, site)
    run = RunConfig(grid=grid, **{name: settings[name] for name in _OF_THE_RUN if name != "grid"})
    moment, is_recoverable = settings["fault_moment"] or implied_moment, True
    if point["kernel"] or point["command"]:
        settings["solver"] = None
    else:
        run = _with_faults(run, settings, moment)
        is_recoverable = _can_recover(run)

    name, ranks = _name_of(settings), settings["compute_ranks"] + settings["spare_ranks"]
    specification = {"name": name, "solver": settings["solver"], **settings, "ranks": ranks}
    specification["grid"] = settings["solver"] and "{}x{}".format(*grid)
    specification["fault_moment"] = moment if run.faults else None
    specification["fault_schedule"] = " ".join(run.faults) or None
    program = point["kernel"], point["command"]
    place = ranks, settings["nodes"], point["placement"]
    return Job(name, specification, run, *program, *place, is_recoverable)


def faults_of(point: Point) -> int:
    return point["tolerance"] if point["faults"] is None else point["faults"]


def _without_idle_settings(point: Point, implied_moment: str) -> Point:
    """Points that differ only in what has no effect on them become one job."""
    settings = point | {"faults": faults_of(point)}
    keeps_snapshots = METHODS[point["solver"]].keeps_snapshots and point["tolerance"]
    if not (point["checkpoint_dir"] or keeps_snapshots):
        settings["checkpoint_every"] = settings["mtbf_seconds"] = None
    if not settings["faults"] or point["fault_moment"] == implied_moment:
        settings["fault_moment"] = None
    if point["command"]:
        used = {PARAMETER + name for name in user_command.fields_of(point["command"])}
        settings |= {name: None for name in point.keys() - used if name.startswith(PARAMETER)}
    return settings


def _shape_job(settings: Point, site: Site) -> tuple[int, int]:
    """Fill in the spares and nodes. Returns the grid."""
    ranks_per_node = max(1, site.cores_per_node // settings["threads"])
    compute_ranks = settings["compute_ranks"]
    if settings["threads"] > site.cores_per_node and not site.oversubscribe:
        raise InputError(f"a node's {site.cores_per_node} cores are too few for a rank's threads")
    grid = settings["grid"] or _squarest_grid(compute_ranks)
    spare_ranks = METHODS[settings["solver"]].spare_ranks(grid, settings["tolerance"])
    ranks = compute_ranks + spare_ranks
    fewest_nodes = 1 if site.oversubscribe else -(-ranks // ranks_per_node)
    nodes = settings["nodes"] or fewest_nodes
    if not fewest_nodes <= nodes <= (1 if site.is_local else ranks):
        room = f"{nodes} nodes of {site.cores_per_node} cores"
        raise InputError(f"{ranks} ranks cannot be placed on {room} here")
    settings.update(spare_ranks=spare_ranks, nodes=nodes)
    settings["grid"] = None if grid == _squarest_grid(compute_ranks) else grid
    return grid


def _with_faults(run: RunConfig, settings: Point, moment: str) -> RunConfig:
    lost_ranks, repetition = settings["faults"], settings["repetition"]
    if lost_ranks:
        plan = _problem(replace(run, random_faults=0)).plan
        run = replace(run, faults=(scheduled_fault(lost_ranks, moment, repetition, plan),))
    return replace(run, fault_seed=repetition) if run.random_faults else run


def _name_of(settings: Mapping[str, Any]) -> str:
    """It depends on the settings alone, so a job keeps its results when the sweep is edited.

    A dimension that came later counts only off its default, so that no job is renamed.
    """
    later = DIMENSIONS.keys() - ALWAYS_IN_NAMES
    named = {
        key: value
        for key, value in settings.items()
        if value != (DIMENSIONS[key].default if key in later else None)
    }
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:10]
    program = settings["solver"] or settings["kernel"] or "command"
    size = f"-n{settings['size']}" if settings["size"] else ""
    return f"{program}{size}-p{settings['compute_ranks']}-{digest}"


@cache
def _can_recover(run: RunConfig) -> bool:
    return can_recover(_problem(run))


_problem, _squarest_grid = cache(Problem.of), cache(choose_grid)
