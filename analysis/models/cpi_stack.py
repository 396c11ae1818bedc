"""A CPI stack: the cycles of an instruction, as the sum of what its events cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.analysis.events import MOST_IPC
from solvemeter.analysis.models.fitting import fit_costs
from solvemeter.analysis.models.ipc_bursts import CONCURRENCY, evenly_by_application, rate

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
