"""Fitting a CPI stack and boosted trees to bursts, without any test on held-out data.

A CPI stack gives the cycles per instruction as a sum of the costs of hardware events. The trees
predict from a burst's event rates either the IPC itself ("plain" trees) or the stack's residual.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.models.fitting import fit_costs
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, TIME, balanced_weights, rate
from solvemeter.analysis.models.threads import ONE_THREAD
from solvemeter.analysis.traces.events import MAX_IPC, is_cache_miss

#: The name of the stack's constant term, and the suffix that names an event's contention term.
BASE, CONTENDED = "base", " contended"
#: An event gets a cost only if it occurs in this fraction of the time. A cost fitted to a few stray
#: counts could be anything.
_MIN_FRACTION_WITH_EVENT = 0.05

_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.1, **ONE_THREAD}
#: Each tree sees different bursts and rates, so their sum depends little on any one random draw.
_SAMPLING = {"subsample": 0.25, "colsample_bynode": 0.5}
_MAX_DRAWS, _DRAWS_PER_BURST = 16_000, 10
#: The standard deviation of the noise that is added to the logarithm of each drawn rate.
_BLUR = 0.1
_ROUNDS = 150
#: A burst's weight in fitting trees. The square root is a compromise between weighing by time,
#: which long bursts dominate, and by count, which short ones do.
_WEIGHT = (TIME * pl.col("stands_for")).sqrt()

#: The values of `train ipc --model`: the stack with trees, the stack alone, and trees alone.
KINDS = ("default", "stack", "xgboost")
#: A rate still counts as inside its training range if it is out by this fraction of the highest.
_MARGIN = 0.02


@dataclass(frozen=True)
class Recipe:
    """The choices for fitting an IPC model: its kind, its features and a random seed.

    `contended` names the cache-miss events that cost more when more ranks compute on the node.
    """

    kind: str
    features: tuple[str, ...]
    seed: int
    contended: tuple[str, ...] = ()


def recipes_for(kind: str, features: Sequence[str], seed: int = 0) -> list[Recipe]:
    """Return the recipes to try: one without contention terms, then one with them if possible.

    A contention term is a cache miss's extra cost when more ranks compute on the node. It needs a
    CPI stack, and both a cache-miss event and the node concurrency among the features.
    """
    plain, misses = Recipe(kind, tuple(features), seed), tuple(filter(is_cache_miss, features))
    can_contend = misses and CONCURRENCY in features and kind != "xgboost"
    return [plain, replace(plain, contended=misses)] if can_contend else [plain]


@dataclass(frozen=True)
class CpiStack:
    """A model of a burst's cycles per instruction (CPI) as a sum of the costs of its events.

    `costs` has the cycles of each term: the base cost of an instruction, the cost of each event,
    and the extra cost of a contended cache miss for each doubling of the ranks that compute on the
    node.
    """

    costs: dict[str, float]

    @classmethod
    def fit(
        cls, bursts: pl.DataFrame, events: Sequence[str], contended: Sequence[str]
    ) -> "CpiStack":
        names = np.array([BASE, *events, *(event + CONTENDED for event in contended)])
        terms, weights = bursts.select(map(_term, names)).to_numpy(), balanced_weights(bursts)
        is_common = np.average(terms > 0, 0, weights) >= _MIN_FRACTION_WITH_EVENT
        costs = fit_costs(terms[:, is_common], 1 / bursts["ipc"].to_numpy(), weights)
        return cls(dict(zip(names[is_common].tolist(), costs.tolist(), strict=True)))

    def parts(self, bursts: pl.DataFrame) -> pl.DataFrame:
        """Return what each term adds to each burst's predicted cycles per instruction.

        A term that costs nothing has no column.
        """
        return bursts.select(_term(name) * cost for name, cost in self.costs.items() if cost)

    def ipc(self, bursts: pl.DataFrame) -> np.ndarray:
        return 1 / self.parts(bursts).to_numpy().sum(axis=1).clip(1 / MAX_IPC)


@dataclass(frozen=True)
class Fit:
    """A CPI stack, boosted trees or both, fitted to training bursts but not yet calibrated.

    `ranges` has the lowest and the highest value of each rate in training.
    """

    features: list[str]
    ranges: dict[str, list[float]]
    stack: CpiStack | None
    trees: xgboost.Booster | None

    @classmethod
    def of(cls, bursts: pl.DataFrame, recipe: Recipe) -> "Fit":
        kind, features = recipe.kind, list(recipe.features)
        rates = bursts.select(map(rate, dict.fromkeys([*features, CONCURRENCY])))
        ranges = {
            each.name: np.nanpercentile(each, [0, 100]).tolist() for each in rates if each.count()
        }
        if kind == "xgboost":
            return cls(features, ranges, None, fit_plain(bursts, features))
        events = [name for name in features if name != CONCURRENCY]
        stack, trees = CpiStack.fit(bursts, events, recipe.contended), None
        if kind == "default" and features:
            residuals = np.log(bursts["ipc"].to_numpy() / stack.ipc(bursts))
            trees = _fit_residual_trees(bursts, features, residuals, recipe.seed)
        return cls(features, ranges, stack, trees)

    def stack_ipc(self, bursts: pl.DataFrame) -> np.ndarray:
        """Return each burst's IPC from the CPI stack alone, or 1 if there is no stack."""
        return self.stack.ipc(bursts) if self.stack else np.ones(len(bursts))

    def corrections(self, bursts: pl.DataFrame, is_known: np.ndarray | bool) -> np.ndarray:
        """Return the logarithm of the factor by which the trees correct each burst's IPC.

        `is_known` marks the bursts of applications that were trained on. Any other burst with an
        event rate outside the training range gets 0 (no correction), provided that there is a stack
        to predict it. The node concurrency may be outside its range.
        """
        if self.trees is None:
            return np.zeros(len(bursts))
        is_inside = ~self.outside(bursts, self.ranges.keys() - {CONCURRENCY})
        is_corrected = is_known | is_inside | (self.stack is None)
        return apply_trees(self.trees, bursts, self.features) * is_corrected

    def ipc(
        self,
        bursts: pl.DataFrame,
        tree_weights: np.ndarray | float = 1,
        is_known: np.ndarray | bool = True,
    ) -> np.ndarray:
        """Return each burst's IPC from the CPI stack, with the trees' correction weighted in.

        `tree_weights` is the fraction of the correction to apply, and `is_known` marks the bursts
        of applications that were trained on.
        """
        logarithms = tree_weights * self.corrections(bursts, is_known)
        # The trees compute in single precision.
        return self.stack_ipc(bursts) * np.exp(logarithms, dtype=np.float32)

    def outside(self, bursts: pl.DataFrame, names: Collection[str]) -> np.ndarray:
        """Return a mask of the bursts that have any named rate outside its training range.

        Each range is first extended at both ends by 2% of its highest value.
        """
        beyond = (
            ~rate(name).is_between(low - _MARGIN * high, high + _MARGIN * high)
            for name, (low, high) in self.ranges.items()
            if name in names
        )
        is_outside = pl.any_horizontal(pl.repeat(False, pl.len()), *beyond).fill_null(False)
        return bursts.select(is_outside).to_series().to_numpy()


def fit_plain(bursts: pl.DataFrame, features: Sequence[str]) -> xgboost.Booster:
    """Fit boosted trees that predict the logarithm of the IPC directly, without a CPI stack."""
    weights = bursts.select(_WEIGHT).to_series().to_numpy()
    matrix, weights = _matrix(bursts, features), weights / weights.mean()
    data = xgboost.DMatrix(matrix, bursts["ipc"].log(), weight=weights, **ONE_THREAD)
    return xgboost.train(_BOOSTING, data, _ROUNDS)


def _fit_residual_trees(
    bursts: pl.DataFrame, features: Sequence[str], residuals: np.ndarray, seed: int
) -> xgboost.Booster:
    """Fit boosted trees to the logarithmic residuals that the CPI stack leaves.

    A tree places its splits right next to a cluster of bursts, where the least drift in a rate
    would cross them. So the trees are fitted to bursts that are drawn by weight and have noise
    added to their rates, which keeps the splits away from the clusters.
    """
    weights, random = balanced_weights(bursts, _WEIGHT), np.random.default_rng(seed)
    draws = min(_MAX_DRAWS, _DRAWS_PER_BURST * len(bursts))
    drawn = random.choice(len(bursts), draws, p=weights / weights.sum())
    matrix = _matrix(bursts, features)[drawn] * random.lognormal(0, _BLUR, (draws, len(features)))
    data = xgboost.DMatrix(matrix, residuals[drawn], **ONE_THREAD)
    return xgboost.train(_BOOSTING | _SAMPLING | {"seed": seed}, data, _ROUNDS)


def apply_trees(
    trees: xgboost.Booster, bursts: pl.DataFrame, features: Sequence[str]
) -> np.ndarray:
    """Return the trees' output for each burst: the logarithm of an IPC or of a correction."""
    return trees.inplace_predict(_matrix(bursts, features))


def _term(name: str) -> pl.Expr:
    """Return an expression for the value that one of the CPI stack's costs is multiplied by.

    The value is 1 for the base cost, and an event's count per instruction otherwise. For a
    contention term, that rate is multiplied by log₂ of the node concurrency.
    """
    if name == BASE:
        return pl.repeat(1.0, pl.len()).alias(name)
    # Contention saturates with the memory's bandwidth, so it grows more slowly than the ranks.
    doublings = pl.col(CONCURRENCY).clip(1).log(2) if name.endswith(CONTENDED) else 1
    return (rate(name.removesuffix(CONTENDED)) * doublings).alias(name)


def _matrix(bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    """Return the bursts' feature rates as a matrix for XGBoost.

    Without features the matrix has one constant column, since XGBoost needs at least one.
    """
    columns = map(rate, features) if features else [pl.zeros(pl.len())]
    return bursts.select(columns).to_numpy().astype(np.float32)
