"""Recommending the fault protection under which a solve costs the least time or energy."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from solvemeter.analysis.models.advice.costs import MeasuredCosts, measure_strategies
from solvemeter.analysis.models.advice.evidence import Evidence, list_reasons
from solvemeter.analysis.models.advice.expected_cost import WHOLE_JOB_ENERGY, CostEstimator
from solvemeter.analysis.models.advice.question import (
    Layout,
    Question,
    Strategy,
    measured_ranks_per_node,
)
from solvemeter.analysis.models.advice.scaling_laws import ASSUMED_NOISE
from solvemeter.analysis.models.advice.validity import suggest_runs, why_out_of_range
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate
from solvemeter.errors import InputError

#: No protection is recommended if extrapolation alone puts the ends of its interval further apart
#: than this ratio.
_MAX_EXTRAPOLATED_RATIO = 100
_RUNS_FOR = {
    "none": "a solver without a tolerance",
    "checkpoints": "{} with a tolerance and a fault",
    "checksums": "{} with a tolerance and a fault",
    "reconstruction": "{} with a tolerance, the protection reconstruction and a fault",
    "disk": "a solver with --checkpoint-dir",
}


@dataclass(frozen=True)
class Option:
    """The expected time and energy of a solve under one protection, or why it is not offered.

    `reason` is set if the protection is not offered. `estimators` has one entry for each strategy
    with this protection that can be offered, the quickest first, and the values are those of the
    first. `drawn_seconds` has the Monte Carlo draws behind `seconds`, which is None for a solve
    that would never end. `survives` is whether the solve keeps its work through a failure, and
    `least_tolerance` is the smallest tolerance with which it would.
    """

    strategy: Strategy | None = None
    reason: str | None = None
    is_measured: bool = False
    survives: bool | None = None
    least_tolerance: int | None = None
    estimators: list[CostEstimator] = field(default_factory=list)
    drawn_seconds: np.ndarray | None = None
    seconds: Estimate | None = None
    joules: Estimate | None = None
    restart_seconds: Estimate | None = None
    chance_of_loss: float | None = None


@dataclass(frozen=True)
class Advice:
    """The result of `advise`: the cost of each protection for one solve, and the best choice.

    `options` has every protection, whether it is offered or not. `best` names the quickest, and is
    None if no solve would end. `rivals` are the protections that may be quicker than the `best`,
    within the uncertainty. `best_if_job_ends` is the quickest that does not need the MPI job to
    outlive the failure. `settings` are those of the measured jobs, such as the precision, to which
    the estimates apply. `best_for_energy` is None unless every protection with an expected time has
    an expected energy.
    """

    question: Question
    settings: dict[str, Any]
    layout: Layout
    layout_source: str | None
    options: dict[str, Option]
    best: str | None
    rivals: list[str]
    best_if_job_ends: str | None
    best_for_energy: str | None
    energy_is_estimate: bool
    jobs_used: int
    unused: Counter[str]
    notes: list[str]

    @property
    def offered(self) -> dict[str, Option]:
        return {name: option for name, option in self.options.items() if option.estimators}


def advise(evidence: Evidence, question: Question) -> Advice:
    """Estimate a solve's expected time and energy under each protection, and choose the best.

    Raise `InputError` if the measured jobs cannot support an answer.
    """
    _require_tolerance(evidence, question.tolerance)
    adviser = _Adviser(evidence, question)
    options = {protection: adviser.option(protection) for protection in evidence.protections}
    if not (baseline := options["none"]).estimators:
        subject = f" for {baseline.strategy}" if baseline.strategy else ""
        raise InputError(f"these jobs cannot support an answer{subject}: {baseline.reason}")

    seconds = {name: option.seconds for name, option in options.items()}
    best = _cheapest(seconds)
    if best:
        _require_useful_interval(options[best].estimators[0], question)
    drawn = {name: o.drawn_seconds for name, o in options.items() if o.drawn_seconds is not None}
    rivals = [name for name in drawn if best and may_beat(drawn[name], drawn[best])]
    best_if_job_ends = _cheapest({name: seconds[name] for name in ("none", "disk")})
    best_for_energy = _cheapest({name: option.joules for name, option in options.items()})
    if any(option.seconds and not option.joules for option in options.values()):
        best_for_energy = None

    used = [option.estimators[0] for option in options.values() if option.estimators]
    jobs_used, unused = adviser.count_jobs(used)
    # The jobs that a comparison leaves out are already among the unused.
    notes = [text for text in evidence.configurations.notes if ", left out: " not in text]
    notes += [*_notes_on_assumptions(evidence, used), *list_reasons(unused)]
    return Advice(
        question=question,
        settings=evidence.settings,
        layout=adviser.layout,
        layout_source=None if question.ranks_per_node else adviser.layout_source,
        options=options,
        best=best,
        rivals=rivals,
        best_if_job_ends=best_if_job_ends,
        best_for_energy=best_for_energy,
        energy_is_estimate=evidence.configurations.energy_is_estimate,
        jobs_used=jobs_used,
        unused=unused,
        notes=list(dict.fromkeys(notes)),
    )


def may_beat(rival_seconds: np.ndarray, best_seconds: np.ndarray) -> np.ndarray:
    """Return whether the rival is quicker than the best in more than 2.5% of the draws.

    The draws lie along the first axis, and the result has the other axes. 2.5% is the fraction
    which a 95% interval leaves out on one side.
    """
    return np.mean(rival_seconds < best_seconds, axis=0) > MISS_CHANCE / 2


def interval_ends(drawn: np.ndarray) -> np.ndarray:
    """Return the low and the high end of the 95% interval of draws along the first axis."""
    return np.quantile(drawn, [MISS_CHANCE / 2, 1 - MISS_CHANCE / 2], axis=0, method="nearest")


class _Adviser:
    """A helper that chooses a strategy for each protection, and records why it rejects others."""

    def __init__(self, evidence: Evidence, question: Question) -> None:
        self._evidence, self._question = evidence, question
        self._measured, self._protections = (
            measure_strategies(evidence),
            evidence.planner.protections,
        )
        self._rejections: dict[Strategy, str] = {}
        ranks_per_node, self.layout_source = measured_ranks_per_node(evidence.all_jobs)
        self._measured_layout = Layout(
            evidence.planner, question.ranks, ranks_per_node, question.failure == "node"
        )
        self.layout = replace(
            self._measured_layout, ranks_per_node=question.ranks_per_node or ranks_per_node
        )

    def option(self, protection: str) -> Option:
        """Return a protection's option, from the quickest of its strategies that can be offered.

        Of the in-memory strategies, only the one with the smallest tolerance that can be offered is
        considered. If none can be, the option has a reason and no costs. The protections "none" and
        "disk" are also not offered if another solver may be quicker but was measured too far from
        the question. The reason for rejecting each other strategy is recorded.
        """
        known = {*self._measured, *self._evidence.outcomes}
        strategies = sorted(each for each in known if each.protection == protection)
        offered: list[Option] = []
        too_far: list[Strategy] = []
        for strategy in strategies:
            if reason := self._why_not_offered(strategy):
                self._rejections[strategy] = reason
            elif reason := self._why_too_far(strategy):
                self._rejections[strategy] = reason
                too_far.append(strategy)
            elif offered and strategy.is_in_memory:
                self._rejections[strategy] = "a smaller tolerance survives; --tolerance chooses"
            else:
                offered.append(self._estimated_option(self._measured[strategy]))

        solver = self._solver_with(protection)
        least_tolerance = self.layout.least_tolerance(solver) if solver else None
        if not offered:
            return replace(
                self._not_offered(protection, strategies), least_tolerance=least_tolerance
            )
        quickest, *slower = sorted(offered, key=self._time_then_work)
        estimators = [each.estimators[0] for each in (quickest, *slower)]
        if solver is None and (quicker := self._quicker_among(too_far, estimators[0].measured)):
            for estimator in estimators:
                self._rejections[estimator.measured.strategy] = f"{quicker} may be quicker here"
            reason = (
                f"{quicker.solver} may be quicker than {estimators[0].measured.strategy.solver}, "
                f"but {self._rejections[quicker]}"
            )
            return Option(quicker, reason, is_measured=True, survives=self._survives(quicker))
        for estimator in estimators[1:]:
            self._rejections[estimator.measured.strategy] = f"{quickest.strategy} is quicker here"
        return replace(quickest, estimators=estimators, least_tolerance=least_tolerance)

    def count_jobs(self, used: list[CostEstimator]) -> tuple[int, Counter[str]]:
        """Count the jobs that the `used` estimators rest on, and count all other jobs by reason."""
        evidence, unused = self._evidence, self._evidence.unused.copy()
        laws = [estimator.measured.work for estimator in used]
        count = 0
        for strategy, jobs in evidence.jobs.items():
            if any(law is self._measured[strategy].work for law in laws):
                count += len(jobs)
            else:
                unused[f"{strategy} is not offered, as {self._rejections[strategy]}"] += len(jobs)

        kinds = {
            (each.measured.strategy.solver, each.measured.strategy.is_on_disk)
            for each in used
            if each.measured.restart.total and each.restart_seconds is None
        }
        restarts = evidence.restarted["solver", "has_resumed"].rows()
        used_restarts = sum(kind in kinds for kind in restarts)
        reason = "they were started again, in a way that no figure here needs"
        unused[reason] += len(restarts) - used_restarts
        return count + used_restarts, +unused

    def _solver_with(self, protection: str) -> str | None:
        """Return the solver of the measured kind that has this protection in memory, if any."""
        solvers = [solver for solver, own in self._protections.items() if protection in own]
        return (solvers[-1] if self._evidence.is_iterative else solvers[0]) if solvers else None

    def _time_then_work(self, option: Option) -> tuple[float, float]:
        """Return an option's sort key: its expected time, then its work to break ties."""
        work = option.estimators[0].costs(self._question.size).work[0]
        return option.seconds.value if option.seconds else np.inf, work

    def _work_seconds(self, strategy: Strategy) -> float:
        """Return the estimated time of a strategy's steps, even far outside its measured range."""
        return self._measured[strategy].work.at(self._question.size, self._question.ranks)[0]

    def _quicker_among(self, strategies: list[Strategy], offered: MeasuredCosts) -> Strategy | None:
        """Return another solver's strategy whose steps take less time than `offered`'s, or None.

        If several of the `strategies` do, the quickest is returned.
        """
        others = [each for each in strategies if each.solver != offered.strategy.solver]
        least = min([offered.strategy, *others], key=self._work_seconds)
        return None if least == offered.strategy else least

    def _survives(self, strategy: Strategy) -> bool:
        if strategy.is_in_memory:
            return (
                strategy.solver in self._protections
                and self.layout.failures_survived(*strategy[1:]) > 0
            )
        return strategy.is_on_disk

    def _why_not_offered(self, strategy: Strategy) -> str | None:
        """Return why a strategy cannot be offered for this question, or None.

        Whether its jobs are near enough in size and ranks is left to `_why_too_far`.
        """
        question = self._question
        if strategy.is_in_memory and question.tolerance not in (None, strategy.tolerance):
            return f"--tolerance is {question.tolerance}"
        if (
            strategy.is_in_memory
            and strategy.solver in self._protections
            and not self._survives(strategy)
        ):
            return self._why_not_survived(strategy)
        if strategy in self._evidence.obstacles:
            return self._evidence.obstacles[strategy]
        measured = self._measured.get(strategy)
        outcomes = measured.outcomes if measured else self._evidence.outcomes[strategy]
        if reason := outcomes.why_ruled_out(question.size, question.ranks):
            return reason
        if strategy.is_on_disk and strategy.tolerance and not self.layout.node_fails:
            return "it would recover a process in memory; measure the two protections apart"
        return None

    def _why_too_far(self, strategy: Strategy) -> str | None:
        """Return why a strategy's jobs are too far from the question for an estimate, or None."""
        question, work = self._question, self._measured[strategy].work
        if reason := why_out_of_range(work, question.size, question.ranks):
            return reason
        is_wider = question.ranks > max(self.layout.ranks_per_node, work.points[:, 1].max())
        if is_wider and self._evidence.all_jobs["nodes"].fill_null(1).max() == 1:
            return (
                "every job ran on one node, so nothing shows what a network costs; measure jobs on "
                f"several nodes, or give --ranks-per-node if a node holds {question.ranks:,} ranks"
            )
        return None

    def _why_not_survived(self, strategy: Strategy) -> str:
        """Explain why a strategy does not survive a failure, and which tolerance would."""
        _, solver, tolerance = strategy
        layout, lost = self.layout, self.layout.ranks_lost(solver, tolerance)
        if layout.node_fails and layout.nodes(solver, tolerance) == 1:
            cause = "the job has one node, whose loss takes the spares too"
        elif lost > tolerance:
            cause = f"a node holds {lost:,} ranks" + (
                " of a process row" if strategy.protection == "checksums" else ""
            )
        else:
            cause = "the job has more ranks than it can protect"
        if (least := layout.least_tolerance(solver)) is None:
            return f"{cause}; no tolerance up to {layout.planner.max_tolerance} would survive"
        nodes = layout.nodes(solver, least)
        return f"{cause}; a tolerance of {least} on {nodes:,} nodes would survive"

    def _not_offered(self, protection: str, known: list[Strategy]) -> Option:
        """Return the option of a protection that is not offered, with the reason.

        The reason is that of the strategy that came nearest to being offered.
        """
        if not known:
            runs = _RUNS_FOR[protection].format(self._solver_with(protection))
            return Option(reason=f"no job has it; measure {runs}")

        def nearness(strategy: Strategy) -> tuple[bool, bool, bool, int, float]:
            is_asked = self._question.tolerance in (None, strategy.tolerance)
            survives = self._survives(strategy)
            tolerance = -strategy.tolerance if survives else strategy.tolerance
            is_measured = strategy in self._measured
            work = self._work_seconds(strategy) if is_measured else 0
            return is_asked, survives, is_measured, tolerance, -work

        nearest = max(known, key=nearness)
        is_known = not nearest.is_in_memory or nearest.solver in self._protections
        survives = self._survives(nearest) if is_known else None
        return Option(nearest, self._rejections[nearest], nearest in self._measured, survives)

    def _estimated_option(self, measured: MeasuredCosts) -> Option:
        question, strategy = self._question, measured.strategy
        estimator = CostEstimator(
            measured, self.layout, self._measured_layout, question.restart_seconds
        )
        costs = estimator.costs(question.size)
        seconds, chances = estimator.expected(question.size, costs, np.array(question.mtbf_seconds))
        watts = estimator.watts(question.size, self._evidence.configurations.energy)
        return Option(
            strategy,
            is_measured=True,
            survives=self._survives(strategy),
            estimators=[estimator],
            drawn_seconds=seconds,
            seconds=_estimate(seconds),
            joules=None if watts is None else _estimate(seconds * watts),
            restart_seconds=_estimate(costs.restart),
            chance_of_loss=float(chances[0]),
        )


def _require_tolerance(evidence: Evidence, tolerance: int | None) -> None:
    strategies = [*evidence.jobs, *evidence.obstacles]
    measured = sorted({each.tolerance for each in strategies if each.is_in_memory})
    if tolerance and tolerance not in measured:
        found = ", ".join(map(str, measured)) or "none"
        raise InputError(f"no job has a tolerance of {tolerance}; they have {found}")


def _require_useful_interval(best: CostEstimator, question: Question) -> None:
    """Raise `InputError` if failures magnify the extrapolation error by orders of magnitude."""
    low, high = interval_ends(best.extrapolated_seconds(question.size, question.mtbf_seconds))
    if high > _MAX_EXTRAPOLATED_RATIO * low:
        runs = suggest_runs(best.measured.work, question.size, question.ranks)
        raise InputError(
            f"these jobs cannot support an answer for {best.measured.strategy}: at this MTBF, "
            f"extrapolating to n = {question.size:,} leaves its expected time uncertain by "
            f"more than a factor of {_MAX_EXTRAPOLATED_RATIO}; {runs}"
        )


def _estimate(drawn: np.ndarray) -> Estimate | None:
    """Return an uncertain value's best estimate and 95% interval, or None if it is infinite.

    `drawn` has the best estimate, followed by the random draws. Only an infinite best estimate
    gives None; the interval's high end may be infinite.
    """
    if np.isinf(drawn[0]):
        return None
    low, high = interval_ends(drawn)
    return Estimate(float(drawn[0]), float(min(drawn[0], low)), float(max(drawn[0], high)))


def _cheapest(estimates: Mapping[str, Estimate | None]) -> str | None:
    values = {name: estimate.value for name, estimate in estimates.items() if estimate}
    return min(values, key=values.__getitem__, default=None)


def _notes_on_assumptions(evidence: Evidence, used: list[CostEstimator]) -> Iterator[str]:
    """Yield a note for each assumption that the estimates rest on and that no job has measured."""
    for estimator in used:
        if estimator.measured.is_stand_in:
            yield "no job was unprotected, so that time is estimated from protected solves' steps"
        if estimator.measured.watts and evidence.configurations.energy.column == WHOLE_JOB_ENERGY:
            yield "a solve's power is estimated from that of its whole job"
        if not estimator.measured.work.degrees_of_freedom:
            yield f"jobs that were not repeated are taken to vary by {ASSUMED_NOISE:.0%}"
        if estimator.placement_distance:
            measured = estimator.measured_layout.ranks_per_node
            yield f"the jobs had up to {measured:,} ranks per node, so the intervals are wider"
