"""One fit to some bursts: a CPI stack, trees, or both. It has not been tested on any others."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.events import is_cache_miss
from solvemeter.analysis.models import ipc_trees
from solvemeter.analysis.models.cpi_stack import CpiStack
from solvemeter.analysis.models.ipc_bursts import CONCURRENCY, rate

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
            return cls(features, ranges, None, ipc_trees.fit_plain(bursts, features))
        events = [name for name in features if name != CONCURRENCY]
        stack, trees = CpiStack.fit(bursts, events, recipe.contended), None
        if kind == "default" and features:
            remainders = np.log(bursts["ipc"].to_numpy() / stack.ipc(bursts))
            trees = ipc_trees.fit_remainder(bursts, features, remainders, recipe.seed)
        return cls(features, ranges, stack, trees)

    def stack_ipc(self, bursts: pl.DataFrame) -> np.ndarray:
        return self.stack.ipc(bursts) if self.stack else np.ones(len(bursts))

    def corrections(self, bursts: pl.DataFrame, is_known: np.ndarray | bool) -> np.ndarray:
        """The trees' say, as a logarithm. Beyond their range, a new application has the stack's."""
        if self.trees is None:
            return np.zeros(len(bursts))
        is_inside = ~self.outside(bursts, self.ranges.keys() - {CONCURRENCY})
        has_say = is_known | is_inside | (self.stack is None)
        return ipc_trees.apply(self.trees, bursts, self.features) * has_say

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
