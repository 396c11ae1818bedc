"""Measure how often the intervals of `advise` hold at sizes and rank counts that it has not seen.

STUDY is the dataset that `solvemeter import c6enpls` writes. For each split, `advise` learns from a
part of the study's unprotected solves and predicts the others, for both solvers, precisions and
placements. Run it from the checkout's root:

    python -m benchmarks.figures.advice_extrapolation study.h5
"""

from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean, median

import click
import polars as pl

from solvemeter.analysis.jobs.columns import Where, read_matching
from solvemeter.analysis.models.advice.evidence import POINT, read_evidence
from solvemeter.analysis.models.advice.question import Question
from solvemeter.analysis.models.advice.recommendation import advise
from solvemeter.analysis.uncertainty import Estimate
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.planner import SolverPlanner
from solvemeter.errors import InputError

#: Says whether `advise` may learn from a size and rank count. It is tested on all others.
Split = Callable[[int, int], bool]
SPLITS: dict[str, Split] = {
    "64 and 100 ranks": lambda size, ranks: ranks <= 100,
    "64 to 144 ranks": lambda size, ranks: ranks <= 144,
    "64 to 256 ranks": lambda size, ranks: ranks <= 256,
    "256 to 576 ranks": lambda size, ranks: ranks >= 256,
    "64 and 576 ranks": lambda size, ranks: ranks in (64, 576),
    "n up to 15,840": lambda size, ranks: size <= 15_840,
    "n up to 21,120": lambda size, ranks: size <= 21_120,
    "n from 26,400": lambda size, ranks: size >= 26_400,
    "n up to 21,120 on 64 to 144 ranks": lambda size, ranks: size <= 21_120 and ranks <= 144,
}
#: The study's clock ticks in whole seconds, so shorter solves can test nothing.
_MIN_SECONDS = 3
_NO_FAILURES_SECONDS = 1e12


def held_out(
    study: Path, where: Where, is_training: Split
) -> Iterator[tuple[Estimate | None, float]]:
    """Yield the predicted and the measured seconds for each held-out size and rank count.

    `advise` learns from the study's unprotected solves that match `where` and `is_training`, and
    predicts the others. The prediction is None where it refuses. The measured time is a mean over
    the solves, and means below `_MIN_SECONDS` are skipped.
    """
    where = [*where, ("tolerance", "0"), ("status", "completed")]
    jobs = read_matching([study], [*POINT, "solve_seconds"], where)
    points = jobs.group_by(POINT).agg(pl.mean("solve_seconds")).sort(POINT).rows()
    training = [point[:2] for point in points if is_training(*point[:2])]
    where += {
        (name, str(value)) for point in training for name, value in zip(POINT, point, strict=True)
    }
    evidence = read_evidence([study], where, SolverPlanner())
    for size, ranks, seconds in points:
        if not is_training(size, ranks) and seconds >= _MIN_SECONDS:
            try:
                advice = advise(evidence, Question(size, ranks, _NO_FAILURES_SECONDS))
            except InputError:
                yield None, seconds
            else:
                yield advice.options["none"].seconds, seconds


def _row(name: str, cases: list[tuple[Estimate | None, float]]) -> list[str | int | float]:
    answered = [(each.value, each.low or 0, each.high or 0, true) for each, true in cases if each]
    held = fmean(low <= true <= high for _, low, high, true in answered)
    error = median(abs(value / true - 1) for value, _, _, true in answered)
    width = median(high / low for _, low, high, _ in answered)
    return [name, len(answered), len(cases) - len(answered), f"{held:.1%}", f"{error:.1%}", width]


@click.command(help=__doc__)
@click.argument("study", type=click.Path(exists=True, path_type=Path))
def main(study: Path) -> None:
    axes = {
        "solver": ("scalapack", "ime"),
        "precision": ("double", "single"),
        "placement": ("fill", "span"),
        "condition": ("1",),
    }
    wheres = [list(zip(axes, values, strict=True)) for values in product(*axes.values())]
    cases = {
        name: [case for where in wheres for case in held_out(study, where, is_training)]
        for name, is_training in SPLITS.items()
    }
    cases["All"] = [case for each in cases.values() for case in each]
    headings = ["Learnt from", "Answered", "Refused", "Inside", "Median error", "Median high / low"]
    printing.print_table(headings, [_row(*each) for each in cases.items()])


if __name__ == "__main__":
    main()
