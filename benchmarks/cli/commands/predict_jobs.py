"""`solvemeter predict jobs`: applying a saved model of the cost of jobs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.models.jobs.features import EXTRA_SETTINGS, is_extra_setting
from solvemeter.analysis.models.jobs.predictor import JobPredictor
from solvemeter.analysis.models.jobs.targets import target_named
from solvemeter.analysis.models.jobs.totals import least_energy, total, why_none_meets_deadline
from solvemeter.benchmarks.campaign import predictions
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.predictions import SETTINGS
from solvemeter.benchmarks.cli import options, prediction_text, printing
from solvemeter.benchmarks.cli.options import stand_in_option
from solvemeter.benchmarks.cli.printing import note
from solvemeter.errors import SUCCESS, InputError
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    PARAMETER_PREFIX,
)

_EACH_TRAINED = "By default, every value that training saw is tried."
_COMMONEST = "The default is the commonest value in training."
_IF_TRAINED = "The default is {} if training had that, or else the commonest value in training."
#: The metavar and the help text of the option for each of `SETTINGS`.
_SETTING_HELP = {
    "solver": ("NAME", "The solver. By default, every solver that the model knows is tried."),
    "precision": (None, "The precision. " + _IF_TRAINED.format("double")),
    "block": (
        "NB",
        "The block size. The default is the one that run would choose if the training jobs left "
        "it to run, or else the commonest value in training.",
    ),
    "threads": ("COUNT", f"The number of threads on each rank. {_EACH_TRAINED}"),
    "size": (
        "N",
        "The problem size. It is required if the training jobs had a size, unless you give "
        "--poisson, --matrix or --campaign.",
    ),
    "condition": ("NUMBER", f"The condition number of the matrix. {_COMMONEST}"),
    "nrhs": ("COUNT", "The number of right-hand sides. " + _IF_TRAINED.format(1)),
    "poisson": ("SIDE", "The side of the Poisson problem, in place of --size."),
    "matrix": ("FILE", "A matrix as the training jobs named it, in place of --size."),
    "rtol": ("NUMBER", f"The relative residual of an iterative solve. {_COMMONEST}"),
    "protection": (None, "How CG with a tolerance recovers. The default is checkpoints."),
    "copy_every": ("STEPS", "The interval between the copies of exact state reconstruction."),
    "flips": ("COUNT", "The number of flipped bits, as the campaign gave it. The default is none."),
    "tolerance": (
        "COUNT",
        "The number of lost ranks that the solve survives. " + _IF_TRAINED.format(0),
    ),
    "random_faults": (
        "COUNT",
        "The number of random faults, which each lose one rank. " + _IF_TRAINED.format(0),
    ),
    "fault_mode": (None, "How a rank is lost. " + _IF_TRAINED.format("wipe")),
    "checkpoint_every": ("STEPS", f"The number of steps between checkpoints. {_COMMONEST}"),
    "mtbf_seconds": (
        "SECONDS",
        "The mean time between failures that sets the checkpoint interval. "
        + _IF_TRAINED.format("none"),
    ),
    "cpu_frequency_mhz": ("MHZ", f"The CPU frequency. {_EACH_TRAINED}"),
    "power_cap_watts": ("WATTS", f"The power cap of each CPU package. {_EACH_TRAINED}"),
    "compute_ranks": ("COUNT", f"The number of ranks, without the spares. {_EACH_TRAINED}"),
    "nodes": (
        "COUNT",
        "The number of nodes. The default is the fewest that hold the ranks. If all training jobs "
        "had the same number and the ranks fit on it, that number is used.",
    ),
    "faults": ("COUNT", "The number of ranks that one fault loses. " + _IF_TRAINED.format(0)),
    "placement": (None, f"How ranks are placed on nodes. {_EACH_TRAINED}"),
    "command": (
        "COMMAND",
        "The command as the campaign file wrote it, for a model of your own program. By default, "
        "every command that the model knows is tried.",
    ),
}


def _setting_option(name: str) -> options.Decorator:
    """Return the repeatable option of `predict jobs` for one of a campaign's dimensions."""
    declared, (metavar, text) = DIMENSIONS[name], _SETTING_HELP[name]
    parser = options.click_type(declared)
    return click.option(
        *declared.flags, name, type=parser, multiple=True, metavar=metavar, help=text
    )


@click.command("jobs")
@click.argument("model", type=options.PATH)
@options.stacked(*map(_setting_option, SETTINGS))
@click.option(
    "--parameter",
    type=options.name_and_value,
    multiple=True,
    metavar="NAME=VALUE",
    help=f"The value of one of your own program's parameters. {_COMMONEST}",
)
@click.option(
    "--environment",
    type=options.name_and_value,
    multiple=True,
    metavar="NAME=VALUE",
    help=f"The value of an environment variable that the training campaign set. {_COMMONEST}",
)
@click.option(
    "--campaign",
    type=options.PATH,
    help="Predict the jobs of this campaign's TOML file, and print their totals. The file "
    "replaces the options for settings.",
)
@click.option(
    "--deadline",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Name the configuration that uses the least energy among those that finish within this "
    "time, with their whole interval. Exit with 1 if there is none. By default, no configuration "
    "is recommended.",
)
@stand_in_option
@options.json_option
def command(
    model: Path,
    parameter: Sequence[tuple[str, str]],
    environment: Sequence[tuple[str, str]],
    campaign: Path | None,
    deadline: float | None,
    stand_in: str | None,
    as_json: bool,
    **given: Sequence[Any],
) -> int:
    """Predict the energy, runtime and power of jobs, with 90% intervals.

    MODEL is a file that `solvemeter train jobs` saved. Describe the jobs with the options for their
    settings, or with --campaign. You can repeat the option of any setting, and every combination of
    the values is predicted.
    """
    predictor = JobPredictor.load(model)
    for prefix, pairs in ((PARAMETER_PREFIX, parameter), (ENVIRONMENT_PREFIX, environment)):
        for name, text in pairs:
            given[prefix + name] = [*given.get(prefix + name, ()), text]
    if campaign and any(given.values()):
        raise InputError("--campaign gives the settings; leave out the options that set them")
    if deadline is not None:
        _require_able_to_recommend(predictor, model)
    if campaign:
        rows = predictions.predict_campaign(Campaign(campaign), predictor, stand_in, note)
    else:
        rows = predictions.predict_settings(given, predictor, stand_in, note)

    answer: Row = {"energy_is_estimate": predictor.energy_is_estimate, "predictions": rows}
    answer |= {"total": total(rows)} if campaign else {}
    answer |= {} if deadline is None else {"least_energy": least_energy(rows, deadline)}
    if as_json:
        printing.print_json(answer)
    else:
        _print_answer(answer, predictor, deadline)
    if deadline is not None and not answer["least_energy"]:
        return printing.fail(why_none_meets_deadline(rows, deadline))
    return SUCCESS


def _require_able_to_recommend(predictor: JobPredictor, model: Path) -> None:
    """Raise `InputError` if a job model lacks what `--deadline` needs: energy, and job outcomes."""
    if "energy" not in predictor.models:
        raise InputError("the model was trained on jobs without energy, which --deadline needs")
    if predictor.outcomes is None:
        raise InputError(
            f"some training jobs of {model} failed, and its older format does not record which, "
            "so it cannot recommend a configuration; train it again"
        )


def _print_answer(answer: Row, predictor: JobPredictor, deadline: float | None) -> None:
    """Print the text output of `predict jobs`: a table or totals, and any recommendation."""
    rows = answer["predictions"]
    settings = [key for key in rows[0] if key in SETTINGS or is_extra_setting(key)]
    keys = [key for key in settings if len({row[key] for row in rows}) > 1]
    keys = keys or ["solver" if rows[0]["solver"] else "command"]
    if "total" in answer:
        prediction_text.print_totals(rows, predictor)
    else:
        usual = {name: DIMENSIONS[name].default for name in EXTRA_SETTINGS}
        known = (k for k in settings if k not in keys and rows[0][k] not in (None, usual.get(k)))
        fixed = (f"{key} {printing.cell_of_column(key, rows[0][key])}" for key in known)
        print(f"Predictions with 90% intervals, for {', '.join(fixed)}")
        print(f"Trained on {predictor.origin.describe()}")
        columns = [target_named(name).column for name in predictor.models]
        titles = prediction_text.headings(predictor)
        lines = [
            [*(row[k] for k in keys), *(prediction_text.interval(row[c]) for c in columns)]
            for row in rows
        ]
        prediction_text.print_with_cautions(
            [*keys, *(titles[column] for column in columns)], lines, rows
        )
    if best := answer.get("least_energy"):
        chosen = ", ".join(f"{key} {printing.cell_of_column(key, best[key])}" for key in keys)
        print(f"Least energy within {deadline:g} s: {chosen}")
