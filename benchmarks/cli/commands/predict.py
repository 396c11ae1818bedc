import math
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.job_predictor import JobPredictor, least_energy, total
from solvemeter.benchmarks.campaign.settings import read_settings
from solvemeter.benchmarks.campaign.sweep import MOST_COMBINATIONS, plan_jobs
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import number
from solvemeter.benchmarks.exit_codes import JOB_FAILED, SUCCESS
from solvemeter.solvers.distribution.plan import LARGEST_SIZE, PRECISIONS, choose_grid, count_spares
from solvemeter.solvers.errors import InputError

_COUNT, _COUNT_OR_ZERO = click.IntRange(1, LARGEST_SIZE), click.IntRange(0, 10_000)
_SETTINGS: dict[str, Any] = {
    "solver": str.lower,
    "size": _COUNT,
    "compute_ranks": _COUNT,
    "precision": options.choice(*PRECISIONS),
    "tolerance": _COUNT_OR_ZERO,
    "faults": _COUNT_OR_ZERO,
    "placement": options.choice("fill", "span"),
    "nodes": _COUNT,
    "condition": float,
    "block": _COUNT,
    "checkpoint_every": _COUNT,
}
# These change how a problem is solved, not which, so all that training saw are tried.
_FREE_CHOICES = ("solver", "compute_ranks", "placement")
_PLAIN_CHOICES = {"precision": "double", "tolerance": 0, "faults": 0}


@click.group("predict")
def command() -> None:
    """Use a model that solvemeter train saved."""


@command.command()
@click.argument("model", type=options.PATH)
@options.stacked(
    *(
        click.option(f"--{name.replace('_', '-')}", type=kind, multiple=True, metavar="VALUE")
        for name, kind in _SETTINGS.items()
    )
)
@click.option("--campaign", type=options.PATH, help="Total the jobs of this TOML file.")
@click.option(
    "--deadline",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Name the least energy within it.",
)
@options.json_option
def jobs(
    model: Path,
    campaign: Path | None,
    deadline: float | None,
    as_json: bool,
    **given: Sequence[Any],
) -> int:
    """Energy, runtime and power, with 90% intervals. Each setting may be repeated."""
    predictor = JobPredictor.load(model)
    if campaign and any(given.values()):
        raise InputError("--campaign gives the settings; leave the others out")
    configurations = _of_campaign(campaign) if campaign else _of_options(given, predictor)
    predictions = predictor.predict(configurations)
    warnings = list(dict.fromkeys(text for row in predictions for text in row["warnings"]))
    for text in [*(f"in training, {note}" for note in predictor.notes), *warnings]:
        printing.note(text)

    answer: Row = {"energy_is_estimate": predictor.energy_is_estimate, "predictions": predictions}
    answer |= {"total": total(predictions)} if campaign else {}
    answer |= {} if deadline is None else {"least_energy": least_energy(predictions, deadline)}
    if as_json:
        printing.print_json(answer)
    else:
        _print_answer(answer, deadline)
    if deadline is not None and not answer["least_energy"]:
        print(
            f"solvemeter: no configuration is expected to end within {deadline:g} s",
            file=sys.stderr,
        )
        return JOB_FAILED
    return SUCCESS


@command.command()
@click.argument("model", type=options.PATH)
@click.argument("trace", type=options.PATH)
@options.output_option("The .prv to write, with its .pcf and .row.", required=True)
@options.force_option
@options.json_option
def ipc(model: Path, trace: Path, output: Path, force: bool, as_json: bool) -> None:
    """Copy a Paraver trace, or a run, adding predicted IPC, predicted duration and error."""
    from solvemeter.analysis.models.ipc import IpcModel
    from solvemeter.analysis.models.ipc_annotation import annotate

    options.require_not_input(output, [trace, model])
    result = annotate(IpcModel.load(model), trace, output, force)
    if as_json:
        printing.print_json(result)
        return
    errors = (number(result[key], "%") for key in ("per_burst", "time_weighted", "total_time"))
    error = "{} per burst, {} weighted by time, {} of total useful time".format(*errors)
    printing.print_facts(
        [("Bursts", f"{result['bursts']:,}"), ("Error", error), ("File", result["output"])]
    )


def _of_campaign(path: Path) -> list[Row]:
    planned = plan_jobs(read_settings(path))
    if planned[0].kernel:
        raise InputError("the model of jobs knows solvers, not kernels")
    return [job.specification() for job in planned]


def _of_options(given: dict[str, Sequence[Any]], predictor: JobPredictor) -> list[Row]:
    if not given["size"]:
        raise InputError("give --size, or --campaign")
    seen, axes = predictor.features.seen, {}
    for name in _SETTINGS:
        known = seen.get(name, [None])
        usual = _PLAIN_CHOICES[name] if _PLAIN_CHOICES.get(name, ()) in known else known[0]
        if given[name] and not any(value is not None for value in known):
            printing.note(f"training did not vary {name}, so it has no effect")
        free = (
            sorted(known, key=lambda value: (value is None, value))
            if name in _FREE_CHOICES
            else None
        )
        axes[name] = given[name] or free or [None if name == "nodes" else usual]
    if math.prod(map(len, axes.values())) > MOST_COMBINATIONS:
        raise InputError(f"these settings make more than {MOST_COMBINATIONS:,} configurations")

    rows = [
        dict(zip(_SETTINGS, values, strict=True))
        for values in product(*(axes[name] for name in _SETTINGS))
    ]
    for row in rows:
        spares = count_spares(
            row["solver"], choose_grid("lu", row["compute_ranks"]), row["tolerance"] or 0
        )
        row["ranks"] = row["compute_ranks"] + spares
        row["nodes"] = row["nodes"] or -(
            -row["ranks"] // (predictor.ranks_per_node or row["ranks"])
        )
    return rows


def _print_answer(answer: Row, deadline: float | None) -> None:
    def interval(figures: Row) -> str:
        bounds = (
            f" ({number(figures['low'])} to {number(figures['high'])})" if figures["low"] else ""
        )
        return number(figures["predicted"]) + bounds

    def heading(name: str) -> str:
        estimate = ", of estimates" * (name == "energy" and answer["energy_is_estimate"])
        return f"{TARGETS[name].title} ({TARGETS[name].unit}{estimate})"

    rows = answer["predictions"]
    keys = [key for key in _SETTINGS if len({row[key] for row in rows}) > 1] or ["solver"]
    if "total" in answer:
        print(
            f"Predicted totals of {printing.counted(len(rows), 'job')}, with summed 90% intervals"
        )
        printing.print_facts(
            (heading(name), interval(answer["total"][TARGETS[name].column]))
            for name in ("energy", "runtime")
        )
    else:
        fixed = (
            f"{key} {printing.cell(rows[0][key])}"
            for key in _SETTINGS
            if key not in keys and rows[0][key] is not None
        )
        print(f"Predictions with 90% intervals, for {', '.join(fixed)}")
        names = [name for name, target in TARGETS.items() if rows[0][target.column]["predicted"]]
        printing.print_plain_table(
            [*keys, *map(heading, names)],
            [
                [
                    *(row[key] for key in keys),
                    *(interval(row[TARGETS[name].column]) for name in names),
                ]
                for row in rows
            ],
        )
    if best := answer.get("least_energy"):
        settings = ", ".join(f"{key} {printing.cell(best[key])}" for key in keys)
        print(f"Least energy within {deadline:g} s: {settings}")
