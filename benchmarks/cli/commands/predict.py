from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.job_predictor import JobPredictor, least_energy, total
from solvemeter.benchmarks.campaign.predictions import SETTINGS, of_campaign, of_settings
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import cell, counted, note, number
from solvemeter.benchmarks.exit_codes import SUCCESS
from solvemeter.errors import InputError
from solvemeter.harness.storage.atomic import require_not_input
from solvemeter.harness.storage.configuration import DIMENSIONS


@click.group("predict")
def command() -> None:
    """Use a model that solvemeter train saved.

    \b
    solvemeter predict jobs model.json --size 30000 --deadline 120
    solvemeter predict ipc ipc.json trace.prv -o predicted.prv
    """


@command.command(short_help="The energy, runtime and power of jobs that have not run.")
@click.argument("model", type=options.PATH)
@options.stacked(
    *(
        click.option(
            *DIMENSIONS[name].flags, type=options.click_type(DIMENSIONS[name]), multiple=True
        )
        for name in SETTINGS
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
    if campaign:
        asked = of_campaign(campaign, predictor, note)
    else:
        asked = of_settings(given, predictor, note)
    predictions = predictor.predict(asked)
    warnings = list(dict.fromkeys(text for row in predictions for text in row["warnings"]))
    for text in [*(f"in training, {each}" for each in predictor.notes), *warnings]:
        note(text)

    answer: Row = {"energy_is_estimate": predictor.energy_is_estimate, "predictions": predictions}
    answer |= {"total": total(predictions)} if campaign else {}
    answer |= {} if deadline is None else {"least_energy": least_energy(predictions, deadline)}
    if as_json:
        printing.print_json(answer)
    else:
        _print_answer(answer, deadline)
    if deadline is not None and not answer["least_energy"]:
        return printing.fail(f"no configuration is expected to end within {deadline:g} s")
    return SUCCESS


@command.command(short_help="The IPC and duration of each burst of a trace.")
@click.argument("model", type=options.PATH)
@click.argument("trace", type=options.PATH)
@options.output_option("The .prv to write, with its .pcf and .row.", required=True)
@options.force_option
@options.json_option
def ipc(model: Path, trace: Path, output: Path, force: bool, as_json: bool) -> None:
    """Copy a Paraver trace, or a run, adding predicted IPC, predicted duration and error."""
    from solvemeter.analysis.models.ipc import IpcModel
    from solvemeter.analysis.models.ipc_annotation import annotate

    require_not_input(output, [trace, model])
    result = annotate(IpcModel.load(model), trace, output, force)
    if as_json:
        printing.print_json(result)
        return
    errors = (number(result[key], "%") for key in ("per_burst", "time_weighted", "total_time"))
    error = "{} per burst, {} weighted by time, {} of total useful time".format(*errors)
    facts = {"Bursts": f"{result['bursts']:,}", "Error": error, "File": result["output"]}
    printing.print_facts(facts.items())


def _print_answer(answer: Row, deadline: float | None) -> None:
    def interval(figures: Row) -> str:
        bounds = f" ({number(figures['low'])} to {number(figures['high'])})"
        return number(figures["predicted"]) + (bounds if figures["low"] else "")

    def heading(name: str) -> str:
        estimate = ", of estimates" if name == "energy" and answer["energy_is_estimate"] else ""
        return f"{TARGETS[name].title} ({TARGETS[name].unit}{estimate})"

    rows = answer["predictions"]
    keys = [key for key in SETTINGS if len({row[key] for row in rows}) > 1] or ["solver"]
    if "total" in answer:
        print(f"Predicted totals of {counted(len(rows), 'job')}, with summed 90% intervals")
        totals = {name: answer["total"][TARGETS[name].column] for name in ("energy", "runtime")}
        printing.print_facts((heading(name), interval(each)) for name, each in totals.items())
    else:
        known = (key for key in SETTINGS if key not in keys and rows[0][key] is not None)
        fixed = (f"{key} {cell(rows[0][key])}" for key in known)
        print(f"Predictions with 90% intervals, for {', '.join(fixed)}")
        names = [name for name, target in TARGETS.items() if rows[0][target.column]["predicted"]]
        columns = [TARGETS[name].column for name in names]
        lines = [[*(row[k] for k in keys), *(interval(row[c]) for c in columns)] for row in rows]
        printing.print_plain_table([*keys, *map(heading, names)], lines)
    if best := answer.get("least_energy"):
        settings = ", ".join(f"{key} {cell(best[key])}" for key in keys)
        print(f"Least energy within {deadline:g} s: {settings}")
