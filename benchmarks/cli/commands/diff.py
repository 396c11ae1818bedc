from pathlib import Path

import click

from solvemeter.analysis.comparison.changes import Change, Comparison, compare_files
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.exit_codes import SUCCESS
from solvemeter.errors import InputError


@click.command("diff")
@click.argument("before", type=options.PATH)
@click.argument("after", type=options.PATH)
@click.option(
    "--fail-if-slower",
    "allowed_percent",
    type=options.number_between(0, 1e6),
    metavar="PERCENT",
    help="Exit with 1 if a time is resolved as higher and is up by more, or if more jobs failed.",
)
@options.where_option
@options.json_option
def command(
    before: Path, after: Path, allowed_percent: float | None, where: Where, as_json: bool
) -> int:
    """Compare two datasets: each shared configuration's time and energy, after over before."""
    comparison = compare_files(before, after, where)
    for text in comparison.notes:
        printing.note(text)
    if as_json:
        printing.print_json([_record(change, comparison) for change in comparison.changes])
        for name, (old, new) in comparison.provenance.items():
            printing.note(f"{name} was {old}, and is {new}")
    else:
        _print_comparison(comparison)
    return SUCCESS if allowed_percent is None else _gate(comparison, allowed_percent)


def _record(change: Change, comparison: Comparison) -> Row:
    ratio, (jobs_before, jobs_after) = change.ratio, change.jobs
    return {
        **{"configuration": change.configuration, "metric": change.metric, "ratio": ratio.value},
        **{"low": ratio.low, "high": ratio.high, "verdict": ratio.verdict},
        **{"n_before": jobs_before, "n_after": jobs_after, "is_estimate": change.is_estimate},
        **{"caveat": change.caveat, "provenance": comparison.provenance},
    }


def _print_comparison(comparison: Comparison) -> None:
    rows = [
        [
            printing.cell(change.label),
            change.metric + " (estimate)" * change.is_estimate,
            ", ".join(filter(None, [change.ratio.verdict, change.caveat])),
            "{}, {}".format(*change.jobs),
            str(change.ratio),
        ]
        for change in comparison.changes
    ]
    printing.print_table(["Configuration", "Metric", "Verdict", "Jobs", "After / before"], rows, 3)
    print("The 95% intervals hold for the whole table together.\n")
    if comparison.provenance:
        changed = ([name, *values] for name, values in comparison.provenance.items())
        printing.print_table(["Provenance", "Before", "After"], changed, text_columns=3)
    else:
        print("Nothing differs in provenance.")


def _gate(comparison: Comparison, allowed_percent: float) -> int:
    times = [change for change in comparison.changes if change.metric.endswith("seconds")]
    if all(change.ratio.low is None for change in times):
        raise InputError("--fail-if-slower needs repeated jobs: one alone tells nothing of noise")
    higher = (change for change in times if change.ratio.verdict == "higher")
    if slower := [change for change in higher if change.ratio.value > 1 + allowed_percent / 100]:
        worst = max(slower, key=lambda change: change.ratio.value)
        count = printing.counted(len({change.label for change in slower}), "configuration")
        cause = f"{count} became more than {allowed_percent:g}% slower"
        return printing.fail(f"{cause}; the worst is {worst.label}, at {worst.ratio} times")
    if comparison.newly_failed:
        return printing.fail(f"{printing.counted(comparison.newly_failed, 'more job')} failed")
    return SUCCESS
