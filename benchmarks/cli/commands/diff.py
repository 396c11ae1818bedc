"""`solvemeter diff`: comparing time and energy before and after a change."""

from pathlib import Path

import click

from solvemeter.analysis.comparison import gate
from solvemeter.analysis.comparison.changes import PROVENANCE, Change, Comparison, compare
from solvemeter.analysis.comparison.gate import outcome_regressions
from solvemeter.analysis.comparison.matching import Matched, read_sides
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.jobs.schema import Row
from solvemeter.benchmarks.cli import options, printing
from solvemeter.errors import JOB_FAILED, SUCCESS, InputError

_MAX_LISTED = 10


@click.command("diff")
@click.argument("before", type=options.PATH)
@click.argument("after", type=options.PATH)
@click.option(
    "--fail-if-slower",
    "allowed_percent",
    type=options.number_between(0, 1e6),
    metavar="PERCENT",
    help="Exit with 1 if a time or a phase is significantly slower, and by more than this "
    "percentage, or if a configuration finishes less often. Exit with 2 if the jobs are too few "
    "or too noisy to decide. By default, the result does not affect the exit code.",
)
@options.where_option
@options.json_option
def command(
    before: Path, after: Path, allowed_percent: float | None, where: Where, as_json: bool
) -> int:
    """Compare time and energy before and after a change.

    BEFORE and AFTER are each a dataset, a run, or a directory of such files. For each configuration
    that both have, this prints the ratio of after to before, with a 95% interval, for the time, the
    energy and a program's phases. It also lists differences in provenance, such as the BLAS or MPI.
    """
    sides = read_sides((before, after), where, PROVENANCE)
    matched = Matched.of(*sides)
    broken = list(outcome_regressions(matched))
    try:
        comparison = compare(sides, matched)
    except InputError as error:
        if allowed_percent is None or not broken:
            raise
        printing.note(str(error))
        if as_json:
            printing.print_json([])
        return _fail(broken)
    for text in comparison.notes:
        printing.note(text)
    if as_json:
        printing.print_json([_change_row(change, comparison) for change in comparison.changes])
        for name, (old, new) in comparison.provenance.items():
            printing.note(f"{name} was {old}, and is {new}")
    else:
        _print_comparison(comparison)
    if allowed_percent is not None:
        return _gate(comparison, matched, broken, allowed_percent)
    for text in _first_few(broken):
        printing.note(text)
    return SUCCESS


def _change_row(change: Change, comparison: Comparison) -> Row:
    """Return one change as a row of `diff --json`."""
    ratio, (jobs_before, jobs_after) = change.ratio, change.jobs
    return {
        **{"configuration": change.configuration, "metric": change.metric, "ratio": ratio.value},
        **{"low": ratio.low, "high": ratio.high, "verdict": ratio.verdict},
        **{"n_before": jobs_before, "n_after": jobs_after, "is_estimate": change.is_estimate},
        **{"caveat": change.caveat, "provenance": comparison.provenance},
        **{"phase": change.phase, "conditions": change.conditions},
    }


def _print_comparison(comparison: Comparison) -> None:
    rows = [
        [
            printing.cell(change.label),
            change.metric_label + " (estimate)" * change.is_estimate,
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


def _gate(
    comparison: Comparison, matched: Matched, broken: list[str], allowed_percent: float
) -> int:
    """Apply `--fail-if-slower` to a comparison, print any failures, and return the exit code.

    `broken` has a message for each configuration that finishes less often than before. Those fail,
    as do significant slowdowns of more than `allowed_percent`. Raise `InputError` if nothing fails
    but the jobs cannot show whether some configuration is slower.
    """
    allowed_ratio, failures = 1 + allowed_percent / 100, broken
    if slower := gate.slowdowns(comparison.changes, allowed_ratio):
        count = printing.counted(len({change.number for change in slower}), "configuration")
        cause = f"{count} became more than {allowed_percent:g}% slower"
        failures = [f"{cause}; the worst is {_describe_change(slower[0])}", *broken]
    if failures:
        return _fail(failures)
    if causes := list(gate.undecided_reasons(comparison, matched, allowed_ratio)):
        more = f" (and {len(causes) - 1:,} more)" if causes[1:] else ""
        raise InputError(printing.cell(f"--fail-if-slower cannot judge {causes[0]}{more}"))
    if doubts := gate.unresolved_rises(comparison.changes, allowed_ratio):
        printing.note(
            f"the largest rise is within the noise, and needs more repetitions to resolve: "
            f"{_describe_change(doubts[0])}"
        )
    return SUCCESS


def _describe_change(change: Change) -> str:
    return f"{change.label}, whose {change.metric_label} is {change.ratio} times that before"


def _fail(failures: list[str]) -> int:
    """Print the first few failure messages, and return the exit code for a failure."""
    for text in _first_few(failures):
        printing.fail(text)
    return JOB_FAILED


def _first_few(texts: list[str]) -> list[str]:
    """Shorten a long list of messages, ending it with a count of those left out."""
    if len(texts) <= _MAX_LISTED:
        return texts
    return [*texts[:_MAX_LISTED], f"and {len(texts) - _MAX_LISTED:,} more configurations"]
