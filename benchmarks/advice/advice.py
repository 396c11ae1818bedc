"""Each protection's expected time and energy for one solve, and where the cheapest one changes."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from solvemeter.analysis.comparison.configurations import configurations_in
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate
from solvemeter.benchmarks.advice.expectation import FORMULAS, Costs, chance_of_too_many
from solvemeter.benchmarks.advice.laws import Law
from solvemeter.benchmarks.advice.measured import Measured, measure_protections

MOST_SIZE = 50_000_000
RISKY_CHANCE = 0.1
#: A solve that is expected to take longer would never end.
_FOREVER_SECONDS = 1e18
_MAP_SIZES, _MAP_MTBFS = 49, 241


@dataclass(frozen=True)
class Question:
    """`ranks` compute, and spares come on top. `restart_seconds` is for an unprotected solve."""

    size: int
    ranks: int
    mtbf_seconds: float
    restart_seconds: float = 0
    tolerance: int | None = None


@dataclass(frozen=True)
class Option:
    """`seconds` is None for a solve that would never end."""

    measured: Measured
    spare_ranks: int
    seconds: Estimate | None
    joules: Estimate | None
    chance_of_loss: float | None


@dataclass(frozen=True)
class Map:
    """Each array has a plane for each protection, with a row a size and a column an MTBF."""

    protections: list[str]
    sizes: list[int]
    mtbfs_seconds: np.ndarray
    seconds: np.ndarray
    chances_of_loss: np.ndarray

    def cheapest(self, size: int) -> list[str | None]:
        """At each MTBF; None where no solve would end."""
        seconds = self.seconds[:, self.sizes.index(size)]
        return [self.protections[s.argmin()] if np.isfinite(s.min()) else None for s in seconds.T]

    def ranges(self, size: int) -> list[tuple[float, str | None]]:
        """Each stretch of MTBFs that has one cheapest protection, by its least MTBF."""
        names = self.cheapest(size)
        starts = [i for i, name in enumerate(names) if i == 0 or name != names[i - 1]]
        return [(float(self.mtbfs_seconds[i]), names[i]) for i in starts]


@dataclass(frozen=True)
class Advice:
    """`rivals` are the protections that the measurements' noise leaves in the running."""

    question: Question
    options: dict[str, Option]
    best: str | None
    rivals: list[str]
    best_for_energy: str | None
    energy_is_estimate: bool
    measured_sizes: tuple[int, int]
    notes: list[str]

    def map(self) -> Map:
        """From the smallest size that was measured to beyond the largest, or the one asked."""
        asked, (least, most) = self.question, self.measured_sizes
        ends = min(least, asked.size), max(4 * most, min(2 * asked.size, MOST_SIZE))
        sizes = sorted({asked.size, *np.geomspace(*ends, _MAP_SIZES).round().astype(int).tolist()})
        measured = [option.measured for option in self.options.values()]
        shortest, longest = (measured[0].work.at(size, asked.ranks)[0] for size in ends)
        span = (
            min(shortest / 10, asked.mtbf_seconds / 2),
            max(100 * longest, 2 * asked.mtbf_seconds),
        )
        mtbfs = np.geomspace(*span, _MAP_MTBFS)
        planes = [[_expected(m, asked, size, mtbfs, slice(1)) for size in sizes] for m in measured]
        return Map(list(self.options), sizes, mtbfs, *np.moveaxis(np.array(planes), 2, 0))


def advise(paths: Sequence[Path], where: Where, question: Question) -> Advice:
    configurations, *others = configurations_in(paths, where, Tariff())
    notes = list(configurations.notes)
    if others:
        notes.append(f"only the jobs with {configurations.label} are used; --where chooses others")
    measured = measure_protections(configurations, question.tolerance, notes)
    mtbf = np.array([question.mtbf_seconds])
    expected = {name: _expected(m, question, question.size, mtbf) for name, m in measured.items()}
    options = {name: _option(measured[name], question, *expected[name]) for name in measured}
    drawn = {name: seconds for name, (seconds, _) in expected.items()}

    best = _least({name: option.seconds for name, option in options.items()})
    rivals = [name for name in drawn if best and name != best and _may_beat(drawn, name, best)]
    best_for_energy = _least({name: option.joules for name, option in options.items()})
    if any(option.seconds and not option.joules for option in options.values()):
        best_for_energy = None
    points = np.vstack([each.work.points for each in measured.values()])
    notes += _notes_on_reach(question, measured)
    if best and (options[best].chance_of_loss or 0) > RISKY_CHANCE:
        notes.append(f"{best} may well lose all to failures in a recovery; raise the tolerance")
    sizes = int(points[:, 0].min()), int(points[:, 0].max())
    verdicts = best, rivals, best_for_energy, configurations.energy_is_estimate
    return Advice(question, options, *verdicts, sizes, list(dict.fromkeys(notes)))


def _expected(
    measured: Measured, asked: Question, size: int, mtbfs: np.ndarray, draws: slice = slice(None)
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds, and the chance of a loss beyond the tolerance."""
    plan = measured.plan(size, asked.ranks)
    costs = measured.costs(size, asked.ranks, asked.restart_seconds)
    costs = Costs(*(values[draws] for values in astuple(costs)))
    with np.errstate(over="ignore", invalid="ignore"):
        seconds = FORMULAS[measured.protection](plan, costs, mtbfs)
        chances = chance_of_too_many(plan, costs, mtbfs, seconds)
    return np.where(seconds < _FOREVER_SECONDS, seconds, np.inf), chances


def _option(
    measured: Measured, asked: Question, seconds: np.ndarray, chances: np.ndarray
) -> Option:
    plan = measured.plan(asked.size, asked.ranks)
    if np.isinf(seconds[0]):
        return Option(measured, plan.spare_ranks, None, None, None)
    joules, chance = None, float(chances[0]) if plan.tolerance else None
    if measured.watts:
        watts = measured.watts.at(asked.size, asked.ranks) * plan.ranks
        joules = _estimate(seconds * watts, measured.work)
    return Option(measured, plan.spare_ranks, _estimate(seconds, measured.work), joules, chance)


def _estimate(drawn: np.ndarray, work: Law) -> Estimate:
    if not work.is_repeated:
        return Estimate(float(drawn[0]))
    ends = np.quantile(drawn, [MISS_CHANCE / 2, 1 - MISS_CHANCE / 2], method="nearest")
    return Estimate(float(drawn[0]), float(min(drawn[0], ends[0])), float(max(drawn[0], ends[1])))


def _least(estimates: Mapping[str, Estimate | None]) -> str | None:
    values = {name: estimate.value for name, estimate in estimates.items() if estimate}
    return min(values, key=values.__getitem__, default=None)


def _may_beat(drawn: Mapping[str, np.ndarray], rival: str, best: str) -> bool:
    return bool(np.mean(drawn[rival] < drawn[best]) > MISS_CHANCE / 2)


def _notes_on_reach(question: Question, measured: Mapping[str, Measured]) -> list[str]:
    notes = []
    for each in measured.values():
        points = each.work.points.astype(int)
        asked = {"size": question.size, "rank count": question.ranks}
        for (name, value), known in zip(asked.items(), points.T, strict=True):
            if not known.min() <= value <= known.max():
                span = " to ".join(f"{end:,}" for end in sorted({known.min(), known.max()}))
                cause = f"the {name} is outside what was measured ({span})"
                notes.append(f"{cause}: this is an extrapolation, and no interval covers its error")
        if not each.work.is_repeated:
            notes.append("jobs that were not repeated give no interval")
    return notes
