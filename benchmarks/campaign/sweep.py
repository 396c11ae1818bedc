"""Expanding a campaign into its jobs: every combination of its dimensions that is not excluded."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from operator import itemgetter
from typing import Any

from solvemeter.benchmarks.campaign import user_command
from solvemeter.benchmarks.campaign.job import ALWAYS_IN_NAMES, Job, Point, job_at, lost_ranks_of
from solvemeter.benchmarks.campaign.journal import Journal
from solvemeter.benchmarks.campaign.settings import Axes, Settings
from solvemeter.errors import INPUT_ERRORS, InputError
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
    SPREAD,
    PowerLimits,
)
from solvemeter.solvers.registry import BUILT_IN

MAX_COMBINATIONS = 100_000
MAX_DIMENSIONS = 200
_LISTED_VALUES = 20
_COMMON_DIMENSIONS = {"size", "compute_ranks", "nodes", "placement", *PowerLimits.__struct_fields__}
#: The dimensions that apply to each kind of job.
_APPLICABLE = {
    "kernel": {"kernel", *_COMMON_DIMENSIONS},
    "command": {"command", "recording", "threads", *_COMMON_DIMENSIONS},
    "solver": DIMENSIONS.keys() - {"recording", "kernel", "command"},
}
#: The dimensions that each give a job its system. A job has only one of them.
SYSTEMS = ("size", "matrix", "poisson")


def plan_jobs(settings: Settings, journal: Journal) -> list[Job]:
    """Return the campaign's jobs in the order in which they are to run.

    Combinations of settings that give the same job count once. Raise `InputError` if the sweep is
    invalid or leaves no job.
    """
    given, path = settings.dimensions, settings.path
    try:
        if len(given) > MAX_DIMENSIONS:
            count = f"{len(given):,} dimensions, parameters and variables"
            raise InputError(f"it has {count}, and the limit is {MAX_DIMENSIONS}")
        _require_applicable(given)
        points = _points(settings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    jobs: dict[str, Job] = {}
    for point in points:
        try:
            job = _job_of(point, settings, journal)
            # A submitted job can be collected even if its matrix or its solver has gone since.
            if job.name not in journal.attempts:
                _ = job.problem
        except INPUT_ERRORS as error:
            shown = (key for key in _varied(given) if point[key] is not None or key not in SYSTEMS)
            varied = (f"{key} = {_as_written(key, point[key])}" for key in shown)
            place = ", ".join(varied) or "these dimensions"
            raise InputError(f"{path}: with {place}: {error}; change or exclude it") from None
        jobs.setdefault(job.name, job)
    if not jobs:
        raise InputError(f"{path}: the exclusions leave no job")
    return list(jobs.values())


def _job_of(point: Point, settings: Settings, journal: Journal) -> Job:
    """Return the job at one point of the sweep.

    If the point does not say when its fault strikes, `fault_moment` is `spread`, which varies the
    moment between repetitions. But if the journal records another default, and the point was
    already submitted with it, return that job, so that it keeps its results and is not repeated.
    """
    job = job_at(point, settings.site, settings.home, journal.implied_moment)
    if point["fault_moment"] or journal.implied_moment == SPREAD or job.name in journal.attempts:
        return job
    return job_at(
        point | {"fault_moment": SPREAD}, settings.site, settings.home, journal.implied_moment
    )


def _varied(given: Axes) -> list[str]:
    """Return the dimensions in which a campaign's jobs differ."""
    has_several_systems = len(given.keys() & SYSTEMS) > 1
    return [key for key in given if given[key][1:] or (has_several_systems and key in SYSTEMS)]


def _kinds(given: Axes) -> list[str]:
    """Return the kinds of job that a campaign has: kernels alone, or else solvers and commands."""
    if "kernel" in given:
        return ["kernel"]
    return [kind for kind in ("solver", "command") if kind in given] or ["solver"]


def describe_unrecoverable(jobs: Sequence[Job]) -> str | None:
    """Return a message about jobs whose faults exceed their tolerance, or None if no job's do."""
    if not (unrecoverable := [job for job in jobs if not job.can_recover]):
        return None
    first = unrecoverable[0].specification
    faults = "faults" if first["faults"] > first["tolerance"] else "random_faults"
    return (
        f"{len(unrecoverable):,} of the {len(jobs):,} jobs cannot recover, having more faults than "
        f"tolerance, such as {first['name']} with {faults} = {first[faults]} and tolerance = "
        f"{first['tolerance']}"
    )


def _require_applicable(given: Axes) -> None:
    """Raise `InputError` if a dimension is missing, or would have no effect on any job.

    The commands' placeholders are checked too: each must have a value, and each parameter must be
    used.
    """
    kinds = _kinds(given)
    parameters = [
        name.removeprefix(PARAMETER_PREFIX) for name in given if name.startswith(PARAMETER_PREFIX)
    ]
    for name in sorted(given.keys() - {name for kind in kinds for name in _APPLICABLE[kind]}):
        if not name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX)):
            raise InputError(f"dimensions.{name} does not apply to a {kinds[0]}")
    if given.keys().isdisjoint(SYSTEMS) and kinds != ["command"]:
        others = "; give size, matrix or poisson" if "solver" in kinds else ""
        raise InputError(f"dimensions.size is missing{others}")
    known = [name for name in user_command.SETTINGS if name != "size" or name in given]
    used: set[str] = set()
    for command in given.get("command", ()):
        user_command.require_fields(command, known + parameters)
        used |= user_command.fields_of(command)
    for name in parameters:
        if name in (*user_command.SETTINGS, *user_command.PATHS, user_command.LAUNCH):
            raise InputError(f"{{{name}}} is a built-in placeholder; rename that parameter")
        if name not in used:
            raise InputError(f"no command has {{{name}}}, so that parameter would have no effect")


def _points(settings: Settings) -> list[Point]:
    """Return each combination of a campaign's dimensions that is not excluded, in running order."""
    given = settings.dimensions
    sweeps = [each for kind in _kinds(given) for each in _sweeps(kind, given)]
    combinations = settings.repetitions * sum(math.prod(map(len, each.values())) for each in sweeps)
    if combinations > MAX_COMBINATIONS:
        raise InputError(
            f"it sweeps {combinations:,} combinations, and the limit is "
            f"{MAX_COMBINATIONS:,} jobs; split it into several campaigns"
        )
    defaults: Axes = {name: [] for name in ALWAYS_IN_NAMES}
    defaults |= {name: [declared.default] for name, declared in DIMENSIONS.items()}
    defaults |= {name: [None] for name in given if name not in DIMENSIONS}
    defaults["repetition"] = list(range(1, settings.repetitions + 1))
    points = [
        dict(zip(defaults, values, strict=True))
        for sweep in sweeps
        for values in product(*(defaults | sweep).values())
    ]
    points.sort(key=itemgetter("repetition"))
    points = _with_ranks(points, settings.site.cores_per_node)
    _require_swept_values(points, settings.exclusions)
    return without_excluded(_without_unsolvable(points), settings.exclusions)


def _sweeps(kind: str, given: Axes) -> list[Axes]:
    """Return the given dimensions that apply to a kind of job, once for each kind of system."""
    own = {name: given[name] for name in given if _applies(name, kind) and name not in SYSTEMS}
    if kind == "command" and "grid" in given and "compute_ranks" not in given:
        own["compute_ranks"] = list(dict.fromkeys(map(_ranks_of, given["grid"])))
    systems = [name for name in SYSTEMS if name in given and _applies(name, kind)]
    return [own | {name: given[name]} for name in systems] or [own]


def _applies(dimension: str, kind: str) -> bool:
    if dimension.startswith(PARAMETER_PREFIX):
        return kind == "command"
    return dimension in _APPLICABLE[kind] or dimension not in DIMENSIONS


def _without_unsolvable(points: list[Point]) -> list[Point]:
    """Drop the generated dense systems of a solver that needs another kind, if it has one."""
    has_other = {point["solver"] for point in points if point["size"] is None}
    sparse_only = {name for name in has_other if name in BUILT_IN and BUILT_IN[name].needs_definite}
    return [point for point in points if not (point["size"] and point["solver"] in sparse_only)]


def without_excluded(points: Sequence[Point], rules: Sequence[Axes]) -> list[Point]:
    """Return the points of a sweep that match no exclusion rule.

    A point matches a rule if, for each of the rule's keys, the point's value is among those listed.
    A set of rules is held as an integer with one bit for each, so that a point is tested against
    all rules together.
    """
    all_rules = (1 << len(rules)) - 1
    rules_with_key: dict[str, int] = defaultdict(int)
    rules_with_value: dict[tuple[str, Any], int] = defaultdict(int)
    for number, rule in enumerate(rules):
        for key, values in rule.items():
            rules_with_key[key] |= 1 << number
            for value in values:
                rules_with_value[key, value] |= 1 << number
    rules_without_key = {key: all_rules ^ having for key, having in rules_with_key.items()}

    def is_excluded(point: Point) -> bool:
        matching = all_rules
        for key, accepting in rules_without_key.items():
            for value in _values_to_match(point, key):
                accepting |= rules_with_value.get((key, value), 0)
            matching &= accepting
        return matching != 0

    return [point for point in points if not is_excluded(point)]


def _values_to_match(point: Point, key: str) -> tuple[Any, ...]:
    """Return the values that match a point's setting `key` when an exclusion rule lists them.

    A point with `faults = "tolerance"` matches both that word and its number of faults. A command
    matches no value of a dimension that only solvers have.
    """
    if point.get("command") and not _applies(key, "command"):
        return ()
    if key == "faults":
        return point[key], lost_ranks_of(point)
    return (point[key],) if key in point else ()


def _require_swept_values(points: list[Point], rules: list[Axes]) -> None:
    """Raise `InputError` if a key of an exclusion rule matches no point, a likely mistake."""
    swept: dict[str, set[Any]] = {}
    for key, listed in (pair for rule in rules for pair in rule.items()):
        if key not in swept:
            swept[key] = {value for point in points for value in _values_to_match(point, key)}
        if swept[key].isdisjoint(listed):
            values = list(dict.fromkeys(_as_written(key, point.get(key)) for point in points))
            shown = ", ".join(values[:_LISTED_VALUES]) + ", ..." * (len(values) > _LISTED_VALUES)
            raise InputError(f"exclude.{key} has none of the swept values: {shown}")


def _with_ranks(points: list[Point], cores_per_node: int) -> list[Point]:
    """Fill in each point's `compute_ranks`, and drop the points whose grid does not match them.

    A point without a number of ranks gets those of its grid, or without a grid enough to fill one
    node. Raise `InputError` if a grid or a number of ranks is left with no point.
    """
    for point in points:
        filling = _ranks_of(point["grid"]) or max(1, cores_per_node // point["threads"])
        point["compute_ranks"] = point["compute_ranks"] or filling
    fitting = [p for p in points if _ranks_of(p["grid"]) in (None, p["compute_ranks"])]
    for key in ("grid", "compute_ranks"):
        for value in {point[key] for point in points} - {point[key] for point in fitting}:
            remedy = "make the grids and compute_ranks agree, or leave compute_ranks out"
            raise InputError(f"{key} = {_as_written(key, value)} would get no job; {remedy}")
    return fitting


def _as_written(key: str, value: Any) -> str:
    """Format a dimension's value as the user would write it in a campaign file."""
    if isinstance(value, tuple):
        return "{}x{}".format(*value)
    dimension = DIMENSIONS[key].dimension if key in DIMENSIONS else None
    return dimension.unset if value is None and dimension else str(value)


def _ranks_of(grid: tuple[int, int] | str | None) -> int | None:
    """Return the compute ranks of a point's grid, or None if its shape is left to be chosen."""
    return math.prod(grid) if isinstance(grid, tuple) else None
