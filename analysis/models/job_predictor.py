"""The saved model of jobs: every target, with intervals, and the limits of what it has seen."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.jobs.schema import Row, job_frame
from solvemeter.analysis.jobs.selection import TARGETS, Selection
from solvemeter.analysis.models.cost_model import CostModel
from solvemeter.analysis.models.job_features import Features, is_further
from solvemeter.analysis.models.job_intervals import Intervals
from solvemeter.analysis.models.job_training import with_target
from solvemeter.analysis.models.store import Fields, load_model, save_model
from solvemeter.errors import InputError

NODE_HOURS = "node_hours"
_SET_UP_SECONDS = 60


@dataclass(frozen=True)
class JobPredictor:
    """`cores_per_node` is the most that jobs used, and None if every job had one node."""

    features: Features
    models: dict[str, CostModel]
    intervals: dict[str, Intervals]
    cores_per_node: int | None
    energy_is_estimate: bool
    notes: list[str]

    @classmethod
    def fit(cls, selection: Selection) -> "JobPredictor":
        jobs, models, intervals = selection.jobs, {}, {}
        features = Features.of(jobs)
        for name in TARGETS:
            known, values = with_target(jobs, name)
            if len(known) >= 2:
                training = name, features, known, values
                models[name], intervals[name] = CostModel.fit(*training), Intervals.fit(*training)
        cores = (pl.col("ranks") / pl.col("nodes")).ceil() * pl.col("threads").fill_null(1)
        fullest = None if features.seen["nodes"] == [1] else int(jobs.select(cores.max()).item())
        provenance = selection.energy_is_estimate, selection.notes
        return cls(features, models, intervals, fullest, *provenance)

    def save(self, path: Path) -> None:
        models = {name: model.as_fields() for name, model in self.models.items()}
        intervals = {name: asdict(each) for name, each in self.intervals.items()}
        fields = {"features": self.features.seen, "models": models, "intervals": intervals}
        save_model(path, "jobs", vars(self) | fields)

    @classmethod
    def load(cls, path: Path) -> "JobPredictor":
        def build(fields: Fields) -> "JobPredictor":
            features = Features(dict(fields["features"]))
            saved = fields["models"].items()
            models = {name: CostModel.from_fields(name, features, each) for name, each in saved}
            intervals = {n: Intervals.from_fields(each) for n, each in fields["intervals"].items()}
            fields.update(features=features, models=models, intervals=intervals)
            return cls(**fields)

        return load_model(path, "jobs", build)

    def predict(self, configurations: list[Row]) -> list[Row]:
        """Each configuration, with a value and a 90% interval for each target, and warnings."""
        seen = self.features.seen
        self._require_answerable(configurations)
        jobs = job_frame([dict.fromkeys(seen) | each for each in configurations])
        rows: list[Row] = [each | {"warnings": self._warnings(each)} for each in configurations]
        if "scalapack" in seen["solver"] and "lu" not in seen["solver"]:
            jobs = jobs.with_columns(pl.col("solver").replace("lu", "scalapack"))
        for name, target in TARGETS.items():
            values = factors = np.full(len(rows), np.nan)
            if name in self.models:
                values, factors = (
                    self.models[name].predict(jobs),
                    self.intervals[name].factors(jobs),
                )
            figures = {"predicted": values, "low": values / factors, "high": values * factors}
            for row, each in zip(
                rows, pl.DataFrame(figures, nan_to_null=True).to_dicts(), strict=True
            ):
                row[target.column] = each
        for row in rows:
            seconds = row[TARGETS["runtime"].column].items()
            row[NODE_HOURS] = {key: value and value * row["nodes"] / 3600 for key, value in seconds}
        return rows

    def _require_answerable(self, configurations: list[Row]) -> None:
        programs = [*self.features.known("solver"), *self.features.known("command")]
        scales = self.features.scales
        for each in configurations:
            program = each["solver"] or each.get("command")
            if program not in programs and not (program == "lu" and "scalapack" in programs):
                raise InputError(f"the model knows {' and '.join(programs)}, not {program}")
            for name in (name for name in scales if each.get(name) is not None):
                if isinstance(each[name], str) or not each[name] > 0:
                    raise InputError(
                        f"the model takes {name} for a positive number, not {each[name]}"
                    )

    def _warnings(self, configuration: Row) -> list[str]:
        warnings = []
        for name, seen in self.features.seen.items():
            value, known = configuration.get(name), self.features.known(name)
            if not known or value in seen or (value is None and not is_further(name)):
                continue
            if (name, value) == ("solver", "lu"):
                warnings.append("no lu, so scalapack stands in for it")
            elif value is None:
                warnings.append(f"a {name} for every job")
            elif isinstance(value, str) or isinstance(known[0], str):
                warnings.append(f"the {name} {' and '.join(map(str, known))} only")
            elif not min(known) < value < max(known):
                warnings.append(f"{name} from {min(known):g} to {max(known):g}")
        return [f"extrapolating: training had {warning}" for warning in warnings]


def total(predictions: list[Row]) -> Row:
    """The bounds add up as if every job erred the same way, so they are wide."""

    def summed(column: str, key: str) -> float | None:
        values = [row[column][key] for row in predictions]
        return None if None in values else math.fsum(values)

    columns = (TARGETS["energy"].column, TARGETS["runtime"].column, NODE_HOURS)
    return {"jobs": len(predictions)} | {
        c: {key: summed(c, key) for key in ("predicted", "low", "high")} for c in columns
    }


def wall_seconds(prediction: Row) -> int | None:
    """A limit to ask for, in whole minutes. None without an interval.

    One job in twenty passes its interval's high end, and would be lost. So this goes as far again.
    """
    runtime = prediction[TARGETS["runtime"].column]
    if runtime["high"] is None:
        return None
    return 60 * math.ceil((runtime["high"] ** 2 / runtime["predicted"] + _SET_UP_SECONDS) / 60)


def least_energy(predictions: list[Row], deadline_seconds: float) -> Row | None:
    """Among those whose whole interval of runtime meets the deadline."""
    if predictions[0]["energy_joules"]["predicted"] is None:
        raise InputError("the model was trained on jobs without energy")
    runtimes = ((row, row["runtime_seconds"]) for row in predictions)
    in_time = (row for row, t in runtimes if (t["high"] or t["predicted"]) <= deadline_seconds)
    return min(in_time, key=lambda row: row["energy_joules"]["predicted"], default=None)
