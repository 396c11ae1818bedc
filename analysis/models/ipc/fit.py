"""One fit to some bursts: a CPI stack, trees, or both. It has not been tested on any others.

Boosted trees over a burst's rates: on their own, or on what a CPI stack leaves.

A CPI stack: the cycles of an instruction, as the sum of what its events cost.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.models.fitting import fit_costs
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, TIME, evenly_by_application, rate
from solvemeter.analysis.models.threads import ONE_THREAD
from solvemeter.analysis.traces.events import MOST_IPC, is_cache_miss

BASE, CONTENDED = "base", " contended"
# A cost fitted to a few stray counts could be anything.
_LEAST_SHARE_WITH_EVENT = 0.05


@dataclass(frozen=True)
class CpiStack:
    """`costs` are in cycles: of an instruction, of each event, and of a contended cache miss.

    A miss costs that much more for each doubling of the ranks that compute on the node.
    """

    costs: dict[str, float]

    @classmethod
    def fit(
        cls, bursts: pl.DataFrame, events: Sequence[str], contended: Sequence[str]
    ) -> "CpiStack":
        names = np.array([BASE, *events, *(event + CONTENDED for event in contended)])
        terms, weights = bursts.select(map(_term, names)).to_numpy(), evenly_by_application(bursts)
        is_common = np.average(terms > 0, 0, weights) >= _LEAST_SHARE_WITH_EVENT
        costs = fit_costs(terms[:, is_common], 1 / bursts["ipc"].to_numpy(), weights)
        return cls(dict(zip(names[is_common].tolist(), costs.tolist(), strict=True)))

    def parts(self, bursts: pl.DataFrame) -> pl.DataFrame:
        """Cycles for each instruction, with a column for each term that costs any."""
        return bursts.select(_term(name) * cost for name, cost in self.costs.items() if cost)

    def ipc(self, bursts: pl.DataFrame) -> np.ndarray:
        return 1 / self.parts(bursts).to_numpy().sum(axis=1).clip(1 / MOST_IPC)


def _term(name: str) -> pl.Expr:
    if name == BASE:
        return pl.repeat(1.0, pl.len()).alias(name)
    # Contention saturates with the memory's bandwidth, so it grows more slowly than the ranks.
    doublings = pl.col(CONCURRENCY).clip(1).log(2) if name.endswith(CONTENDED) else 1
    return (rate(name.removesuffix(CONTENDED)) * doublings).alias(name)


_BOOSTING = {"objective": "reg:absoluteerror", "max_depth": 6, "eta": 0.1, **ONE_THREAD}
# Each tree sees other bursts and rates, so the sum of the trees depends little on any one draw.
_SAMPLING = {"subsample": 0.25, "colsample_bynode": 0.5}
_MOST_DRAWS, _DRAWS_PER_BURST, _BLUR = 16_000, 10, 0.1
_ROUNDS = 150
# The root is a compromise: long bursts make the run time, and short ones are the many.
_WEIGHT = (TIME * pl.col("stands_for")).sqrt()


def fit_plain(bursts: pl.DataFrame, features: Sequence[str]) -> xgboost.Booster:
    """Fit trees that give the logarithm of the IPC on their own."""
    weights = bursts.select(_WEIGHT).to_series().to_numpy()
    matrix, weights = _matrix(bursts, features), weights / weights.mean()
    data = xgboost.DMatrix(matrix, bursts["ipc"].log(), weight=weights, **ONE_THREAD)
    return xgboost.train(_BOOSTING, data, _ROUNDS)


def fit_remainder(
    bursts: pl.DataFrame, features: Sequence[str], remainders: np.ndarray, seed: int
) -> xgboost.Booster:
    """A tree splits right beside a cluster of bursts, so that the least drift would cross over.

    These see bursts drawn by weight with their rates blurred, which keeps the splits clear.
    """
    weights, random = evenly_by_application(bursts, _WEIGHT), np.random.default_rng(seed)
    draws = min(_MOST_DRAWS, _DRAWS_PER_BURST * len(bursts))
    drawn = random.choice(len(bursts), draws, p=weights / weights.sum())
    matrix = _matrix(bursts, features)[drawn] * random.lognormal(0, _BLUR, (draws, len(features)))
    data = xgboost.DMatrix(matrix, remainders[drawn], **ONE_THREAD)
    return xgboost.train(_BOOSTING | _SAMPLING | {"seed": seed}, data, _ROUNDS)


def apply_trees(
    trees: xgboost.Booster, bursts: pl.DataFrame, features: Sequence[str]
) -> np.ndarray:
    return trees.inplace_predict(_matrix(bursts, features))


def _matrix(bursts: pl.DataFrame, features: Sequence[str]) -> np.ndarray:
    """Without features it has one constant column, since XGBoost needs some."""
    columns = map(rate, features) if features else [pl.zeros(pl.len())]
    return bursts.select(columns).to_numpy().astype(np.float32)


KINDS = ("default", "stack", "xgboost")
# A rate this far out of its range, as a share of the highest, still counts as inside.
_MARGIN = 0.02


@dataclass(frozen=True)
class Recipe:
    """A miss of each of the `contended` events costs more when more ranks share the node."""

    kind: str
    features: tuple[str, ...]
    seed: int
    contended: tuple[str, ...] = ()


def recipes_for(kind: str, features: Sequence[str], seed: int = 0) -> list[Recipe]:
    """Without contention, and with it if the bursts can show any."""
    plain, misses = Recipe(kind, tuple(features), seed), tuple(filter(is_cache_miss, features))
    can_contend = misses and CONCURRENCY in features and kind != "xgboost"
    return [plain, replace(plain, contended=misses)] if can_contend else [plain]


@dataclass(frozen=True)
class Fit:
    """`ranges` has the least and the most that training saw of each rate."""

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
            remainders = np.log(bursts["ipc"].to_numpy() / stack.ipc(bursts))
            trees = fit_remainder(bursts, features, remainders, recipe.seed)
        return cls(features, ranges, stack, trees)

    def stack_ipc(self, bursts: pl.DataFrame) -> np.ndarray:
        return self.stack.ipc(bursts) if self.stack else np.ones(len(bursts))

    def corrections(self, bursts: pl.DataFrame, is_known: np.ndarray | bool) -> np.ndarray:
        """The trees' say, as a logarithm. Beyond their range, a new application has the stack's."""
        if self.trees is None:
            return np.zeros(len(bursts))
        is_inside = ~self.outside(bursts, self.ranges.keys() - {CONCURRENCY})
        has_say = is_known | is_inside | (self.stack is None)
        return apply_trees(self.trees, bursts, self.features) * has_say

    def ipc(
        self,
        bursts: pl.DataFrame,
        tree_shares: np.ndarray | float = 1,
        is_known: np.ndarray | bool = True,
    ) -> np.ndarray:
        logarithms = tree_shares * self.corrections(bursts, is_known)
        return self.stack_ipc(bursts) * np.exp(logarithms, dtype=np.float32)  # As the trees are.

    def outside(self, bursts: pl.DataFrame, names: Collection[str]) -> np.ndarray:
        """Which bursts have one of these rates beyond what training saw."""
        beyond = (
            ~rate(name).is_between(least - _MARGIN * most, most + _MARGIN * most)
            for name, (least, most) in self.ranges.items()
            if name in names
        )
        is_outside = pl.any_horizontal(pl.repeat(False, pl.len()), *beyond).fill_null(False)
        return bursts.select(is_outside).to_series().to_numpy()
