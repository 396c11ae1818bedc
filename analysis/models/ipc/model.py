"""`IpcModel`, which predicts a burst's IPC from its event counts and never from its duration."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import xgboost

from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.models import store
from solvemeter.analysis.models.ipc import fit
from solvemeter.analysis.models.ipc.bursts import CONCURRENCY, THREADS, TIME, cpus_of, has_all
from solvemeter.analysis.models.ipc.calibration import Calibration, ConcurrencyRanges, calibrate
from solvemeter.analysis.models.ipc.fit import CpiStack, Fit, apply_trees, recipes_for
from solvemeter.analysis.models.stored_trees import trees_as_fields, trees_from_fields
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS

#: The prefix of the columns that hold the parts of the CPI stack.
STACK_PART_PREFIX = "cpi_"


@dataclass(frozen=True)
class IpcModel:
    """A trained model that predicts a burst's instructions per cycle (IPC) from its counters.

    `known` is the calibration for the `applications` that the model was trained on, and `unseen`
    for any other. `plain_trees` predict without the CPI stack, and are None unless `known` gives
    them some weight. `cycles_per_second` is the clock rate of the training data, which is used for
    bursts that did not count their cycles. `reach` has the node concurrencies seen in training.
    `cpu` is None if the training data did not name it.
    """

    fit: Fit
    applications: list[str]
    known: Calibration
    unseen: Calibration
    cycles_per_second: float | None
    plain_trees: xgboost.Booster | None
    reach: ConcurrencyRanges
    cpu: str | None

    @classmethod
    def train(
        cls, bursts: pl.DataFrame, features: Sequence[str], kind: str, seed: int
    ) -> "IpcModel":
        """Fit and calibrate a model. Every burst must have all of the features.

        `kind` is "default" for a CPI stack with trees, "stack" for the stack alone, or "xgboost"
        for trees alone.
        """
        timed = bursts.drop_nulls("seconds")
        cycles = (pl.col(CYCLES) * pl.col("stands_for")).sum()
        clock = timed.select(cycles / (TIME * pl.col(THREADS)).sum()).item()
        applications = sorted(bursts["application"].unique())
        choice = calibrate(bursts, recipes_for(kind, features, seed))
        return cls(
            fit=Fit.of(bursts, choice.recipe),
            applications=applications,
            known=choice.known,
            unseen=choice.unseen,
            cycles_per_second=clock if len(timed) else None,
            plain_trees=fit.fit_plain(bursts, features) if choice.known.plain_share else None,
            reach=choice.reach,
            cpu=next(iter(cpus_of(bursts)), None),
        )

    def needed_counters(self) -> list[str]:
        """Return the counters (and the node concurrency, if used) that a prediction needs.

        A model of format 1 needs only the counters that its trees split on.
        """
        if self.applications or self.fit.trees is None:
            return self.fit.features
        used = (self.fit.features[int(key[1:])] for key in self.fit.trees.get_score())
        return [name for name in used if name != CONCURRENCY]

    def predict(self, bursts: pl.DataFrame) -> pl.DataFrame:
        """Return the bursts that have the model's counters, each with its prediction.

        The added columns are `predicted_ipc`, its 90% interval `low_ipc` to `high_ipc`,
        `predicted_seconds`, `outside_range` (of the training data) and the parts of the CPI stack.
        """
        bursts = with_columns_present(bursts, *self.fit.features).filter(self._can_predict())
        is_known = bursts["application"].is_in(self.applications).to_numpy()
        is_outside = self.fit.outside(bursts, self.fit.ranges)
        ipc, factors = self._ipc(bursts, is_known), self._factors(bursts, is_known)
        own_clock = pl.when(pl.col(CYCLES) > 0).then(pl.col(CYCLES) / pl.col("seconds"))
        # All of a burst's busy threads add to its cycles, each at the model's clock rate.
        threads = pl.col(THREADS) if THREADS in bursts.columns else 1
        model_clock = pl.lit(self.cycles_per_second, pl.Float64) * threads
        clock = pl.coalesce(own_clock, model_clock)
        parts = self.fit.stack.parts(bursts) if self.fit.stack else ()
        return bursts.with_columns(
            predicted_ipc=ipc,
            low_ipc=pl.Series(ipc / factors, nan_to_null=True),
            high_ipc=pl.Series(ipc * factors, nan_to_null=True),
            predicted_seconds=pl.col(INSTRUCTIONS) / pl.Series(ipc) / clock,
            outside_range=is_outside if self.applications else pl.lit(None, pl.Boolean),
            **{STACK_PART_PREFIX + part.name: part for part in parts},
        )

    def save(self, path: Path) -> None:
        stack, trees, plain_trees = self.fit.stack, self.fit.trees, self.plain_trees
        fields = (
            vars(self)
            | vars(self.fit)
            | {
                "stack": stack and stack.costs,
                "trees": None if trees is None else trees_as_fields(trees),
                "plain_trees": None if plain_trees is None else trees_as_fields(plain_trees),
                "reach": asdict(self.reach),
                "known": asdict(self.known),
                "unseen": asdict(self.unseen),
            }
        )
        del fields["fit"]
        store.save_model(path, "ipc", fields)

    @classmethod
    def load(cls, path: Path) -> "IpcModel":
        def build(fields: store.Fields) -> "IpcModel":
            stack = fields["stack"] and CpiStack(dict(fields["stack"]))
            trees = fields["trees"] and trees_from_fields(fields["trees"])
            fit = Fit(list(fields["features"]), dict(fields["ranges"]), stack, trees)
            return cls(
                fit=fit,
                applications=fields["applications"],
                known=Calibration(**fields["known"]),
                unseen=Calibration(**fields["unseen"]),
                cycles_per_second=fields["cycles_per_second"],
                plain_trees=fields["plain_trees"] and trees_from_fields(fields["plain_trees"]),
                reach=msgspec.convert(fields["reach"], ConcurrencyRanges),
                cpu=msgspec.convert(fields["cpu"], str | None),
            )

        return store.load_model(path, "ipc", build)

    def _ipc(self, bursts: pl.DataFrame, is_known: np.ndarray) -> np.ndarray:
        """Return each burst's predicted IPC. `is_known` marks those of trained applications."""
        tree_weights = np.where(is_known, self.known.tree_share, self.unseen.tree_share)
        ipc = self.fit.ipc(bursts, tree_weights, is_known)
        if self.plain_trees is None:
            return ipc
        plain_ipc = np.exp(apply_trees(self.plain_trees, bursts, self.fit.features))
        plain_weights = is_known * float(self.known.plain_share)
        return np.power(ipc, 1 - plain_weights) * np.power(plain_ipc, plain_weights)

    def _factors(self, bursts: pl.DataFrame, is_known: np.ndarray) -> np.ndarray:
        """Return the factor of each burst's interval, or NaN if the model has no intervals.

        The interval runs from the predicted IPC divided by the factor to the IPC multiplied by it.
        `is_known` marks the bursts of applications that were trained on.
        """
        has_new_rates = self.fit.outside(bursts, self.fit.ranges.keys() - {CONCURRENCY})
        narrow = self.known.factor or np.nan
        wide = float(np.fmax(narrow, self.unseen.factor or np.nan))
        factors = np.where(is_known & ~has_new_rates, narrow, wide)
        return factors * self.reach.widening(bursts)

    def _can_predict(self) -> pl.Expr:
        """Return an expression that is true for bursts with enough counters for a prediction.

        A model of format 1 was trained with missing counters, so any one of its counters is enough.
        """
        counters = self.needed_counters()
        if self.applications or not counters:
            return has_all(counters)
        return pl.any_horizontal(has_all([name]) for name in counters)
