"""How the IPC model's intervals widen with the distance from the concurrency that training saw.

What held-out bursts say of a fit: which form predicts best, and how wide an interval must be.

Ways to hold bursts out whole. Neighbours are near copies, so none splits rows at random.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, TIME, evenly_by_application
from solvemeter.analysis.models.ipc.fit import Fit, Recipe, apply_trees, fit_plain

FOLDS = 4
#: The bursts to train on, and those to test on.
Split = tuple[pl.DataFrame, pl.DataFrame]


def by_column(bursts: pl.DataFrame, column: str, most: int) -> np.ndarray:
    """A fold for each trace or application. Beyond `most`, they share folds."""
    return (bursts[column].rank("dense").to_numpy() - 1) % most


def within_applications(bursts: pl.DataFrame) -> np.ndarray:
    """Each fold has whole traces of every application, or a stretch of one with a single trace."""
    trace = pl.col("trace")
    stretch = pl.int_range(pl.len()) * FOLDS // pl.len()
    part = pl.when(trace.n_unique() > 1).then(trace.rank("dense")).otherwise(stretch)
    fold = (part.over("application") + pl.col("application").rank("dense")) % FOLDS
    return bursts.select(fold).to_series().to_numpy()


def split_by_fold(bursts: pl.DataFrame, folds: np.ndarray) -> Iterator[Split]:
    """The bursts to train on and those to test on, for each fold that leaves both."""
    for fold in np.unique(folds):
        if not (is_test := folds == fold).all():
            yield bursts.filter(~is_test), bursts.filter(is_test)


# For each kind of model, the shares of the trees' correction that it may apply.
_KNOWN_SHARES = {"default": (0, 0.5, 1), "stack": (0,), "xgboost": (1,)}
# Between applications a split could lie anywhere, so most of that correction is chance.
_UNSEEN_SHARES = _KNOWN_SHARES | {"default": (0, 0.25)}
_PLAIN_SHARES = (0, 0.5, 1)
# On a run unlike the training runs, the stack's fitted costs can carry a prediction far off, while
# trees alone stay among the IPCs that they saw. So the stack needs a clear lead to keep its share.
_STACK_MUST_WIN_BY = 0.1
_APPLICATION_FOLDS = 5
# With few applications the conformal quantile would be the one worst burst.
_LEAST_APPLICATIONS = 20


@dataclass(frozen=True)
class Calibration:
    """The form of a prediction, and the width of its interval.

    `tree_share` is the share of the trees' correction that is applied to the stack. `plain_share`
    is the weight of trees alone in the geometric mean of theirs and that prediction. A prediction
    divided and multiplied by `factor` should hold 90% of the time and of the bursts.
    """

    tree_share: float
    factor: float | None
    plain_share: float = 0


@dataclass(frozen=True)
class Choice:
    """A recipe, calibrated for the `known` applications that trained it and for `unseen` ones."""

    recipe: Recipe
    known: Calibration
    unseen: Calibration
    reach: "ConcurrencyReach"


def calibrate(bursts: pl.DataFrame, recipes: Sequence[Recipe]) -> Choice:
    """Choose among the recipes and forms by their errors on held-out traces and applications."""
    unseen = None
    # Within one application, a phase that slows with more ranks can pass for contention in all
    # phases, so held-out bursts must show that contention helps. With several it is always fitted.
    if bursts["application"].n_unique() > 1:
        recipes = recipes[-1:]
        unseen = _for_unseen_applications(bursts, recipes[0])
    splits = list(split_by_fold(bursts, within_applications(bursts)))
    recipe, known, errors = _for_known_applications(splits, recipes)
    unseen = unseen or _from_spread_of_ipc(bursts, known)
    return Choice(recipe, known, unseen, ConcurrencyReach.fit(bursts, splits, errors))


def _for_known_applications(
    splits: Sequence[Split], recipes: Sequence[Recipe]
) -> tuple[Recipe, Calibration, np.ndarray]:
    """Return the best recipe, its calibration, and the absolute errors of the test bursts."""
    if not splits:
        return recipes[0], Calibration(_KNOWN_SHARES[recipes[0].kind][0], None), np.empty(0)
    recipe, tree_share, errors = _best_stack_with_trees(splits, recipes, is_known=True)
    tested, plain_share = pl.concat([test for _, test in splits]), 0.0
    if recipe.kind == "default" and recipe.features:
        plain_errors = np.concatenate([_errors_of_plain_trees(*each, recipe) for each in splits])
        mixed = {share: (1 - share) * errors + share * plain_errors for share in _PLAIN_SHARES}
        weights = evenly_by_application(tested)
        means = {share: weights @ abs(each) for share, each in mixed.items()}
        good_enough = min(means.values()) * (1 + _STACK_MUST_WIN_BY)
        plain_share = max(share for share, mean in means.items() if mean <= good_enough)
        errors = mixed[plain_share]
    factor = _factor(tested, errors, len(tested))
    return recipe, Calibration(tree_share, factor, plain_share), abs(errors)


def _for_unseen_applications(bursts: pl.DataFrame, recipe: Recipe) -> Calibration:
    folds = by_column(bursts, "application", _APPLICATION_FOLDS)
    splits = list(split_by_fold(bursts, folds))
    _, tree_share, errors = _best_stack_with_trees(splits, [recipe], is_known=False)
    tested = pl.concat([test for _, test in splits])
    cases = max(tested["application"].n_unique(), _LEAST_APPLICATIONS)
    return Calibration(tree_share, _factor(tested, errors, cases))


def _from_spread_of_ipc(bursts: pl.DataFrame, known: Calibration) -> Calibration:
    """Calibrate a model of one application for others, whose IPC may be any that this one had."""
    logarithms = bursts["ipc"].log().to_numpy()
    middle = np.average(logarithms, weights=evenly_by_application(bursts))
    factor = known.factor and max(known.factor, _factor(bursts, logarithms - middle, len(bursts)))
    return Calibration(known.tree_share, factor)


def _best_stack_with_trees(
    splits: Sequence[Split], recipes: Sequence[Recipe], is_known: bool
) -> tuple[Recipe, float, np.ndarray]:
    """Return the recipe and tree share of the least mean error, and its logarithmic errors.

    On a tie, the plainer recipe and the smaller share win.
    """
    shares = (_KNOWN_SHARES if is_known else _UNSEEN_SHARES)[recipes[0].kind]
    tested = pl.concat([test for _, test in splits])
    errors: dict[tuple[Recipe, float], np.ndarray] = {}
    for recipe in recipes:
        fits = [(Fit.of(train, recipe), test) for train, test in splits]
        stack_ipc = np.concatenate([fit.stack_ipc(test) for fit, test in fits])
        corrections = np.concatenate([fit.corrections(test, is_known) for fit, test in fits])
        remainders = np.log(tested["ipc"].to_numpy() / stack_ipc)
        errors |= {(recipe, share): remainders - share * corrections for share in shares}
    weights = evenly_by_application(tested)
    recipe, share = min(errors, key=lambda choice: weights @ abs(errors[choice]))
    return recipe, share, errors[recipe, share]


def _errors_of_plain_trees(train: pl.DataFrame, test: pl.DataFrame, recipe: Recipe) -> np.ndarray:
    trees = fit_plain(train, recipe.features)
    return test["ipc"].log().to_numpy() - apply_trees(trees, test, recipe.features)


def _factor(bursts: pl.DataFrame, errors: np.ndarray, cases: int) -> float:
    weightings = evenly_by_application(bursts), evenly_by_application(bursts, pl.col("stands_for"))
    widths = (covering_quantile(abs(errors), cases, w) for w in weightings)
    return float(np.exp(max(widths)))


#: The lowest and the highest node concurrency of each application.
Ranges = dict[str, list[float]]

# A run on eight ranks has moments with one rank computing. They say little of a run on one rank.
_IGNORED_SHARE_OF_TIME = 0.01
# Where the memory's bandwidth is saturated, the IPC falls as the first power of the concurrency.
# Saturation can begin just above the training data, so half of that power is always allowed for.
_LEAST_GROWTH_ABOVE, _LEAST_GROWTH_BELOW, _MOST_GROWTH = 0.5, 0.1, 1.0
# Nearer to the range than this ratio, an error is noise rather than the effect of concurrency.
_LEAST_TELLING_RATIO = 1.5


@dataclass(frozen=True)
class ConcurrencyReach:
    """The concurrencies that training saw, and the powers by which intervals widen beyond them."""

    ranges: Ranges
    growth_below: float = _LEAST_GROWTH_BELOW
    growth_above: float = _LEAST_GROWTH_ABOVE

    @classmethod
    def fit(
        cls, bursts: pl.DataFrame, splits: Sequence[Split], errors: np.ndarray
    ) -> "ConcurrencyReach":
        """Find the powers that would have covered the held-out bursts of another concurrency.

        `errors` are the absolute logarithmic errors of the test bursts of all `splits`, in order.
        """
        if not splits:
            return cls(_ranges_of(bursts))
        tested = pl.concat([test for _, test in splits])
        distances = np.concatenate([_distances(_ranges_of(train), test) for train, test in splits])
        weights = evenly_by_application(tested)
        growth_below = max(_LEAST_GROWTH_BELOW, _covering_growth(errors, -distances, weights))
        growth_above = max(_LEAST_GROWTH_ABOVE, _covering_growth(errors, distances, weights))
        return cls(_ranges_of(bursts), growth_below, growth_above)

    def widening(self, bursts: pl.DataFrame) -> np.ndarray:
        """Return the factor by which each burst's interval widens, which is 1 inside the range."""
        distances = _distances(self.ranges, bursts)
        growths = np.where(distances > 0, self.growth_above, self.growth_below)
        return np.exp(growths * abs(distances))


def _ranges_of(bursts: pl.DataFrame) -> Ranges:
    shares = [_IGNORED_SHARE_OF_TIME, 1 - _IGNORED_SHARE_OF_TIME]
    known = bursts.drop_nulls(CONCURRENCY).select("application", CONCURRENCY, time=TIME)
    return {
        str(application): np.quantile(
            own[CONCURRENCY].to_numpy(),
            shares,
            weights=own["time"].to_numpy(),
            method="inverted_cdf",
        ).tolist()
        for (application,), own in known.group_by("application", maintain_order=True)
    }


def _distances(ranges: Ranges, bursts: pl.DataFrame) -> np.ndarray:
    """Return the logarithm of how far each burst is above its range. Below it, that is negative.

    An application that training did not see has the range of all applications together.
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
    is_far = distances >= np.log(_LEAST_TELLING_RATIO)
    if weights[is_far].sum() <= 2 * _IGNORED_SHARE_OF_TIME * weights.sum():
        return 0.0  # These are only the stray moments that the ranges leave out.
    growths = errors[is_far] / distances[is_far]
    return min(_MOST_GROWTH, covering_quantile(growths, len(growths), weights[is_far]))
