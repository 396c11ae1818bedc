"""Building one job of a campaign from a point of the sweep: its ranks, nodes, fault and name."""

import hashlib
import json
import math
import os
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from solvemeter.benchmarks.campaign import user_command
from solvemeter.benchmarks.campaign.site import Site
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    PARAMETER_PREFIX,
    SPREAD,
    JobSettings,
    PlacementPolicy,
    RunConfig,
)
from solvemeter.solvers.distribution.dense_plan import DensePlan
from solvemeter.solvers.distribution.plan import Checkpointing, Plan
from solvemeter.solvers.distribution.shapes import grids_of
from solvemeter.solvers.own.finding import with_absolute_file
from solvemeter.solvers.registry import workload_named
from solvemeter.solvers.workload import OPTIONAL_SETTINGS, Request, Workload

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# With this start, even the first one or two repetitions make LU redo about its average amount.
_FIRST_FRACTION = 0.2
_MAX_PROGRAM_CHARACTERS = 24

#: The dimensions that enter a job's name even at their default value. Changing the set would rename
#: stored jobs. They are in sweep order: repetitions are outermost, so that a drift in the machine's
#: speed does not affect one setting alone.
ALWAYS_IN_NAMES = (
    *("repetition", "size", "compute_ranks", "nodes", "precision", "placement", "condition"),
    *("block", "tolerance", "faults", "checkpoint_every", "solver", "kernel"),
)
_RUN_DIMENSIONS = [name for name in DIMENSIONS if name not in JobSettings.__struct_fields__]

#: A combination of the sweep, with a value for each dimension.
Point = dict[str, Any]

_problem = cache(Problem.of)


@dataclass(frozen=True)
class Job:
    """A planned job of a campaign: a solve, or else a training kernel or the user's command.

    `specification` has the job's settings as a row of the job table. It has the paths of a matrix
    and a solver as the user wrote them, whereas `run` has absolute ones.
    """

    name: str
    specification: dict[str, Any]
    run: RunConfig
    kernel: str | None
    command: str | None
    ranks: int
    nodes: int
    placement: PlacementPolicy

    @property
    def problem(self) -> Problem | None:
        """The job's solve, or None for another job. It opens the matrix, and imports the solver."""
        return None if self.kernel or self.command else _problem(self.run)

    @property
    def can_recover(self) -> bool:
        """Whether every scheduled fault stays within the solve's tolerance.

        Each fault is checked alone. The tolerance applies to each protected group of ranks, which
        is a row of the grid for IMe and all ranks otherwise.
        """
        if not ((self.run.faults or self.run.random_faults) and (problem := self.problem)):
            return True
        plan = problem.plan
        groups = problem.workload.protected_groups(plan) if plan.tolerance else [range(plan.ranks)]
        losses = (
            set(fault.ranks).intersection(each) for fault in problem.faults for each in groups
        )
        return all(len(lost) <= plan.tolerance for lost in losses)

    def settings_named(self, prefix: str) -> dict[str, Any]:
        """Return the job's settings whose names start with `prefix`, with the prefix removed.

        The prefix selects either the user's parameters or the environment variables.
        """
        own = (name for name in self.specification if name.startswith(prefix))
        return {name.removeprefix(prefix): self.specification[name] for name in own}


def job_at(point: Point, site: Site, home: Path, implied_moment: str) -> Job:
    """Build the job for one point of a campaign's sweep.

    Relative paths start from the directory `home`. `implied_moment` is the fault moment that
    applies if the point has none, and that job names omit.
    """
    solver, matrix = with_absolute_file(point["solver"], home), point["matrix"]
    workload = workload_named(solver)
    settings = _without_irrelevant_settings(point, workload, implied_moment)
    grid = _shape_job(settings, workload, site)
    matrix = matrix and str(home / os.path.expanduser(matrix))  # noqa: PTH111
    given = {name: settings[name] for name in _RUN_DIMENSIONS}
    run = replace(RunConfig(**given), grid=grid, solver=solver, matrix=matrix)
    ranks = settings["compute_ranks"] + settings["spare_ranks"]
    moment = settings["fault_moment"] or implied_moment
    if point["kernel"] or point["command"]:
        settings["solver"] = None
    else:
        run = _with_flips(_with_faults(run, settings, moment), settings)

    name = _name_of(settings)
    specification = {"name": name, "solver": settings["solver"], **settings, "ranks": ranks}
    specification["size"] = run.poisson**3 if run.poisson else run.size
    specification["grid"] = settings["solver"] and "{}x{}".format(*grid)
    specification["fault_moment"] = moment if run.faults else None
    specification["fault_schedule"] = " ".join(run.faults) or None
    program = point["kernel"], point["command"]
    return Job(name, specification, run, *program, ranks, settings["nodes"], point["placement"])


def lost_ranks_of(point: Point) -> int:
    """Return how many ranks the fault of a sweep point loses.

    That is the point's `faults`, or its tolerance if the campaign has `faults = "tolerance"`.
    """
    return point["tolerance"] if point["faults"] is None else point["faults"]


def _without_irrelevant_settings(
    point: Point, workload: Workload[Any], implied_moment: str
) -> Point:
    """Return a point's settings with None for each that has no effect on the job.

    Points that differ only in such settings then become the same job. A `fault_moment` equal to the
    default, `implied_moment`, also becomes None, and `faults = "tolerance"` becomes a number.
    """
    settings = point | {"faults": lost_ranks_of(point)}
    saving = Checkpointing(directory=point["checkpoint_dir"])
    optional = {name: point[name] for name in OPTIONAL_SETTINGS}
    request = Request(tolerance=point["tolerance"], checkpointing=saving, **optional)
    settings |= dict.fromkeys(workload.idle_settings(request))
    if point["matrix"] or point["poisson"]:
        settings["condition"] = None
    if point["poisson"]:
        settings["nrhs"] = 1
    if not settings["faults"] or point["fault_moment"] == implied_moment:
        settings["fault_moment"] = None
    fields = user_command.fields_of(point["command"]) if point["command"] else ()
    unused = point.keys() - {PARAMETER_PREFIX + name for name in fields}
    return settings | {name: None for name in unused if name.startswith(PARAMETER_PREFIX)}


def _shape_job(settings: Point, workload: Workload[Any], site: Site) -> tuple[int, int]:
    """Choose a job's process grid and return it, and store its spares and nodes in `settings`.

    `settings["grid"]` becomes None if the grid is the solver's usual one. Raise `InputError` if
    the ranks or threads do not fit on the site's nodes.
    """
    ranks_per_node = max(1, site.cores_per_node // settings["threads"])
    compute_ranks = settings["compute_ranks"]
    if settings["threads"] > site.cores_per_node and not site.oversubscribe:
        raise InputError(f"a node's {site.cores_per_node} cores are too few for a rank's threads")
    usual = workload.usual_grid(compute_ranks)
    grid = settings["grid"] or usual
    if grid == "auto":
        size = settings["size"] or (settings["poisson"] or 1) ** 3
        grid = workload.choose_grid(size, grids_of(compute_ranks))
    spare_ranks = workload.spare_ranks(grid, settings["tolerance"])
    ranks = compute_ranks + spare_ranks
    fewest_nodes = 1 if site.oversubscribe else -(-ranks // ranks_per_node)
    nodes = settings["nodes"] or fewest_nodes
    if not fewest_nodes <= nodes <= (1 if site.is_local else ranks):
        available = f"{nodes} nodes of {site.cores_per_node} cores"
        raise InputError(f"{ranks} ranks cannot be placed on {available} here")
    settings.update(spare_ranks=spare_ranks, nodes=nodes)
    settings["grid"] = None if grid == usual else grid
    return grid


def scheduled_fault(lost_ranks: int, moment: str, repetition: int, plan: Plan) -> str:
    """Return the `--fault` value that loses the first `lost_ranks` ranks together at `moment`.

    If `moment` is "spread", the actual moment depends on the repetition.
    """
    when = _moment_after_work(_spread_fraction(repetition), plan) if moment == SPREAD else moment
    return f"{','.join(map(str, range(lost_ranks)))}@{when}"


def _spread_fraction(repetition: int) -> float:
    """Return the fraction of a solve's work after which this repetition's fault occurs.

    The fractions advance by the golden ratio. Any number of them therefore covers the range from 0
    to 1 evenly, and repetitions can be added later.
    """
    return (_FIRST_FRACTION + (repetition - 1) * _GOLDEN_RATIO) % 1


def _moment_after_work(fraction: float, plan: Plan) -> str:
    """Return the WHEN of `--fault` for the step boundary nearest to a fraction of the solve's work.

    The result is a fraction of the steps, such as "0.25", or "checkpoint:N" if rounding up would
    pass a checkpoint. Failures are spread evenly in time, and steps differ in length, so a fraction
    of the work is not the same fraction of the steps.
    """
    if not isinstance(plan, DensePlan):  # Other workloads' steps have equal lengths.
        return str(round(fraction, 3))
    done = [1 - plan.work_left_after(step) for step in range(plan.steps + 1)]
    step = sum(fraction > (before + after) / 2 for before, after in pairwise(done))
    number, steps_past = divmod(step, plan.checkpoint_interval_steps)
    has_fixed_checkpoints = plan.keeps_snapshots and not plan.checkpointing.mtbf_seconds
    if has_fixed_checkpoints and not steps_past and step < plan.steps and fraction < done[step]:
        # Rounding up to a finished checkpoint would save work that the fault should destroy.
        return f"checkpoint:{number}"
    digits = len(str(plan.steps)) + 1
    return str(math.ceil(step / plan.steps * 10**digits) / 10**digits)


def _with_faults(run: RunConfig, settings: Point, moment: str) -> RunConfig:
    """Return the run's configuration with the job's fault, and the seed of its random faults.

    The fault loses `settings["faults"]` ranks at `moment`, and is left out if that is 0. The seed
    is the repetition's number, and is set only if the run has random faults.
    """
    lost_ranks, repetition = settings["faults"], settings["repetition"]
    if lost_ranks:
        plan = _problem(replace(run, random_faults=0)).plan
        run = replace(run, faults=(scheduled_fault(lost_ranks, moment, repetition, plan),))
    return replace(run, fault_seed=repetition) if run.random_faults else run


def _with_flips(run: RunConfig, settings: Point) -> RunConfig:
    """Return the run's configuration with the job's flips, seeded by the repetition's number.

    A number of flips becomes that many at random moments, on random compute ranks.
    """
    flips, repetition = settings["flips"], settings["repetition"]
    if not flips:
        return run
    if flips.isdecimal():
        draw, ranks = random.Random(repetition).random, settings["compute_ranks"]
        flips = " ".join(f"{int(draw() * ranks)}@{draw():.3f}" for _ in range(int(flips)))
    return replace(run, flips=tuple(flips.split()), fault_seed=repetition)


def _name_of(settings: Mapping[str, Any]) -> str:
    """Return a job's name, which ends in a hash of its settings.

    The name depends on the settings alone, so a job keeps its results when the sweep is edited. A
    dimension outside `ALWAYS_IN_NAMES` counts only if it is not at its default, so that adding a
    dimension to solvemeter renames no job.
    """
    optional = DIMENSIONS.keys() - ALWAYS_IN_NAMES
    named = {
        key: value
        for key, value in settings.items()
        if value != (DIMENSIONS[key].default if key in optional else None)
    }
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:10]
    program = settings["solver"] or settings["kernel"] or "command"
    program = re.sub(r"\W", "_", program.rpartition(":")[2], flags=re.ASCII)[
        :_MAX_PROGRAM_CHARACTERS
    ]
    size = f"-n{settings['size']}" if settings["size"] else ""
    return f"{program}{size}-p{settings['compute_ranks']}-{digest}"
