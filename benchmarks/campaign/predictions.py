"""The configurations that a model of jobs is asked about: a campaign's, or a sweep of settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import msgspec

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.job_features import FURTHER, OPTIONAL, REQUIRED, is_further
from solvemeter.analysis.models.job_predictor import JobPredictor
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.settings import dimension_value
from solvemeter.benchmarks.campaign.sweep import MOST_COMBINATIONS, describe_unrecoverable
from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import DIMENSIONS, PARAMETER, VARIABLE, PowerLimits
from solvemeter.solvers.distribution.plan import choose_block, choose_grid
from solvemeter.solvers.methods import method_named

SETTINGS = [name for name in DIMENSIONS if name in (*REQUIRED, *OPTIONAL, *FURTHER)]
# These change how a problem is solved, not which, so all that training saw are tried.
_FREE_CHOICES = (
    "solver",
    "command",
    "compute_ranks",
    "placement",
    "threads",
    *PowerLimits.__struct_fields__,
)
Note = Callable[[str], None]


def of_campaign(campaign: Campaign, predictor: JobPredictor, note: Note) -> list[Row]:
    jobs, seen = campaign.jobs, predictor.features.seen
    if jobs[0].kernel:
        raise InputError("the model of jobs knows solvers and commands, not kernels")
    if unrecoverable := describe_unrecoverable(jobs):
        raise InputError(f"{unrecoverable}; a model knows only jobs that end, so exclude them")
    if unknown := sorted(campaign.settings.dimensions.keys() - {*REQUIRED, *OPTIONAL, *seen}):
        note(f"the model does not allow for {', '.join(unknown)}")
    rows = [dict(job.specification) for job in jobs]
    if None not in seen.get("block", [None]):
        for row in rows:
            grid = choose_grid(row["compute_ranks"])
            row["block"] = row["block"] or choose_block(row["size"], grid)
    return rows


def of_settings(
    given: Mapping[str, Sequence[Any]], predictor: JobPredictor, note: Note
) -> list[Row]:
    """A setting that is not given takes its default if training saw that, or else the commonest.

    The values of the user's own parameters and variables are given as text.
    """
    features = predictor.features
    if not given["size"] and features.known("size"):
        raise InputError("give --size, or --campaign")
    own = [name for name in features.seen if name.startswith((PARAMETER, VARIABLE))]
    for name in given.keys() - {*SETTINGS, *own}:
        raise InputError(f"the model has no {name}; it has {', '.join(own) or 'none of your own'}")
    names = [n for n in (*SETTINGS, *own) if not is_further(n) or n in features.seen or given[n]]
    axes = {
        name: _axis(name, given.get(name, ()), features.seen.get(name, [None])) for name in names
    }
    if math.prod(map(len, axes.values())) > MOST_COMBINATIONS:
        raise InputError(f"these settings make more than {MOST_COMBINATIONS:,} configurations")

    rows = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for row in rows:
        if (faults := row["faults"] or 0) > (tolerance := row["tolerance"] or 0):
            cause = f"a job with --faults {faults} and --tolerance {tolerance} cannot recover"
            raise InputError(f"{cause}, so it has no cost to predict; raise the tolerance")
        ranks, grid = row["compute_ranks"], choose_grid(row["compute_ranks"])
        ranks += method_named(row["solver"]).spare_ranks(grid, tolerance) if row["solver"] else 0
        cores = ranks * (row.get("threads") or 1)
        row["nodes"] = row["nodes"] or -(-cores // (predictor.cores_per_node or cores))
        row["ranks"] = ranks
    for name in SETTINGS:
        if given[name] and not features.known(name):
            note(f"training did not vary {name}, so it has no effect")
    return rows


def answer(predictor: JobPredictor, configurations: list[Row], note: Note) -> list[Row]:
    """The predictions, with each caution noted once."""
    predictions = predictor.predict(configurations)
    warnings = dict.fromkeys(text for row in predictions for text in row["warnings"])
    for text in [*(f"in training, {each}" for each in predictor.notes), *warnings]:
        note(text)
    return predictions


def _axis(name: str, given: Sequence[Any], seen: list[Any]) -> list[Any]:
    if name not in DIMENSIONS:
        return [_own_value(name, text, seen) for text in given] or seen[:1]
    declared = DIMENSIONS[name]
    if given:
        return [dimension_value(declared.flags[0], name, value) for value in given]
    if name in _FREE_CHOICES:
        return sorted(seen, key=lambda value: (value is None, value))
    has_default = (declared.default is not None or is_further(name)) and declared.default in seen
    return [None if name == "nodes" else declared.default if has_default else seen[0]]


def _own_value(name: str, text: str, seen: list[Any]) -> Any:
    """Of the kind that training saw."""
    if any(isinstance(value, str) for value in seen):
        return text
    try:
        return msgspec.json.decode(text.lower(), type=int | float | bool)
    except msgspec.DecodeError:
        raise InputError(f"{name} takes a number, true or false, not {text!r}") from None
