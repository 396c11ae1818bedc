"""The saved model of jobs: every target, with intervals, and the limits of what it has seen."""

import math
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.schema import Row, job_frame
from solvemeter.analysis.jobs.selection import TARGETS, Selection
from solvemeter.analysis.models.cost_model import CostModel, interval_factor
from solvemeter.analysis.models.job_features import Features
from solvemeter.analysis.models.store import Fields, load_model, save_model
from solvemeter.errors import InputError


@dataclass(frozen=True)
class JobPredictor:
    """`ranks_per_node` is None if every job had one node."""

    features: Features
    models: dict[str, CostModel]
    factors: dict[str, float | None]
    ranks_per_node: int | None
    energy_is_estimate: bool
    notes: list[str]

    @classmethod
    def fit(cls, selection: Selection) -> "JobPredictor":
        jobs, models, factors = selection.jobs, {}, {}
        features = Features.of(jobs)
        for name, target in TARGETS.items():
            known = jobs.filter(pl.col(target.column) > 0)
            if len(known) >= 2:
                training = name, features, known, known[target.column].to_numpy()
                models[name], factors[name] = CostModel.fit(*training), interval_factor(*training)
        fullest = math.ceil(jobs.select((pl.col("ranks") / pl.col("nodes")).max()).item())
        ranks_per_node = None if features.seen["nodes"] == [1] else fullest
        provenance = selection.energy_is_estimate, selection.notes
        return cls(features, models, factors, ranks_per_node, *provenance)

    def save(self, path: Path) -> None:
        models = {name: model.as_fields() for name, model in self.models.items()}
        save_model(path, "jobs", vars(self) | {"features": self.features.seen, "models": models})

    @classmethod
    def load(cls, path: Path) -> "JobPredictor":
        def build(fields: Fields) -> "JobPredictor":
            features = Features(dict(fields["features"]))
            saved = fields["models"].items()
            models = {name: CostModel.from_fields(name, features, each) for name, each in saved}
            fields.update(features=features, models=models)
            return cls(**fields)

        return load_model(path, "jobs", build)

    def predict(self, configurations: list[Row]) -> list[Row]:
        """Each configuration, with a value and a 90% interval for each target, and warnings."""
        seen = self.features.seen
        jobs = job_frame([dict.fromkeys(seen) | each for each in configurations])
        rows = [each | {"warnings": self._warnings(each)} for each in configurations]
        if "scalapack" in seen["solver"] and "lu" not in seen["solver"]:
            jobs = jobs.with_columns(pl.col("solver").replace("lu", "scalapack"))
        if unknown := set(jobs["solver"]) - set(seen["solver"]):
            raise InputError(f"the model knows {' and '.join(seen['solver'])}, not {unknown.pop()}")
        for name, target in TARGETS.items():
            model = self.models.get(name)
            values = model.predict(jobs).tolist() if model else [None] * len(rows)
            factor = self.factors.get(name)
            for row, value in zip(rows, values, strict=True):
                bounds = (value / factor, value * factor) if value and factor else (None, None)
                row[target.column] = {"predicted": value, "low": bounds[0], "high": bounds[1]}
        return rows

    def _warnings(self, configuration: Row) -> list[str]:
        warnings = []
        for name, seen in self.features.seen.items():
            value, known = configuration.get(name), [each for each in seen if each is not None]
            if value is None or not known or value in known:
                continue
            if (name, value) == ("solver", "lu"):
                warnings.append("no lu, so scalapack stands in for it")
            elif isinstance(value, str):
                warnings.append(f"the {name} {' and '.join(known)} only")
            elif not min(known) < value < max(known):
                warnings.append(f"{name} from {min(known):g} to {max(known):g}")
        return [f"extrapolating: training had {warning}" for warning in warnings]


def total(predictions: list[Row]) -> Row:
    """The bounds add up as if every job erred the same way, so they are wide."""

    def summed(column: str, key: str) -> float | None:
        values = [row[column][key] for row in predictions]
        return None if None in values else math.fsum(values)

    columns = (TARGETS[name].column for name in ("energy", "runtime"))
    return {"jobs": len(predictions)} | {
        c: {key: summed(c, key) for key in ("predicted", "low", "high")} for c in columns
    }


def least_energy(predictions: list[Row], deadline_seconds: float) -> Row | None:
    """Among those whose whole interval of runtime meets the deadline."""
    if predictions[0]["energy_joules"]["predicted"] is None:
        raise InputError("the model was trained on jobs without energy")
    runtimes = ((row, row["runtime_seconds"]) for row in predictions)
    in_time = (row for row, t in runtimes if (t["high"] or t["predicted"]) <= deadline_seconds)
    return min(in_time, key=lambda row: row["energy_joules"]["predicted"], default=None)
