"""The configurations that a model of jobs is asked about: a campaign's, or a sweep of settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.job_features import OPTIONAL, REQUIRED
from solvemeter.analysis.models.job_predictor import JobPredictor
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.settings import dimension_value
from solvemeter.benchmarks.campaign.sweep import MOST_COMBINATIONS, describe_unrecoverable
from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import DIMENSIONS
from solvemeter.solvers.distribution.plan import choose_block, choose_grid
from solvemeter.solvers.methods import method_named

SETTINGS = [name for name in DIMENSIONS if name in (*REQUIRED, *OPTIONAL)]
# These change how a problem is solved, not which, so all that training saw are tried.
_FREE_CHOICES = ("solver", "compute_ranks", "placement")


def of_campaign(path: Path, predictor: JobPredictor, note: Callable[[str], None]) -> list[Row]:
    campaign = Campaign(path)
    jobs = campaign.jobs
    if jobs[0].kernel or jobs[0].command:
        raise InputError("the model of jobs knows solvers, not kernels or commands")
    if unrecoverable := describe_unrecoverable(jobs):
        raise InputError(f"{unrecoverable}; a model knows only jobs that end, so exclude them")
    if unknown := sorted(campaign.settings.dimensions.keys() - SETTINGS):
        note(f"the model does not allow for {', '.join(unknown)}")
    rows = [job.specification for job in jobs]
    if None not in predictor.features.seen.get("block", [None]):
        for row in rows:
            grid = choose_grid(row["compute_ranks"])
            row["block"] = row["block"] or choose_block(row["size"], grid)
    return rows


def of_settings(
    given: Mapping[str, Sequence[Any]], predictor: JobPredictor, note: Callable[[str], None]
) -> list[Row]:
    """A setting that is not given takes its default if training saw that, or else the commonest."""
    if not given["size"]:
        raise InputError("give --size, or --campaign")
    axes = {}
    for name in SETTINGS:
        seen, declared = predictor.features.seen.get(name, [None]), DIMENSIONS[name]
        if given[name]:
            axes[name] = [dimension_value(declared.flags[0], name, v) for v in given[name]]
        elif name in _FREE_CHOICES:
            axes[name] = sorted(seen, key=lambda value: (value is None, value))
        else:
            has_default = declared.default is not None and declared.default in seen
            axes[name] = [None if name == "nodes" else declared.default if has_default else seen[0]]
    if math.prod(map(len, axes.values())) > MOST_COMBINATIONS:
        raise InputError(f"these settings make more than {MOST_COMBINATIONS:,} configurations")

    rows = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for row in rows:
        grid, method = choose_grid(row["compute_ranks"]), method_named(row["solver"])
        if (faults := row["faults"] or 0) > (tolerance := row["tolerance"] or 0):
            cause = f"a job with --faults {faults} and --tolerance {tolerance} cannot recover"
            raise InputError(f"{cause}, so it has no cost to predict; raise the tolerance")
        spares = method.spare_ranks(grid, row["tolerance"] or 0)
        ranks = row["ranks"] = row["compute_ranks"] + spares
        row["nodes"] = row["nodes"] or -(-ranks // (predictor.ranks_per_node or ranks))
    for name in SETTINGS:
        if given[name] and predictor.features.seen.get(name, [None]) == [None]:
            note(f"training did not vary {name}, so it has no effect")
    return rows
