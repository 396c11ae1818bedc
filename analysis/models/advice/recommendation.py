"""Recommending the fault protection under which a solve costs the least time or energy."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from solvemeter.analysis.models.advice.costs import Measured, measure_strategies
from solvemeter.analysis.models.advice.evidence import Evidence, list_reasons
from solvemeter.analysis.models.advice.expected_cost import WHOLE_JOB_ENERGY, Pricing
from solvemeter.analysis.models.advice.question import (
    IN_MEMORY,
    PROTECTIONS,
    Layout,
    Question,
    Strategy,
    measured_ranks_per_node,
)
from solvemeter.analysis.models.advice.scaling_laws import ASSUMED_NOISE
from solvemeter.analysis.models.advice.validity import out_of_reach, runs_to_make
from solvemeter.analysis.uncertainty import MISS_CHANCE, Estimate
from solvemeter.errors import InputError

#: No protection is recommended if extrapolation alone sets the ends of its interval further apart.
_MOST_EXTRAPOLATED_RATIO = 100
_RUNS_FOR = {
    "none": "a solver without a tolerance",
    "checkpoints": "lu with a tolerance and a fault",
    "checksums": "ime with a tolerance and a fault",
    "disk": "a solver with --checkpoint-dir",
}


@dataclass(frozen=True)
class Option:
    """What one protection comes to. If it is not on offer, `reason` says why.

    `pricings` has the strategies that offer it, the quickest first, and the figures are that one's.
    `seconds` is None for a solve that would never end. `survives` says whether the solve keeps its
    work through a failure, and `least_tolerance` from which tolerance it would.
    """

    strategy: Strategy | None = None
    reason: str | None = None
    is_measured: bool = False
    survives: bool | None = None
    least_tolerance: int | None = None
    pricings: list[Pricing] = field(default_factory=list)
    drawn_seconds: np.ndarray | None = None
    seconds: Estimate | None = None
    joules: Estimate | None = None
    restart_seconds: Estimate | None = None
    chance_of_loss: float | None = None


@dataclass(frozen=True)
class Advice:
    """The answer to a question. `options` has every protection, whether it is on offer or not.

    `rivals` are the protections that may be quicker than the `best`, within the uncertainty.
    `best_if_job_ends` is the quickest that does not need the MPI job to outlive the failure.
    `settings` are those of the measured jobs, such as the precision, which the figures hold for.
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
        return {name: option for name, option in self.options.items() if option.pricings}


def advise(evidence: Evidence, question: Question) -> Advice:
    """Raises `InputError` if the jobs cannot support an answer."""
    _require_tolerance(evidence, question.tolerance)
    adviser = _Adviser(evidence, question)
    options = {protection: adviser.option(protection) for protection in PROTECTIONS}
    if not (baseline := options["none"]).pricings:
        subject = f" for {baseline.strategy}" if baseline.strategy else ""
        raise InputError(f"these jobs cannot support an answer{subject}: {baseline.reason}")

    seconds = {name: option.seconds for name, option in options.items()}
    best = _least(seconds)
    if best:
        _require_useful_interval(options[best].pricings[0], question)
    drawn = {name: o.drawn_seconds for name, o in options.items() if o.drawn_seconds is not None}
    rivals = [name for name in drawn if best and may_beat(drawn[name], drawn[best])]
    best_if_job_ends = _least({name: seconds[name] for name in ("none", "disk")})
    best_for_energy = _least({name: option.joules for name, option in options.items()})
    if any(option.seconds and not option.joules for option in options.values()):
        best_for_energy = None

    used = [option.pricings[0] for option in options.values() if option.pricings]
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
    """Return whether the rival is quicker in more of the draws than an interval leaves out."""
    return np.mean(rival_seconds < best_seconds, axis=0) > MISS_CHANCE / 2


def interval_ends(drawn: np.ndarray) -> np.ndarray:
    return np.quantile(drawn, [MISS_CHANCE / 2, 1 - MISS_CHANCE / 2], axis=0, method="nearest")


class _Adviser:
    """Chooses a strategy for each protection, and keeps the reason for passing over the others."""

    def __init__(self, evidence: Evidence, question: Question) -> None:
        self._evidence, self._question = evidence, question
        self._measured = measure_strategies(evidence)
        self._passed_over: dict[Strategy, str] = {}
        ranks_per_node, self.layout_source = measured_ranks_per_node(evidence.placed)
        self._measured_layout = Layout(
            evidence.planner, question.ranks, ranks_per_node, question.failure == "node"
        )
        self.layout = replace(
            self._measured_layout, ranks_per_node=question.ranks_per_node or ranks_per_node
        )

    def option(self, protection: str) -> Option:
        known = {*self._measured, *self._evidence.trials}
        strategies = sorted(each for each in known if each.protection == protection)
        offered: list[Option] = []
        too_far: list[Strategy] = []
        for strategy in strategies:
            if reason := self._objection(strategy):
                self._passed_over[strategy] = reason
            elif reason := self._why_too_far(strategy):
                self._passed_over[strategy] = reason
                too_far.append(strategy)
            elif offered and strategy.is_in_memory:
                self._passed_over[strategy] = "a smaller tolerance survives; --tolerance chooses"
            else:
                offered.append(self._priced(self._measured[strategy]))

        solver = next((each for each, name in IN_MEMORY.items() if name == protection), None)
        least_tolerance = self.layout.least_tolerance(solver) if solver else None
        if not offered:
            return replace(
                self._not_offered(protection, strategies), least_tolerance=least_tolerance
            )
        quickest, *slower = sorted(offered, key=self._time_then_work)
        pricings = [each.pricings[0] for each in (quickest, *slower)]
        if solver is None and (quicker := self._quicker_among(too_far, pricings[0].measured)):
            for pricing in pricings:
                self._passed_over[pricing.measured.strategy] = f"{quicker} may be quicker here"
            reason = (
                f"{quicker.solver} may be quicker than {pricings[0].measured.strategy.solver}, "
                f"but {self._passed_over[quicker]}"
            )
            return Option(quicker, reason, is_measured=True, survives=self._survives(quicker))
        for pricing in pricings[1:]:
            self._passed_over[pricing.measured.strategy] = f"{quickest.strategy} is quicker here"
        return replace(quickest, pricings=pricings, least_tolerance=least_tolerance)

    def count_jobs(self, used: list[Pricing]) -> tuple[int, Counter[str]]:
        """Count the jobs behind the figures, and all others by the reason."""
        evidence, unused = self._evidence, self._evidence.unused.copy()
        laws = [pricing.measured.work for pricing in used]
        count = 0
        for strategy, jobs in evidence.jobs.items():
            if any(law is self._measured[strategy].work for law in laws):
                count += len(jobs)
            else:
                unused[f"{strategy} is not offered, as {self._passed_over[strategy]}"] += len(jobs)

        kinds = {
            (each.measured.strategy.solver, each.measured.strategy.is_on_disk)
            for each in used
            if each.measured.restart.whole and each.restart_seconds is None
        }
        restarts = evidence.restarted["solver", "has_resumed"].rows()
        used_restarts = sum(kind in kinds for kind in restarts)
        reason = "they were started again, in a way that no figure here needs"
        unused[reason] += len(restarts) - used_restarts
        return count + used_restarts, +unused

    def _time_then_work(self, option: Option) -> tuple[float, float]:
        """Order options by their expected time, and those that never end by their work."""
        work = option.pricings[0].costs(self._question.size).work[0]
        return option.seconds.value if option.seconds else np.inf, work

    def _work_seconds(self, strategy: Strategy) -> float:
        """Return the best estimate of a strategy's work, however far away its jobs are."""
        return self._measured[strategy].work.at(self._question.size, self._question.ranks)[0]

    def _quicker_among(self, strategies: list[Strategy], offered: Measured) -> Strategy | None:
        """Return the strategy with the least work, if that is another solver's than the offered."""
        others = [each for each in strategies if each.solver != offered.strategy.solver]
        least = min([offered.strategy, *others], key=self._work_seconds)
        return None if least == offered.strategy else least

    def _survives(self, strategy: Strategy) -> bool:
        if strategy.is_in_memory:
            return strategy.solver in IN_MEMORY and self.layout.failures_survived(*strategy[1:]) > 0
        return strategy.is_on_disk

    def _objection(self, strategy: Strategy) -> str | None:
        """Say why a strategy cannot be offered for this question."""
        question = self._question
        if strategy.is_in_memory and question.tolerance not in (None, strategy.tolerance):
            return f"--tolerance is {question.tolerance}"
        if strategy.is_in_memory and strategy.solver in IN_MEMORY and not self._survives(strategy):
            return self._why_it_is_lost(strategy)
        if strategy in self._evidence.obstacles:
            return self._evidence.obstacles[strategy]
        measured = self._measured.get(strategy)
        trials = measured.trials if measured else self._evidence.trials[strategy]
        if reason := trials.objection(question.size, question.ranks):
            return reason
        if strategy.is_on_disk and strategy.tolerance and not self.layout.node_fails:
            return "it would recover a process in memory; measure the two protections apart"
        return None

    def _why_too_far(self, strategy: Strategy) -> str | None:
        """Say why a strategy's jobs are too far from the question to price it."""
        question, work = self._question, self._measured[strategy].work
        if reason := out_of_reach(work, question.size, question.ranks):
            return reason
        is_wider = question.ranks > max(self.layout.ranks_per_node, work.points[:, 1].max())
        if is_wider and self._evidence.placed["nodes"].fill_null(1).max() == 1:
            return (
                "every job ran on one node, so nothing shows what a network costs; measure jobs on "
                f"several nodes, or give --ranks-per-node if a node holds {question.ranks:,} ranks"
            )
        return None

    def _why_it_is_lost(self, strategy: Strategy) -> str:
        _, solver, tolerance = strategy
        layout, lost = self.layout, self.layout.ranks_lost(solver, tolerance)
        if layout.nodes(solver, tolerance) == 1:
            cause = "the job has one node, whose loss takes the spares too"
        elif lost > tolerance:
            cause = f"a node holds {lost:,} ranks" + (
                " of a process row" if solver == "ime" else ""
            )
        else:
            cause = "the job has more ranks than it can protect"
        if (least := layout.least_tolerance(solver)) is None:
            return f"{cause}; no tolerance up to {layout.planner.max_tolerance} would survive"
        nodes = layout.nodes(solver, least)
        return f"{cause}; a tolerance of {least} on {nodes:,} nodes would survive"

    def _not_offered(self, protection: str, known: list[Strategy]) -> Option:
        """Describe the strategy that came nearest to being offered."""
        if not known:
            return Option(reason=f"no job has it; measure {_RUNS_FOR[protection]}")

        def nearness(strategy: Strategy) -> tuple[bool, bool, bool, int, float]:
            is_asked = self._question.tolerance in (None, strategy.tolerance)
            survives = self._survives(strategy)
            tolerance = -strategy.tolerance if survives else strategy.tolerance
            is_measured = strategy in self._measured
            work = self._work_seconds(strategy) if is_measured else 0
            return is_asked, survives, is_measured, tolerance, -work

        nearest = max(known, key=nearness)
        is_known = not nearest.is_in_memory or nearest.solver in IN_MEMORY
        survives = self._survives(nearest) if is_known else None
        return Option(nearest, self._passed_over[nearest], nearest in self._measured, survives)

    def _priced(self, measured: Measured) -> Option:
        question, strategy = self._question, measured.strategy
        pricing = Pricing(measured, self.layout, self._measured_layout, question.restart_seconds)
        costs = pricing.costs(question.size)
        seconds, chances = pricing.expected(question.size, costs, np.array(question.mtbf_seconds))
        watts = pricing.watts(question.size, self._evidence.configurations.energy)
        return Option(
            strategy,
            is_measured=True,
            survives=self._survives(strategy),
            pricings=[pricing],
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


def _require_useful_interval(best: Pricing, question: Question) -> None:
    """Refuse where failures magnify the error of an extrapolation by orders of magnitude."""
    low, high = interval_ends(best.extrapolated_seconds(question.size, question.mtbf_seconds))
    if high > _MOST_EXTRAPOLATED_RATIO * low:
        runs = runs_to_make(best.measured.work, question.size, question.ranks)
        raise InputError(
            f"these jobs cannot support an answer for {best.measured.strategy}: at this MTBF, "
            f"carrying its times to n = {question.size:,} leaves its expected time uncertain by "
            f"more than a factor of {_MOST_EXTRAPOLATED_RATIO}; {runs}"
        )


def _estimate(drawn: np.ndarray) -> Estimate | None:
    if np.isinf(drawn[0]):
        return None
    low, high = interval_ends(drawn)
    return Estimate(float(drawn[0]), float(min(drawn[0], low)), float(max(drawn[0], high)))


def _least(estimates: Mapping[str, Estimate | None]) -> str | None:
    values = {name: estimate.value for name, estimate in estimates.items() if estimate}
    return min(values, key=values.__getitem__, default=None)


def _notes_on_assumptions(evidence: Evidence, used: list[Pricing]) -> Iterator[str]:
    """Label what the intervals allow for, but no job has measured."""
    for pricing in used:
        if pricing.measured.is_stand_in:
            yield "no job was unprotected, so that time is estimated from protected solves' steps"
        if pricing.measured.watts and evidence.configurations.energy.column == WHOLE_JOB_ENERGY:
            yield "a solve's power is estimated from that of its whole job"
        if not pricing.measured.work.freedom:
            yield f"jobs that were not repeated are taken to vary by {ASSUMED_NOISE:.0%}"
        if pricing.placement_distance:
            measured = pricing.measured_layout.ranks_per_node
            yield f"the jobs had up to {measured:,} ranks per node, so the intervals are wider"
