"""Predicting the cost of a campaign's jobs, or of combinations of settings, with a job model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

import msgspec

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.jobs.features import (
    EXTRA_SETTINGS,
    OPTIONAL,
    REQUIRED,
    is_extra_setting,
)
from solvemeter.analysis.models.jobs.predictor import JobPredictor
from solvemeter.analysis.models.origin import STUDY, require_stand_in, require_stand_in_name
from solvemeter.benchmarks.campaign.attempt import RESULT
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.settings import dimension_value
from solvemeter.benchmarks.campaign.sweep import MAX_COMBINATIONS, SYSTEMS, describe_unrecoverable
from solvemeter.benchmarks.planner import default_block, grid_to_give
from solvemeter.errors import HarnessError, InputError
from solvemeter.harness.machine import cpu_description
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
    PowerLimits,
)
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.distribution.shapes import squarest_grid
from solvemeter.solvers.registry import workload_named
from solvemeter.solvers.sparse.plan import CHECKPOINTS

#: The dimensions that a job model can use, which are the options of `predict jobs`.
SETTINGS = [name for name in DIMENSIONS if name in (*REQUIRED, *OPTIONAL, *EXTRA_SETTINGS)]
# These settings change how a problem is solved and not the problem itself. Unless the user gives
# them, every value that training saw is tried.
_FREE_CHOICES = ("compute_ranks", "placement", "threads", *PowerLimits.__struct_fields__)
_MAX_RESULTS_READ = 20
_MAX_WARNINGS_NOTED = 20
Note = Callable[[str], None]


def predict_campaign(
    campaign: Campaign, predictor: JobPredictor, stand_in: str | None, note: Note
) -> list[Row]:
    """Predict the energy, runtime and power of each job of a campaign.

    Return a row for each job. Raise `InputError` if the model was trained on another implementation
    or CPU, or if the campaign's CPU is not known yet, unless `stand_in` names the model's source
    (its CPU, or "c6enpls" for that study). Kernels are always refused, as are solvers or commands
    that the model lacks, and jobs that cannot recover from their faults. Warnings are passed to
    `note`.
    """
    jobs, seen = campaign.jobs, predictor.features.seen
    if jobs[0].kernel:
        raise InputError("a job model predicts solvers and commands, not kernels")
    if unrecoverable := describe_unrecoverable(jobs):
        raise InputError(
            f"{unrecoverable}; a model predicts only jobs that finish, so exclude them"
        )
    mismatch = _describe_mismatch(campaign, predictor)
    rows = [dict(job.specification) for job in jobs]
    for job, row in zip(jobs, rows, strict=True):
        if problem := job.problem:
            row |= {"size": problem.plan.size, "rtol": problem.config.rtol}
            row["protection"] = problem.config.protection
    if None not in seen.get("block", [None]):
        for row in filter(lambda row: row["solver"] and not row["block"], rows):
            row["block"] = default_block(row["size"], row["compute_ranks"], row["grid"])
    predictions = _predict(predictor, rows, mismatch, stand_in, note)
    for name in ("fault_moment", "recording"):
        if len(campaign.settings.dimensions.get(name, ())) > 1:
            note(f"the model does not distinguish between values of {name}")
    return predictions


def predict_settings(
    given: Mapping[str, Sequence[Any]], predictor: JobPredictor, stand_in: str | None, note: Note
) -> list[Row]:
    """Predict the energy, runtime and power of each combination of the given settings.

    `given` maps each setting's name to its values, which may be none. If no solver or command is
    given, each one that the model knows is predicted. The ranks, placement, threads and power
    limits take every value that training saw, unless they are given. The nodes follow from the
    ranks. Any other missing setting takes its default if the program's training jobs had that, or
    else their commonest value. The user's parameters and environment variables are given as text.

    A model of the C6EnPLS study predicts solvemeter's LU only if `stand_in` names the model's
    source. Warnings are passed to `note`.
    """
    features, origin = predictor.features, predictor.origin
    if not any(given[name] for name in SYSTEMS) and features.known("size"):
        raise InputError("the model needs a problem size; give --size, or --campaign")
    user_settings = [
        name for name in features.seen if name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX))
    ]
    for name in given.keys() - {*SETTINGS, *user_settings}:
        known = ", ".join(user_settings) or "no parameters or environment variables"
        raise InputError(f"the model has no {name}; it has {known}")
    names = [
        n
        for n in (*SETTINGS, *user_settings)
        if not is_extra_setting(n) or n in features.seen or given[n]
    ]

    kind, other_kind = ("solver", "command") if features.known("solver") else ("command", "solver")
    if given[other_kind]:
        raise InputError(
            f"the model knows {' and '.join(predictor.scopes)}, not {given[other_kind][0]}"
        )
    programs = _axis(kind, given[kind], []) if given[kind] else sorted(predictor.scopes)
    sweeps = [
        _axes(names, given, predictor, program) | {kind: [program]} | system
        for program in programs
        for system in _systems(given, predictor)
    ]
    if sum(math.prod(map(len, axes.values())) for axes in sweeps) > MAX_COMBINATIONS:
        raise InputError(f"these settings make more than {MAX_COMBINATIONS:,} configurations")
    rows = [
        dict(zip(axes, values, strict=True))
        for axes in sweeps
        for values in product(*axes.values())
    ]
    for row in rows:
        _require_recoverable(row)
        _add_ranks_and_nodes(row, predictor)
        if "protection" in row:
            _choose_protection(row, predictor)
    needs_stand_in = origin.implementation == STUDY and "lu" in programs
    mismatch = f"the model was trained on {origin.describe()}, and the jobs use solvemeter's lu"
    predictions = _predict(predictor, rows, mismatch if needs_stand_in else None, stand_in, note)
    needed = {(row["compute_ranks"], _options_of_training(row, predictor)) for row in rows}
    for ranks, options in sorted(pair for pair in needed if pair[1])[:_MAX_WARNINGS_NOTED]:
        note(f"on {ranks:,} ranks, the predictions assume {options}, as in training")
    return predictions


def _predict(
    predictor: JobPredictor, rows: list[Row], mismatch: str | None, stand_in: str | None, note: Note
) -> list[Row]:
    """Return a prediction for each job in `rows`, and pass the warnings to `note`.

    `mismatch` says why the model does not apply to these jobs, or is None if it does. A mismatch
    raises `InputError` unless `stand_in` names the model's source, `predictor.origin.name`. Any
    other `stand_in` is refused even without a mismatch. Each prediction lists all its `warnings`,
    but `note` gets only the first `_MAX_WARNINGS_NOTED` distinct ones.
    """
    source = predictor.origin.name
    require_stand_in_name(source, stand_in)
    stand_in_warnings = [require_stand_in(mismatch, source, stand_in)] if mismatch else []
    predictions = predictor.predict(rows, default_block)
    for row in predictions:
        row["warnings"] = [*stand_in_warnings, *row["warnings"]]
    for text in predictor.notes:
        note(f"in training, {text}")
    warnings = list(dict.fromkeys(text for row in predictions for text in row["warnings"]))
    for text in warnings[:_MAX_WARNINGS_NOTED]:
        note(text)
    if more := warnings[_MAX_WARNINGS_NOTED:]:
        note(f"there are {len(more):,} more warnings; --json lists them for each job")
    return predictions


def _describe_mismatch(campaign: Campaign, predictor: JobPredictor) -> str | None:
    """Return why a model may not match a campaign's implementation and machine, or else None.

    Raise `InputError` if the model was not trained on one of the campaign's solvers or commands.
    """
    origin, site = predictor.origin, campaign.settings.site
    trained_on = f"the model was trained on {origin.describe()}"
    for program in {job.specification["solver"] or job.command for job in campaign.jobs}:
        predictor.program_for(str(program))  # This raises if the model lacks the program.
    if origin.implementation == STUDY:
        return f"{trained_on}, and the jobs use solvemeter's solvers"
    if not (cpus := _cpus_of(campaign)):
        return f"{trained_on}, and no job has shown yet which CPU the {site.scheduler} nodes have"
    if origin.machine is not None and cpus != {origin.machine}:
        return f"{trained_on}, and the jobs run on {' and '.join(sorted(cpus))}"
    return None


def _cpus_of(campaign: Campaign) -> set[str]:
    """Return the names of the CPUs that a campaign runs on, as far as they are known.

    A local campaign has this host's CPU. A cluster's compute nodes need not have the login node's
    CPU, so theirs are read from the latest jobs' results, and the set is empty until there are
    some.
    """
    site, journal = campaign.settings.site, campaign.journal
    if site.is_local:
        return {cpu_description()}
    attempts = journal.attempts.values() if journal.scheduler == site.scheduler else ()
    latest_first = sorted(attempts, key=lambda attempt: -attempt.submit_unix_seconds)
    results = (attempt.folder / RESULT for attempt in latest_first)
    cpus = set()
    for result in islice((path for path in results if path.exists()), _MAX_RESULTS_READ):
        with suppress(HarnessError):
            cpus.add(read_run(result).provenance.cpu)
    return set(filter(None, cpus))


def _systems(
    given: Mapping[str, Sequence[Any]], predictor: JobPredictor
) -> list[dict[str, list[Any]]]:
    """Return the axes that define each kind of system to predict: dense, Poisson or stored."""
    neither = {
        name: [None] for name in SYSTEMS[1:] if name in predictor.features.seen or given[name]
    }
    systems = [neither] if given["size"] or not neither else []
    systems += (neither | {"poisson": [side], "size": [side**3]} for side in given["poisson"])
    for matrix in given["matrix"]:
        if (size := predictor.matrix_sizes.get(matrix)) is None:
            known = ", ".join(predictor.matrix_sizes) or "no stored matrix"
            raise InputError(f"the model knows {known}, not {matrix}")
        systems.append(neither | {"matrix": [matrix], "size": [size]})
    return systems


def _choose_protection(row: Row, predictor: JobPredictor) -> None:
    """Give a job the protection that a run with its solver and tolerance would record."""
    known = predictor.scopes[predictor.program_for(row["solver"])].seen.get("protection", ())
    is_protected = row["tolerance"] and any(known)
    row["protection"] = (row["protection"] or CHECKPOINTS) if is_protected else None


def _options_of_training(row: Row, predictor: JobPredictor) -> str:
    """Return the options without which a run would differ from the jobs that predict it, or ""."""
    if not row["solver"] or row.get("rtol") or predictor.origin.implementation == STUDY:
        return ""
    scope = predictor.scopes[predictor.program_for(row["solver"])]
    measured = [(size, ranks, grid) for size, ranks, _, grid in scope.shapes if size and grid]
    options = {"grid": grid_to_give(row["size"], row["compute_ranks"], measured)}
    options["pivoting"] = next(iter(scope.seen.get("pivoting") or ()), None)
    return " ".join(f"--{name} {value}" for name, value in options.items() if value)


def _require_recoverable(row: Row) -> None:
    """Raise `InputError` if a job loses more ranks at a time than its tolerance allows.

    `faults` counts ranks that are lost together. Random faults lose one rank each, so a tolerance
    of 1 suffices for any number of them.
    """
    faults, tolerance = row["faults"] or 0, row["tolerance"] or 0
    if faults > tolerance:
        asked = f"--faults {faults}"
    elif row.get("random_faults") and not tolerance:
        asked = f"--random-faults {row['random_faults']}"
    else:
        return
    cause = f"a job with {asked} and --tolerance {tolerance} cannot recover"
    raise InputError(f"{cause}, so it has no cost to predict; raise the tolerance")


def _add_ranks_and_nodes(row: Row, predictor: JobPredictor) -> None:
    """Fill in a job's total rank count, with the spares, and its node count if that is unset.

    The node count is the fewest that hold the ranks, but 1 for a single-node model. If all training
    jobs of the program had the same node count, it is at least that.
    """
    row["ranks"] = row["compute_ranks"]
    if row["solver"] and row["tolerance"]:
        grid = squarest_grid(row["compute_ranks"])
        row["ranks"] += workload_named(row["solver"]).spare_ranks(grid, row["tolerance"])
    ranks_per_node = max(1, predictor.max_cores_per_node // (row.get("threads") or 1))
    fewest = 1 if predictor.is_single_node else math.ceil(row["ranks"] / ranks_per_node)
    # If training had only one node count, no other can be predicted, so use it if the job fits.
    trained = predictor.scopes[predictor.program_for(row["solver"] or row["command"])].seen["nodes"]
    row["nodes"] = row["nodes"] or (fewest if trained[1:] else max(fewest, trained[0]))


def _axes(
    names: Sequence[str], given: Mapping[str, Sequence[Any]], predictor: JobPredictor, program: str
) -> dict[str, list[Any]]:
    """Return the values to predict for each named setting, for one solver or command.

    These are the `given` values, or else defaults from that program's training jobs.
    """
    scope = predictor.scopes[predictor.program_for(program)]
    seen = dict(scope.seen)
    if "block" not in predictor.features.seen and scope.has_chosen_blocks(default_block):
        seen["block"] = [None]
    return {name: _axis(name, given.get(name, ()), seen.get(name) or [None]) for name in names}


def _axis(name: str, given: Sequence[Any], seen: list[Any]) -> list[Any]:
    """Return the values to predict for one setting: those given, or else defaults from training.

    `seen` has the setting's values in the training jobs, with the commonest first. By default the
    ranks, placement, threads and power limits take all of those, and `nodes` is left as None. Any
    other setting takes its declared default if that was seen, or else the commonest value.
    """
    if name not in DIMENSIONS:
        return [_parse_user_value(name, text, seen) for text in given] or seen[:1]
    declared = DIMENSIONS[name]
    if given:
        return [dimension_value(declared.flags[0], name, value) for value in given]
    if name in _FREE_CHOICES:
        return sorted(seen, key=lambda value: (value is None, value))
    has_default = (
        declared.default is not None or is_extra_setting(name)
    ) and declared.default in seen
    if name == "protection":
        return [None]  # It depends on the tolerance, so `_choose_protection` fills it in.
    return [None if name == "nodes" else declared.default if has_default else seen[0]]


def _parse_user_value(name: str, text: str, seen: list[Any]) -> Any:
    """Convert the text given for the parameter or environment variable `name` to a value.

    The text is returned unchanged if any value in `seen`, the training values, is text. Otherwise
    it is parsed as a number, true or false, and anything else raises `InputError`.
    """
    if any(isinstance(value, str) for value in seen):
        return text
    try:
        return msgspec.json.decode(text.lower(), type=int | float | bool)
    except msgspec.DecodeError:
        raise InputError(f"{name} takes a number, true or false, not {text!r}") from None
