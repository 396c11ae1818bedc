"""Calibrating the IPC model on held-out bursts: its form, and the width of its intervals.

Neighbouring bursts are near copies of each other, so the folds hold out whole applications, whole
traces or contiguous parts of a trace, and never random rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, TIME, balanced_weights
from solvemeter.analysis.models.ipc.fit import Fit, Recipe, apply_trees, fit_plain

_FOLDS = 4
#: The bursts to train on, and those to test on.
Split = tuple[pl.DataFrame, pl.DataFrame]

#: For each kind of model, the weights of the trees' correction to choose from, for an application
#: that was trained on.
_KNOWN_TREE_WEIGHTS = {"default": (0, 0.5, 1), "stack": (0,), "xgboost": (1,)}
#: The weights for any other application. A tree's split could lie anywhere in the gap between two
#: training applications, so most of its correction there is chance.
_UNSEEN_TREE_WEIGHTS = _KNOWN_TREE_WEIGHTS | {"default": (0, 0.25)}
#: The weights of the plain trees, which predict without the CPI stack, to choose from.
_PLAIN_WEIGHTS = (0, 0.5, 1)
#: On a run unlike the training runs, the stack's fitted costs can give a prediction that is far
#: off, while plain trees stay among the IPCs that they saw. So the stack keeps its weight only if
#: its error is smaller by this fraction.
_STACK_MUST_WIN_BY = 0.1
_APPLICATION_FOLDS = 5
#: The conformal quantile assumes at least this many applications. With fewer, it would be the error
#: of the single worst burst.
_MIN_APPLICATIONS = 20

#: The lowest and the highest node concurrency of each application.
_Ranges = dict[str, list[float]]

#: The fraction of the time that is ignored at each end of a concurrency range. A run on eight ranks
#: has moments with one rank computing, but they show little about a run on one rank.
_IGNORED_TIME_FRACTION = 0.01
#: The limits of the exponents with which intervals widen. Once memory bandwidth is saturated, the
#: IPC is inversely proportional to the concurrency. Saturation can begin just above the training
#: data, so half of that exponent is always allowed for.
_MIN_GROWTH_ABOVE, _MIN_GROWTH_BELOW, _MAX_GROWTH = 0.5, 0.1, 1.0
#: Nearer to the range than this ratio, an error is noise rather than the effect of concurrency.
_MIN_INFORMATIVE_RATIO = 1.5


@dataclass(frozen=True)
class Calibration:
    """The weights with which the IPC model combines its parts, and the width of its intervals.

    `tree_share` is the fraction of the trees' correction that is applied to the CPI stack.
    `plain_share` is the weight of the plain trees in a geometric mean with that corrected stack.
    The interval from a prediction divided by `factor` to the prediction multiplied by it should
    contain the measured IPC for 90% of the time and of the bursts. `factor` is None if no bursts
    could be held out, and there are then no intervals.
    """

    tree_share: float
    factor: float | None
    plain_share: float = 0


@dataclass(frozen=True)
class ConcurrencyRanges:
    """The node concurrencies seen in training, and how fast intervals widen outside them.

    A burst that is outside its application's range by a ratio r has its interval's factor
    multiplied by r to the power of `growth_below` or `growth_above`.
    """

    ranges: _Ranges
    growth_below: float = _MIN_GROWTH_BELOW
    growth_above: float = _MIN_GROWTH_ABOVE

    @classmethod
    def fit(
        cls, bursts: pl.DataFrame, splits: Sequence[Split], errors: np.ndarray
    ) -> "ConcurrencyRanges":
        """Find each application's concurrency range, and how fast intervals widen outside it.

        The widening is fitted to the test bursts that lie outside the range of their split's
        training bursts. `errors` are the absolute logarithmic errors of the test bursts of all
        `splits`, in order.
        """
        if not splits:
            return cls(_ranges_of(bursts))
        tested = pl.concat([test for _, test in splits])
        distances = np.concatenate([_distances(_ranges_of(train), test) for train, test in splits])
        weights = balanced_weights(tested)
        growth_below = max(_MIN_GROWTH_BELOW, _covering_growth(errors, -distances, weights))
        growth_above = max(_MIN_GROWTH_ABOVE, _covering_growth(errors, distances, weights))
        return cls(_ranges_of(bursts), growth_below, growth_above)

    def widening(self, bursts: pl.DataFrame) -> np.ndarray:
        """Return the factor by which each burst's interval widens, which is 1 inside the range."""
        distances = _distances(self.ranges, bursts)
        growths = np.where(distances > 0, self.growth_above, self.growth_below)
        return np.exp(growths * abs(distances))


@dataclass(frozen=True)
class _Choice:
    """The chosen recipe of an IPC model, with its calibrations and its concurrency ranges.

    `known` applies to the applications in the training data, and `unseen` to any other.
    """

    recipe: Recipe
    known: Calibration
    unseen: Calibration
    reach: ConcurrencyRanges


def calibrate(bursts: pl.DataFrame, recipes: Sequence[Recipe]) -> _Choice:
    """Choose the IPC model's recipe, weights and interval widths by errors on held-out bursts.

    The `recipes` compete only if the bursts are of one application. Otherwise the last is used.
    """
    unseen = None
    # Within one application, a phase that slows with more ranks can pass for contention in all
    # phases, so held-out bursts must show that contention helps. With several it is always fitted.
    if bursts["application"].n_unique() > 1:
        recipes = recipes[-1:]
        unseen = _for_unseen_applications(bursts, recipes[0])
    splits = list(split_by_fold(bursts, folds_within_applications(bursts)))
    recipe, known, errors = _for_known_applications(splits, recipes)
    unseen = unseen or _from_spread_of_ipc(bursts, known)
    return _Choice(recipe, known, unseen, ConcurrencyRanges.fit(bursts, splits, errors))


def folds_by_column(bursts: pl.DataFrame, column: str, max_folds: int) -> np.ndarray:
    """Return a fold number for each burst, with one fold for each value in `column`.

    If there are more than `max_folds` values, some share a fold.
    """
    return (bursts[column].rank("dense").to_numpy() - 1) % max_folds


def folds_within_applications(bursts: pl.DataFrame) -> np.ndarray:
    """Return a fold number for each burst, such that each application is spread over the folds.

    An application is divided by whole traces or, if it has only one, into contiguous parts.
    """
    trace = pl.col("trace")
    segment = pl.int_range(pl.len()) * _FOLDS // pl.len()
    part = pl.when(trace.n_unique() > 1).then(trace.rank("dense")).otherwise(segment)
    fold = (part.over("application") + pl.col("application").rank("dense")) % _FOLDS
    return bursts.select(fold).to_series().to_numpy()


def split_by_fold(bursts: pl.DataFrame, folds: np.ndarray) -> Iterator[Split]:
    """Yield the training and the test bursts for each fold that leaves some bursts to train on."""
    for fold in np.unique(folds):
        if not (is_test := folds == fold).all():
            yield bursts.filter(~is_test), bursts.filter(is_test)


def _for_known_applications(
    splits: Sequence[Split], recipes: Sequence[Recipe]
) -> tuple[Recipe, Calibration, np.ndarray]:
    """Choose the recipe and calibration for applications that are in the training data.

    The recipe with the least error on the test bursts of `splits` wins. The third result is the
    absolute logarithmic error of each of those bursts.
    """
    if not splits:
        return recipes[0], Calibration(_KNOWN_TREE_WEIGHTS[recipes[0].kind][0], None), np.empty(0)
    recipe, tree_share, errors = _best_stack_with_trees(splits, recipes, is_known=True)
    tested, plain_share = pl.concat([test for _, test in splits]), 0.0
    if recipe.kind == "default" and recipe.features:
        plain_errors = np.concatenate([_errors_of_plain_trees(*each, recipe) for each in splits])
        mixed = {share: (1 - share) * errors + share * plain_errors for share in _PLAIN_WEIGHTS}
        weights = balanced_weights(tested)
        means = {share: weights @ abs(each) for share, each in mixed.items()}
        good_enough = min(means.values()) * (1 + _STACK_MUST_WIN_BY)
        plain_share = max(share for share, mean in means.items() if mean <= good_enough)
        errors = mixed[plain_share]
    factor = _interval_factor(tested, errors, len(tested))
    return recipe, Calibration(tree_share, factor, plain_share), abs(errors)


def _for_unseen_applications(bursts: pl.DataFrame, recipe: Recipe) -> Calibration:
    """Return the calibration for new applications, found by holding out whole applications."""
    folds = folds_by_column(bursts, "application", _APPLICATION_FOLDS)
    splits = list(split_by_fold(bursts, folds))
    _, tree_share, errors = _best_stack_with_trees(splits, [recipe], is_known=False)
    tested = pl.concat([test for _, test in splits])
    cases = max(tested["application"].n_unique(), _MIN_APPLICATIONS)
    return Calibration(tree_share, _interval_factor(tested, errors, cases))


def _from_spread_of_ipc(bursts: pl.DataFrame, known: Calibration) -> Calibration:
    """Return the calibration for new applications when training had only one application.

    No application can be held out, so the interval is made wide enough to cover 90% of the training
    `bursts` around their mean IPC. `known` is the calibration for the trained application. The
    result has its tree weight, an interval at least as wide (or none, if `known` has none), and no
    weight for the plain trees.
    """
    logarithms = bursts["ipc"].log().to_numpy()
    middle = np.average(logarithms, weights=balanced_weights(bursts))
    factor = known.factor and max(
        known.factor, _interval_factor(bursts, logarithms - middle, len(bursts))
    )
    return Calibration(known.tree_share, factor)


def _best_stack_with_trees(
    splits: Sequence[Split], recipes: Sequence[Recipe], is_known: bool
) -> tuple[Recipe, float, np.ndarray]:
    """Return the recipe and tree weight with the least mean error, and their logarithmic errors.

    The tree weight is the fraction of the trees' correction that is applied to the CPI stack. The
    errors are ln(measured IPC / predicted IPC), one for each test burst of `splits`. `is_known` is
    whether the test bursts' applications were trained on. On a tie, the earlier recipe and the
    smaller weight win.
    """
    shares = (_KNOWN_TREE_WEIGHTS if is_known else _UNSEEN_TREE_WEIGHTS)[recipes[0].kind]
    tested = pl.concat([test for _, test in splits])
    errors: dict[tuple[Recipe, float], np.ndarray] = {}
    for recipe in recipes:
        fits = [(Fit.of(train, recipe), test) for train, test in splits]
        stack_ipc = np.concatenate([fit.stack_ipc(test) for fit, test in fits])
        corrections = np.concatenate([fit.corrections(test, is_known) for fit, test in fits])
        residuals = np.log(tested["ipc"].to_numpy() / stack_ipc)
        errors |= {(recipe, share): residuals - share * corrections for share in shares}
    weights = balanced_weights(tested)
    recipe, share = min(errors, key=lambda choice: weights @ abs(errors[choice]))
    return recipe, share, errors[recipe, share]


def _errors_of_plain_trees(train: pl.DataFrame, test: pl.DataFrame, recipe: Recipe) -> np.ndarray:
    trees = fit_plain(train, recipe.features)
    return test["ipc"].log().to_numpy() - apply_trees(trees, test, recipe.features)


def _interval_factor(bursts: pl.DataFrame, errors: np.ndarray, cases: int) -> float:
    """Return the factor f for which IPC / f to IPC · f covers 90% of the bursts and of their time.

    IPC is the predicted value, and every application weighs the same. `errors` has each burst's
    logarithmic error, and `cases` is how many of them are independent.
    """
    weightings = balanced_weights(bursts), balanced_weights(bursts, pl.col("stands_for"))
    widths = (covering_quantile(abs(errors), cases, w) for w in weightings)
    return float(np.exp(max(widths)))


def _ranges_of(bursts: pl.DataFrame) -> _Ranges:
    """Return the range of node concurrency in which each application spent 98% of its time."""
    levels = [_IGNORED_TIME_FRACTION, 1 - _IGNORED_TIME_FRACTION]
    known = bursts.drop_nulls(CONCURRENCY).select("application", CONCURRENCY, time=TIME)
    return {
        str(application): np.quantile(
            own[CONCURRENCY].to_numpy(),
            levels,
            weights=own["time"].to_numpy(),
            method="inverted_cdf",
        ).tolist()
        for (application,), own in known.group_by("application", maintain_order=True)
    }


def _distances(ranges: _Ranges, bursts: pl.DataFrame) -> np.ndarray:
    """Return the logarithmic distance of each burst's concurrency from its application's range.

    The distance is positive above the range, negative below it and 0 inside it or if the
    concurrency is unknown. An application that training did not see gets the range of all
    applications together.
    """
    if not ranges or CONCURRENCY not in bursts.columns:
        return np.zeros(len(bursts))
    lowest = {application: ends[0] for application, ends in ranges.items()}
    highest = {application: ends[1] for application, ends in ranges.items()}
    application, concurrency = pl.col("application"), pl.col(CONCURRENCY).cast(pl.Float64).clip(1)
    nearest = concurrency.clip(
        application.replace_strict(lowest, default=min(lowest.values()), return_dtype=pl.Float64),
        application.replace_strict(highest, default=max(highest.values()), return_dtype=pl.Float64),
    )
    return bursts.select((concurrency / nearest.clip(1)).log().fill_null(0)).to_series().to_numpy()


def _covering_growth(errors: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> float:
    """Return how fast intervals must widen to cover 90% of the errors far outside a range.

    The result is an exponent of the ratio by which a burst's node concurrency is outside its
    training range. `distances` are the logarithms of those ratios, and `errors` are absolute
    logarithmic errors. The result is at most 1, and is 0 if hardly any bursts are far outside.
    """
    is_far = distances >= np.log(_MIN_INFORMATIVE_RATIO)
    if weights[is_far].sum() <= 2 * _IGNORED_TIME_FRACTION * weights.sum():
        return 0.0  # These are only the stray moments that the ranges leave out.
    growths = errors[is_far] / distances[is_far]
    return min(_MAX_GROWTH, covering_quantile(growths, len(growths), weights[is_far]))
