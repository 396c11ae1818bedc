"""What held-out bursts say of a fit: which form predicts best, and how wide an interval must be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.models import ipc_folds, ipc_trees
from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.ipc_bursts import evenly_by_application
from solvemeter.analysis.models.ipc_concurrency import ConcurrencyReach
from solvemeter.analysis.models.ipc_fit import Fit, Recipe
from solvemeter.analysis.models.ipc_folds import Split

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
    reach: ConcurrencyReach


def calibrate(bursts: pl.DataFrame, recipes: Sequence[Recipe]) -> Choice:
    """Choose among the recipes and forms by their errors on held-out traces and applications."""
    unseen = None
    # Within one application, a phase that slows with more ranks can pass for contention in all
    # phases, so held-out bursts must show that contention helps. With several it is always fitted.
    if bursts["application"].n_unique() > 1:
        recipes = recipes[-1:]
        unseen = _for_unseen_applications(bursts, recipes[0])
    splits = list(ipc_folds.splits(bursts, ipc_folds.within_applications(bursts)))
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
    folds = ipc_folds.by_column(bursts, "application", _APPLICATION_FOLDS)
    splits = list(ipc_folds.splits(bursts, folds))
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
    trees = ipc_trees.fit_plain(train, recipe.features)
    return test["ipc"].log().to_numpy() - ipc_trees.apply(trees, test, recipe.features)


def _factor(bursts: pl.DataFrame, errors: np.ndarray, cases: int) -> float:
    weightings = evenly_by_application(bursts), evenly_by_application(bursts, pl.col("stands_for"))
    widths = (covering_quantile(abs(errors), cases, w) for w in weightings)
    return float(np.exp(max(widths)))
