"""What held-out bursts say of a fit: which of its parts help, and how wide an interval must be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.models import ipc_folds
from solvemeter.analysis.models.fitting import covering_quantile
from solvemeter.analysis.models.ipc_bursts import evenly_by_application
from solvemeter.analysis.models.ipc_fit import Fit, Recipe

# For each kind of model, how much of the trees' say it may take.
_KNOWN_SHARES = {"default": (0, 0.5, 1), "stack": (0,), "xgboost": (1,)}
# Between applications a split could lie anywhere, so most of that say is chance.
_UNSEEN_SHARES = _KNOWN_SHARES | {"default": (0, 0.25)}
_APPLICATION_FOLDS = 5
# With few applications the conformal quantile would be the one worst burst.
_LEAST_APPLICATIONS = 20


@dataclass(frozen=True)
class Calibration:
    """A prediction divided and multiplied by `factor` should hold 90% of the time and of bursts."""

    tree_share: float
    factor: float | None


def calibrate(
    bursts: pl.DataFrame, recipes: Sequence[Recipe]
) -> tuple[Recipe, Calibration, Calibration]:
    """One of the recipes, calibrated for more bursts of these applications and for another's."""
    within = ipc_folds.within_applications(bursts)
    if bursts["application"].n_unique() > 1:
        across = ipc_folds.by_column(bursts, "application", _APPLICATION_FOLDS)
        recipe, unseen = _best(bursts, recipes[-1:], across, is_known=False)
        return recipe, _best(bursts, [recipe], within, is_known=True)[1], unseen
    # In one application, a phase that slows with more ranks can pass for contention in all.
    recipe, known = _best(bursts, recipes, within, is_known=True)
    # Nothing shows how another application fares, so its IPC may be any that this one had.
    logarithms = bursts["ipc"].log().to_numpy()
    middle = np.average(logarithms, weights=evenly_by_application(bursts))
    factor = known.factor and max(known.factor, _factor(bursts, logarithms - middle, len(bursts)))
    return recipe, known, Calibration(known.tree_share, factor)


def _best(
    bursts: pl.DataFrame, recipes: Sequence[Recipe], folds: np.ndarray, is_known: bool
) -> tuple[Recipe, Calibration]:
    """By the mean absolute logarithm of the error. On a tie, the plainer one."""
    shares = (_KNOWN_SHARES if is_known else _UNSEEN_SHARES)[recipes[0].kind]
    if not (splits := list(ipc_folds.splits(bursts, folds))):
        return recipes[0], Calibration(shares[0], None)
    tested = pl.concat([test for _, test in splits])
    errors: dict[tuple[Recipe, float], np.ndarray] = {}
    for recipe in recipes:
        fits = [(Fit.of(train, recipe), test) for train, test in splits]
        stack_ipc = np.concatenate([fit.stack_ipc(test) for fit, test in fits])
        corrections = np.concatenate([fit.corrections(test, is_known) for fit, test in fits])
        remainders = np.log(tested["ipc"].to_numpy() / stack_ipc)
        errors |= {(recipe, share): abs(remainders - share * corrections) for share in shares}
    weights = evenly_by_application(tested)
    recipe, share = min(errors, key=lambda choice: weights @ errors[choice])
    cases = len(tested) if is_known else max(tested["application"].n_unique(), _LEAST_APPLICATIONS)
    return recipe, Calibration(share, _factor(tested, errors[recipe, share], cases))


def _factor(bursts: pl.DataFrame, errors: np.ndarray, cases: int) -> float:
    weightings = evenly_by_application(bursts), evenly_by_application(bursts, pl.col("stands_for"))
    widths = (covering_quantile(abs(errors), cases, w) for w in weightings)
    return float(np.exp(max(widths)))
