"""`JobPredictor`, the job model that `train jobs` saves and `predict jobs` loads."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.schema import Row, job_frame
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.models.jobs.cost_model import CostModel, Intervals
from solvemeter.analysis.models.jobs.features import Features, is_number
from solvemeter.analysis.models.jobs.outcomes import Outcomes
from solvemeter.analysis.models.jobs.scope import BlockRule, Scope, ScopeCheck
from solvemeter.analysis.models.jobs.targets import limits_of, offset_for, target_named, with_target
from solvemeter.analysis.models.jobs.training import TrainingJobs
from solvemeter.analysis.models.origin import STUDY, Origin
from solvemeter.analysis.models.store import Fields, load_model, save_model
from solvemeter.errors import InputError

#: Keys of a prediction.
NODE_HOURS, EXPECTED_TO_SOLVE, KNOWN_TO_FIT = "node_hours", "expected_to_solve", "known_to_fit"
#: Starts each warning that explains why a job has no prediction.
NO_PREDICTION = "no prediction: "


@dataclass(frozen=True)
class JobPredictor:
    """A trained model that predicts a job's runtime, energy and power from its settings.

    `models` and `intervals` are keyed by target, and `scopes` and `outcomes` by program. `outcomes`
    has only the programs that had failures. `cores_per_node` is the most cores that a training job
    used on one node.

    Files of formats 1 and 2 record less. For those, `outcomes` is None if jobs failed but the file
    does not show which, and `cores_per_node` is None if all jobs ran on one node.
    """

    features: Features
    models: dict[str, CostModel]
    intervals: dict[str, Intervals]
    origin: Origin
    scopes: dict[str, Scope]
    outcomes: dict[str, Outcomes] | None
    cores_per_node: int | None
    energy_is_estimate: bool
    notes: list[str]
    #: What was added to each target that had values of zero or below, before its model was fitted.
    offsets: dict[str, float] = field(default_factory=dict)
    #: The size of each stored matrix that a training job solved, by the matrix's name.
    matrix_sizes: dict[str, int] = field(default_factory=dict)
    #: The scopes of each further target that only some of the training jobs had.
    target_scopes: dict[str, dict[str, Scope]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(self.features.seen.keys() - scope.seen.keys() for scope in self.scopes.values()):
            raise ValueError("a program's scope lacks one of the features")

    @classmethod
    def fit(cls, training: TrainingJobs, further_targets: Sequence[str] = ()) -> "JobPredictor":
        jobs, models, intervals, offsets = training.jobs, {}, {}, {}
        features = Features.of(jobs)
        for name in dict.fromkeys([*TARGETS, *further_targets]):
            known, values = with_target(jobs, name)
            if len(known) >= 2:
                if offset := offset_for(values):
                    values, offsets[name] = values + offset, offset
                models[name] = CostModel.fit(name, features, known, values)
                intervals[name] = Intervals.fit(name, features, known, values)
        cores = (pl.col("ranks") / pl.col("nodes")).ceil() * pl.col("threads").fill_null(1)
        return cls(
            features=features,
            models=models,
            intervals=intervals,
            origin=training.origin,
            scopes=Scope.by_program(jobs, features),
            outcomes=Outcomes.by_program(training.tried, "block" in features.seen),
            cores_per_node=int(jobs.select(cores.max()).item()),
            energy_is_estimate=training.energy_is_estimate,
            notes=training.notes,
            offsets=offsets,
            matrix_sizes=dict(jobs["matrix", "size"].drop_nulls().rows()),
            target_scopes={
                name: Scope.by_program(known, features)
                for name in further_targets
                if name not in TARGETS and len(known := with_target(jobs, name)[0]) < len(jobs)
            },
        )

    def save(self, path: Path) -> None:
        models = {name: model.as_fields() for name, model in self.models.items()}
        fields = vars(self) | {"features": self.features.seen, "models": models}
        save_model(path, "jobs", msgspec.to_builtins(fields))

    @classmethod
    def load(cls, path: Path) -> "JobPredictor":
        def build(fields: Fields) -> "JobPredictor":
            features = Features(dict(fields["features"]))
            saved = fields["models"].items()
            fields.update(
                features=features,
                models={name: CostModel.from_fields(name, features, each) for name, each in saved},
                intervals={
                    n: Intervals.from_fields(each) for n, each in fields["intervals"].items()
                },
                origin=msgspec.convert(fields["origin"], Origin),
                scopes=msgspec.convert(fields["scopes"], dict[str, Scope]),
                outcomes=msgspec.convert(fields["outcomes"], dict[str, Outcomes] | None),
            )
            further = msgspec.convert(fields.pop("target_scopes", {}), dict[str, dict[str, Scope]])
            return cls(**fields, target_scopes=further)

        return load_model(path, "jobs", build)

    @property
    def is_single_node(self) -> bool:
        """Whether every training job ran on a single node."""
        return self.features.seen["nodes"] == [1]

    @property
    def max_cores_per_node(self) -> int:
        """The largest number of cores that a training job is known to have used on one node."""
        if self.cores_per_node:
            return self.cores_per_node
        # Formats 1 and 2 do not record which rank counts went with which thread counts.
        ranks, threads = self.features.known("ranks"), self.features.known("threads") or [1]
        return int(max(max(ranks) * min(threads), min(ranks) * max(threads)))

    def program_for(self, asked: str) -> str:
        """Return the trained program whose jobs predict the `asked` solver or command.

        That is the same program, except that the C6EnPLS study's ScaLAPACK represents solvemeter's
        LU. The caller checks `--stand-in` for that case. Raise `InputError` if the model does not
        know the program.
        """
        is_stand_in = asked == "lu" and self.origin.implementation == STUDY
        if (program := "scalapack" if is_stand_in else asked) not in self.scopes:
            raise InputError(f"the model knows {' and '.join(sorted(self.scopes))}, not {asked}")
        return program

    def predict(self, configurations: list[Row], block_rule: BlockRule) -> list[Row]:
        """Return each configuration with a predicted value and a 90% interval for each target.

        Each row also has what the model was trained on, whether the job is expected to solve its
        system, whether it is known to fit on its nodes, and its warnings. The values are None for a
        job with a setting whose effect training does not show. `block_rule` gives the default block
        size. Raise `InputError` for a program that the model does not know, or if a setting that
        scales the cost is not a positive number.
        """
        self._require_positive_scales(configurations)
        rows: list[Row] = [each | {"trained_on": asdict(self.origin)} for each in configurations]
        by_program = defaultdict(list)
        for row in rows:
            by_program[self.program_for(row["solver"] or row["command"])].append(row)
        for program, own in by_program.items():
            self._add_outcomes(program, own)
            check = ScopeCheck(program, self.scopes[program], self.features, block_rule)
            ranges, in_scope = self._ranges_of(program), []
            for row, objections in zip(own, check.objections(own), strict=True):
                shortage = self._describe_core_shortage(row)
                row[KNOWN_TO_FIT] = shortage is None
                # A cluster's jobs fill their nodes, but a single node may have had cores to spare.
                if shortage and not self.is_single_node:
                    objections.append(shortage)
                row["warnings"] = [NO_PREDICTION + objection for objection in objections]
                row["warnings"] = row["warnings"] or _extrapolation_warnings(ranges, row)
                if shortage and not objections:
                    row["warnings"].append(f"{shortage}; the prediction assumes a node has them")
                if not row[EXPECTED_TO_SOLVE]:
                    row["warnings"].append(_failure_warning(program, row[EXPECTED_TO_SOLVE]))
                for column in (
                    *(target_named(n).column for n in (*TARGETS, *self.models)),
                    NODE_HOURS,
                ):
                    row[column] = {"predicted": None, "low": None, "high": None}
                if not objections:
                    in_scope.append(row)
            if in_scope:
                self._add_predictions(program, in_scope, block_rule)
        return rows

    def _describe_core_shortage(self, job: Row) -> str | None:
        """Return a message if a job needs more cores per node than any training job used."""
        ranks, threads = math.ceil(job["ranks"] / job["nodes"]), job.get("threads") or 1
        if ranks * threads <= (used := self.max_cores_per_node):
            return None
        return f"the job needs {ranks * threads} cores on a node, and training used at most {used}"

    def _add_outcomes(self, program: str, rows: list[Row]) -> None:
        expectations = [None if self.outcomes is None else True] * len(rows)
        if self.outcomes and program in self.outcomes:
            expectations = self.outcomes[program].expected_to_solve(rows).tolist()
        for row, is_expected in zip(rows, expectations, strict=True):
            row[EXPECTED_TO_SOLVE] = is_expected

    def _add_predictions(self, program: str, rows: list[Row], block_rule: BlockRule) -> None:
        settings = [{name: row.get(name) for name in self.features.seen} for row in rows]
        for each in settings:
            each["solver"] = each["solver"] and program
        jobs = job_frame(settings)
        for name, model in self.models.items():
            values, factors = model.predict(jobs), self.intervals[name].factors(jobs)
            columns = {"predicted": values, "low": values / factors, "high": values * factors}
            shifted = pl.DataFrame(columns, nan_to_null=True) - self.offsets.get(name, 0)
            results = shifted.select(pl.all().clip(*limits_of(name))).to_dicts()
            objections = self._objections_to_target(name, program, rows, block_rule)
            for row, each, reasons in zip(rows, results, objections, strict=True):
                row["warnings"] += (f"no prediction of {name}: {reason}" for reason in reasons)
                if not reasons:
                    row[target_named(name).column] = each
        for row in rows:
            seconds = row[TARGETS["runtime"].column].items()
            row[NODE_HOURS] = {key: value and value * row["nodes"] / 3600 for key, value in seconds}

    def _objections_to_target(
        self, name: str, program: str, rows: list[Row], block_rule: BlockRule
    ) -> list[list[str]]:
        """Return, for each job, why the training jobs that had this target cannot predict it."""
        if name not in self.target_scopes:
            return [[]] * len(rows)
        if scope := self.target_scopes[name].get(program):
            return ScopeCheck(program, scope, self.features, block_rule).objections(rows)
        return [[f"no training job of {program} had it"]] * len(rows)

    def _require_positive_scales(self, configurations: list[Row]) -> None:
        for name in self.features.scaling_features:
            for value in {each[name] for each in configurations if each.get(name) is not None}:
                if isinstance(value, str) or not 0 < value < np.inf:
                    raise InputError(f"the model needs a positive number for {name}, not {value}")

    def _ranges_of(self, program: str) -> dict[str, tuple[float, float]]:
        """Return the range of each numeric feature that varied in a program's training jobs."""
        ranges = {}
        for name in self.features.seen:
            amounts = [each for each in self.scopes[program].seen[name] if is_number(each)]
            if len(amounts) > 1:
                ranges[name] = min(amounts), max(amounts)
        return ranges


def _extrapolation_warnings(ranges: dict[str, tuple[float, float]], job: Row) -> list[str]:
    return [
        f"extrapolating: training had {name} from {setting_text(low)} to {setting_text(high)}"
        for name, (low, high) in ranges.items()
        if is_number(job.get(name)) and not low <= job[name] <= high
    ]


def _failure_warning(program: str, is_expected_to_solve: bool | None) -> str:
    if is_expected_to_solve is None:
        return "may fail: some training jobs failed, and the model's file does not record which"
    return f"expected to fail: the nearest training jobs of {program} did not solve their system"
