"""The IPC of a single burst, from what it does and never from how long it took."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.events import CYCLES, INSTRUCTIONS
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.models import store
from solvemeter.analysis.models.cpi_stack import CpiStack
from solvemeter.analysis.models.ipc_bursts import CONCURRENCY, TIME, has_all
from solvemeter.analysis.models.ipc_calibration import Calibration, calibrate
from solvemeter.analysis.models.ipc_fit import Fit, recipes_for
from solvemeter.analysis.models.stored_trees import trees_as_fields, trees_from_fields

#: Begins the name of each column that holds a part of the stack.
PART = "cpi_"


@dataclass(frozen=True)
class IpcModel:
    """`known` is for the `applications` that it was trained on, and `unseen` for any other.

    `cycles_per_second` is the training data's, for bursts that did not count their cycles.
    """

    fit: Fit
    applications: list[str]
    known: Calibration
    unseen: Calibration
    cycles_per_second: float | None

    @classmethod
    def train(
        cls, bursts: pl.DataFrame, features: Sequence[str], kind: str, seed: int
    ) -> "IpcModel":
        """Each of the bursts has all of the features."""
        timed = bursts.drop_nulls("seconds")
        clock = timed.select((pl.col(CYCLES) * pl.col("stands_for")).sum() / TIME.sum()).item()
        applications = sorted(bursts["application"].unique())
        recipe, known, unseen = calibrate(bursts, recipes_for(kind, features, seed))
        fit = Fit.of(bursts, recipe)
        return cls(fit, applications, known, unseen, clock if len(timed) else None)

    def needed_counters(self) -> list[str]:
        """Of a model of format 1, those that its trees look at."""
        if self.applications or self.fit.trees is None:
            return self.fit.features
        used = (self.fit.features[int(key[1:])] for key in self.fit.trees.get_score())
        return [name for name in used if name != CONCURRENCY]

    def predict(self, bursts: pl.DataFrame) -> pl.DataFrame:
        """Those of the bursts that have the model's counters, with what it says of each."""
        bursts = with_columns_present(bursts, *self.fit.features).filter(self._can_predict())
        is_known = bursts["application"].is_in(self.applications).to_numpy()
        is_outside = self.fit.outside(bursts, self.fit.ranges)
        shares = np.where(is_known, self.known.tree_share, self.unseen.tree_share)
        narrow, other = np.array([self.known.factor, self.unseen.factor], float)
        factors = np.where(is_known & ~is_outside, narrow, np.fmax(narrow, other))
        ipc = self.fit.ipc(bursts, shares, is_known)
        own_clock = pl.when(pl.col(CYCLES) > 0).then(pl.col(CYCLES) / pl.col("seconds"))
        clock = pl.coalesce(own_clock, pl.lit(self.cycles_per_second, pl.Float64))
        parts = self.fit.stack.parts(bursts) if self.fit.stack else ()
        return bursts.with_columns(
            predicted_ipc=ipc,
            low_ipc=pl.Series(ipc / factors, nan_to_null=True),
            high_ipc=pl.Series(ipc * factors, nan_to_null=True),
            predicted_seconds=pl.col(INSTRUCTIONS) / pl.Series(ipc) / clock,
            outside_range=is_outside if self.applications else pl.lit(None, pl.Boolean),
            **{PART + part.name: part for part in parts},
        )

    def save(self, path: Path) -> None:
        stack, trees = self.fit.stack, self.fit.trees
        fields = (
            vars(self)
            | vars(self.fit)
            | {
                "stack": stack and stack.costs,
                "trees": None if trees is None else trees_as_fields(trees),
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
            known, unseen = (Calibration(**fields[name]) for name in ("known", "unseen"))
            return cls(fit, fields["applications"], known, unseen, fields["cycles_per_second"])

        return store.load_model(path, "ipc", build)

    def _can_predict(self) -> pl.Expr:
        """Format 1 was trained with counters missing, so any one of its own is enough."""
        counters = self.needed_counters()
        if self.applications or not counters:
            return has_all(counters)
        return pl.any_horizontal(has_all([name]) for name in counters)
