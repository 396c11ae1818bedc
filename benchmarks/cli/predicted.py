"""Predictions of jobs, as `predict` and `campaign plan` print them."""

from collections.abc import Sequence
from pathlib import Path

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.job_predictor import NODE_HOURS, JobPredictor, total, wall_seconds
from solvemeter.benchmarks.campaign import predictions
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers.base import clock
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.cli.printing import counted, note, number


def interval(figures: Row) -> str:
    bounds = f" ({number(figures['low'])} to {number(figures['high'])})"
    return number(figures["predicted"]) + (bounds if figures["low"] else "")


def headings(energy_is_estimate: bool) -> dict[str, str]:
    """By column."""
    caveats = {"energy": ", of estimates"} if energy_is_estimate else {}
    titles = {t.column: f"{t.title} ({t.unit}{caveats.get(n, '')})" for n, t in TARGETS.items()}
    return titles | {NODE_HOURS: "Node-hours"}


def print_totals(rows: list[Row], energy_is_estimate: bool, stderr: bool = False) -> None:
    totals = total(rows)
    title = f"Predicted totals of {counted(totals.pop('jobs'), 'job')}, with summed 90% intervals"
    printing.console(stderr).print(title)
    titles = headings(energy_is_estimate)
    printing.print_facts(((titles[c], interval(each)) for c, each in totals.items()), stderr)


def print_plan(campaign: Campaign, model: Path, keys: Sequence[str], as_json: bool) -> None:
    """`keys` are the settings to list."""
    predictor = JobPredictor.load(model)
    rows = predictions.answer(predictor, predictions.of_campaign(campaign, predictor, note), note)
    limits = list(map(wall_seconds, rows))
    if None in limits:
        note(
            f"{counted(limits.count(None), 'job')} without an interval, and so without a wall time"
        )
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
        titles = headings(predictor.energy_is_estimate)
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
        printing.print_plain_table(["job", *keys, *predicted, "Proposed wall time"], lines)
    print_totals(rows, predictor.energy_is_estimate, stderr=as_json)
