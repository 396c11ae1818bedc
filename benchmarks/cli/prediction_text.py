"""Printing predictions of jobs, for `predict jobs` and `campaign plan`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.jobs.predictor import (
    EXPECTED_TO_SOLVE,
    KNOWN_TO_FIT,
    NODE_HOURS,
    JobPredictor,
)
from solvemeter.analysis.models.jobs.targets import is_estimate, target_named
from solvemeter.analysis.models.jobs.totals import SUMMED, has_prediction, total, wall_seconds
from solvemeter.analysis.models.threads import one_native_thread
from solvemeter.benchmarks.campaign import predictions
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers.base import clock
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import counted, note, number


def interval(prediction: Row) -> str:
    """Format a predicted value, followed by its interval in brackets if it has one."""
    bounds = f" ({number(prediction['low'])} to {number(prediction['high'])})"
    return number(prediction["predicted"]) + (bounds if prediction["low"] is not None else "")


def headings(predictor: JobPredictor) -> dict[str, str]:
    """Return the table heading for each predicted quantity, by the name of its column."""
    titles = {NODE_HOURS: "Node-hours"}
    for name in (*TARGETS, *predictor.models):
        target, caveat = target_named(name), is_estimate(name, predictor.energy_is_estimate)
        unit = ", ".join(filter(None, [target.unit, "from CPU time" * caveat]))
        titles[target.column] = f"{target.title} ({unit})" if unit else target.title
    return titles


def _caution(prediction: Row) -> str:
    """Return the warning for a prediction's table row, such as "expected to fail", or else ""."""
    marks = {False: ["expected to fail"], None: ["may fail"], True: []}[
        prediction[EXPECTED_TO_SOLVE]
    ]
    if not has_prediction(prediction):
        marks.append("no prediction")
    elif not prediction[KNOWN_TO_FIT]:
        marks.append("may lack cores")
    return ", ".join(marks)


def print_with_cautions(titles: Sequence[str], lines: list[list[Any]], rows: list[Row]) -> None:
    """Print a table of predictions, adding a column of cautions if any prediction has one.

    `lines` has the table's cells, and `rows` has the corresponding predictions.
    """
    if any(cautions := list(map(_caution, rows))):
        titles = [*titles, "Caution"]
        lines = [[*line, text] for line, text in zip(lines, cautions, strict=True)]
    printing.print_plain_table(titles, lines)


def print_totals(rows: list[Row], predictor: JobPredictor, stderr: bool = False) -> None:
    """Print the summed energy, runtime and node-hours of predicted jobs, with summed intervals.

    There are no totals if any job lacks a prediction.
    """
    totals = total(rows)
    title = f"Predicted totals of {counted(totals['jobs'], 'job')}, with summed 90% intervals"
    printing.console(stderr).print(title)
    titles = headings(predictor)
    facts = [("Trained on", predictor.origin.describe())]
    facts += [(titles[column], interval(totals[column])) for column in SUMMED]
    if lacking := totals["jobs_without_figure"]:
        facts.append(("No prediction", f"{counted(lacking, 'job')}, so there are no totals"))
    if failing := totals["jobs_expected_to_fail"]:
        facts.append(("Expected to fail", counted(failing, "job")))
    printing.print_facts(facts, stderr)


def print_plan(
    campaign: Campaign, model: Path, stand_in: str | None, keys: Sequence[str], as_json: bool
) -> None:
    """Print a campaign's jobs with their predicted costs and proposed wall times, and the totals.

    `model` is the file of a job model. `stand_in` is the value of `--stand-in`, which names the
    model's source to allow its use for another machine or implementation. `keys` are the settings
    to show as columns. With `as_json`, the jobs are printed as JSON, and the totals go to standard
    error.
    """
    with one_native_thread():
        predictor = JobPredictor.load(model)
        rows = predictions.predict_campaign(campaign, predictor, stand_in, note)
    limits = list(map(wall_seconds, rows))
    if None in limits:
        jobs = counted(limits.count(None), "job")
        note(f"no wall time is proposed for {jobs} without an interval, or expected to fail")
    allowed = campaign.settings.site.wall_time
    if longer := [limit for limit in limits if limit and limit > allowed]:
        note(
            f"site.wall_time is {clock(allowed)}, and more is proposed for "
            f"{counted(len(longer), 'job')}: up to {clock(max(longer))}"
        )
    if as_json:
        label = {"energy_is_estimate": predictor.energy_is_estimate}
        pairs = zip(rows, limits, strict=True)
        printing.print_json([row | label | {"wall_time_seconds": limit} for row, limit in pairs])
    else:
        titles = headings(predictor)
        columns = TARGETS["runtime"].column, TARGETS["energy"].column
        lines = [
            [
                n,
                *(row[k] for k in keys),
                *(interval(row[c]) for c in columns),
                limit and clock(limit),
            ]
            for n, (row, limit) in enumerate(zip(rows, limits, strict=True), 1)
        ]
        predicted = (f"Predicted {titles[c][0].lower()}{titles[c][1:]}" for c in columns)
        print_with_cautions(["job", *keys, *predicted, "Proposed wall time"], lines, rows)
    print_totals(rows, predictor, stderr=as_json)
