"""From the outcomes of a run's repetitions, and its measurements, to its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from time import time
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.tries import Briefing, Progress
from solvemeter.errors import SingularMatrixError
from solvemeter.flops import nominal_flops
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.energy.account import RunAccount, accounting
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.faults.injection import FaultLog, Loss
from solvemeter.harness.storage.configuration import RunConfig
from solvemeter.harness.storage.result import SOLVING_PHASES, SolveResult
from solvemeter.harness.storage.rows import FaultRow, RepetitionRow
from solvemeter.kernels.products import choose_gemm
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.solution import Solution, Verification

if TYPE_CHECKING:  # It needs MPI, and a crash is recorded without.
    from solvemeter.harness.recording.gathering import Gathered


@dataclass(frozen=True)
class Outcome:
    """How one repetition ended."""

    status: str
    log: FaultLog
    error: str | None
    check: Verification | None = None
    refinement_steps: int | None = None
    factor_precision: str | None = None
    pivot_growth: float | None = None

    @classmethod
    def of_error(cls, error: Exception, log: FaultLog) -> Outcome:
        status = "singular" if isinstance(error, SingularMatrixError) else "unrecoverable"
        return cls(status, log, str(error))

    @classmethod
    def of_solution(cls, solution: Solution, log: FaultLog) -> Outcome:
        check = solution.verification
        assert check
        status = "passed" if check.passed else "failed"
        factor_precision = "single" if solution.has_single_factors else "double"
        factors = solution.refinement_steps, factor_precision, solution.pivot_growth
        return cls(status, log, check.failure, check, *factors)


@dataclass
class Setting:
    """Where the ranks were, and why each earlier try ended."""

    restarts: tuple[str, ...]
    ranks_by_host: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def describe_run(
    problem: Problem,
    outcomes: Sequence[Outcome],
    setting: Setting,
    has_all_processes: bool,
    gathered: Gathered,
) -> SolveResult:
    """Also writes the tables of repetitions and faults."""
    plan, account, last = problem.plan, gathered.account, outcomes[-1]
    rows = [_repetition_row(account, plan, *numbered) for numbered in enumerate(outcomes)]
    losses = [(number, loss) for number, each in enumerate(outcomes) for loss in each.log.losses]
    account.writer.add_rows(rows)
    account.writer.add_rows([_fault_row(*numbered) for numbered in losses])

    times = [row.solve_seconds for row in rows]
    seconds, joules = _median(times), _median([row.solve_energy_joules for row in rows])
    spread = float(np.ptp(np.array(times))) / seconds if seconds and rows[1:] else None
    has_rate = all(row.gflops for row in rows)
    gigaflop = nominal_flops(plan.size, plan.nrhs) / 1e9 if has_rate else None
    too_short = any(row.too_short for row in rows)
    if not (has_all_processes or account.energy.is_measured):
        account.energy.is_complete = False
    is_metered = account.energy.is_measured and account.energy.is_complete and not too_short
    killed = sorted({rank for loss in last.log.losses for rank in loss.ranks})

    notes = list(_notes(last, setting.restarts))
    if missed := [cause for each in outcomes for cause in each.log.missed_checkpoints.values()]:
        notes.append(
            f"{len(missed)} of the checkpoints did not reach the disk, so their cost is partial "
            f"({missed[0]})"
        )
    if not has_all_processes:
        notes += _notes_on_lost_processes(killed, setting.restarts, account.energy.is_measured)

    timeline, useful_seconds = account.timeline, []
    if has_all_processes:
        useful_seconds = gathered.totals.useful_seconds(plan.compute_ranks, SOLVING_PHASES)
    solving = np.diff(timeline.boundaries)[np.isin(timeline.phases, SOLVING_PHASES)]
    return replace(
        _describe_plan(plan, last.status, last.error),
        gemm=None if problem.method.is_external else choose_gemm(),
        residual=_worst([row.residual for row in rows]),
        backward_error=_worst([row.backward_error for row in rows]),
        row_backward_error=_worst([row.row_backward_error for row in rows]),
        relative_error=_worst([row.relative_error for row in rows]),
        error_estimate=_worst([row.error_estimate for row in rows]),
        pivot_growth=_worst([last.pivot_growth]),
        refinement_steps=last.refinement_steps,
        factor_precision=last.factor_precision,
        repetitions=len(rows),
        solve_seconds=seconds,
        solve_seconds_spread=spread,
        gflops=gigaflop / seconds if gigaflop and seconds else None,
        solve_energy_joules=joules,
        solve_energy_too_short=too_short,
        gflops_per_watt=gigaflop / joules if gigaflop and joules and is_metered else None,
        **_count_faults([loss for _, loss in losses]),
        checkpoints_missed=len(missed),
        resumed_from_step=last.log.resumed_from_step,
        ranks_with_lost_measurements=tuple(killed) if problem.config.kills else (),
        ranks_by_host=setting.ranks_by_host,
        restarts=len(setting.restarts),
        restart_lost_seconds=last.log.restart_lost_seconds,
        notes=(*setting.notes, *notes),
        **pop_efficiencies(useful_seconds, float(solving.sum())),
    )


def write_crash(
    config: RunConfig,
    plan: Plan | None,
    status: str,
    error: str,
    briefing: Briefing | None,
    path: Path,
) -> None:
    """The file of a run whose ranks could not save their measurements, from its logbook."""
    result = SolveResult(solver=config.solver, size=config.size, status=status, error=error)
    result = _describe_plan(plan, status, error) if plan else result
    restarts = briefing.restarts if briefing else ()
    result = replace(result, restarts=len(restarts))
    progress = Progress.load(briefing.logbook) if briefing else None
    if not (briefing and progress):
        notes = (*_notes_on_restarts(restarts), "the measurements of every rank were lost")
        with accounting(path, Timeline(time()), config) as account:
            account.finish(replace(result, notes=notes))
        return

    timeline = progress.timeline
    timeline.end_seconds = max(time() - timeline.origin_unix_seconds, timeline.starts_seconds[-1])
    if timeline.phases[-1] == "restart":  # It never came.
        timeline.end_seconds = timeline.starts_seconds.pop()
        del timeline.phases[-1], timeline.repetitions[-1]
    with accounting(path, timeline, config) as account:
        for node in progress.nodes:
            account.add_lost_node(node, briefing.logbook.samples(node))
        account.energy.is_complete = False
        losses = progress.faults.losses
        account.writer.add_rows([_fault_row(timeline.repetitions[-1], loss) for loss in losses])
        notes = (*_notes_on_restarts(restarts), "the bursts and CPU time of every rank were lost")
        result = replace(result, ranks_by_host=progress.ranks_by_host, notes=notes)
        account.finish(replace(result, **_count_faults(losses)))


def _count_faults(losses: Sequence[Loss]) -> dict[str, int]:
    return {
        "faults_injected": sum(len(loss.ranks) for loss in losses if loss.injected),
        "faults_from_outside": sum(len(loss.ranks) for loss in losses if not loss.injected),
        "faults_recovered": sum(len(loss.ranks) for loss in losses if loss.is_recovered),
    }


def _describe_plan(plan: Plan, status: str, error: str | None) -> SolveResult:
    shared = "size nrhs precision block steps tolerance ranks compute_ranks spare_ranks"
    facts = {name: getattr(plan, name) for name in shared.split()}
    grid = "{}x{}".format(*plan.grid)
    return SolveResult(solver=plan.method.name, grid=grid, status=status, error=error, **facts)


def _notes(last: Outcome, restarts: Sequence[str]) -> Iterator[str]:
    yield from _notes_on_restarts(restarts)
    yield from dict.fromkeys(last.log.notes)
    if last.check and last.check.caveat:
        yield last.check.caveat
    if last.log.resumed_from_step is not None:
        yield f"resumed after step {last.log.resumed_from_step}, so there is no rate"
    if last.log.pending and last.status == "passed":
        yield f"{len(last.log.pending)} of the faults never came due"


def _notes_on_restarts(restarts: Sequence[str]) -> Iterator[str]:
    return (f"try {number} ended: {cause}" for number, cause in enumerate(restarts, 1))


def _notes_on_lost_processes(
    killed: list[int], restarts: Sequence[str], is_measured: bool
) -> Iterator[str]:
    whose = f"{'ranks' if killed[1:] else 'rank'} {', '.join(map(str, killed))}"
    whose = f"{whose if killed else 'a process outside the solve'} before dying"
    yield f"the bursts and CPU time of {'the earlier tries' if restarts else whose} were lost"
    if not is_measured:
        yield "the estimate of energy lacks that CPU time, and is too low"


def _repetition_row(
    account: RunAccount, plan: Plan, number: int, outcome: Outcome
) -> RepetitionRow:
    timeline, check, intervals = account.timeline, outcome.check, list[int]()
    for interval, phase in enumerate(timeline.phases):
        is_reloading = timeline.phases[interval - 1] == "restart"
        if timeline.repetitions[interval] == number and phase == "generate" and not is_reloading:
            intervals.clear()  # A loss before the protection stood makes the solve start again.
        elif timeline.repetitions[interval] == number and phase in SOLVING_PHASES:
            intervals.append(interval)
    seconds = float(np.diff(timeline.boundaries)[intervals].sum())
    has_rate = outcome.status == "passed" and outcome.log.resumed_from_step is None
    return RepetitionRow(
        repetition=number,
        status=outcome.status,
        residual=check.residual if check else None,
        backward_error=check.backward_error if check else None,
        row_backward_error=check.row_backward_error if check else None,
        relative_error=check.relative_error if check else None,
        error_estimate=check.error_estimate if check else None,
        solve_seconds=seconds if check else None,
        gflops=nominal_flops(plan.size, plan.nrhs) / 1e9 / seconds if has_rate else None,
        solve_energy_joules=account.energy.interval_joules[intervals].sum() if check else None,
        measured=account.energy.is_measured,
        too_short=bool(account.energy.too_short[intervals].all()),
    )


def _fault_row(repetition: int, loss: Loss) -> FaultRow:
    redone = None if loss.resumed_step is None else float(max(0, loss.step - loss.resumed_step))
    when = loss.step, loss.time_seconds, loss.injected, loss.during_checkpoint, loss.during_catch_up
    recovery = loss.is_recovered, loss.recovery_seconds, redone, loss.redone_seconds
    return FaultRow(repetition, ",".join(map(str, loss.ranks)), *when, *recovery)


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known == values else None


def _worst(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None and value < math.inf]
    return max(known) if known == values else None
