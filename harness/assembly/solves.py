"""Computing the result of a solve from its repetitions' outcomes, times and energy."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from statistics import median
from typing import Any, cast

import numpy as np
from msgspec.structs import asdict

from solvemeter.flops import nominal_flops
from solvemeter.harness.assembly.bursts import Totals
from solvemeter.harness.assembly.history import History
from solvemeter.harness.assembly.silent_errors import flip_rows, notes_on_flips
from solvemeter.harness.energy.job import RunAccount
from solvemeter.harness.faults.injection import FaultLog, Loss
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.records.result import SOLVING_PHASES, FaultRow, FlipRow, RepetitionRow
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Solved

#: The error metrics that verification reports for each repetition.
ERROR_METRICS = (
    "residual",
    "backward_error",
    "row_backward_error",
    "relative_error",
    "error_estimate",
)
#: A user's solver gets a note if its first repetition takes this many times the median.
_SUSPECT_RATIO = 5
#: The result fields that the last repetition supplies.
_FIGURES_OF_THE_LAST = ("refinement_steps", "factor_precision", "iterations", "nonzeros")


def describe_solve(
    account: RunAccount, history: History, totals: Totals, is_complete: bool
) -> tuple[dict[str, Any], list[str]]:
    """Write a solve's tables of repetitions and faults, and return its result fields and notes.

    `is_complete` says that the run had one attempt, and that none of its processes died.
    """
    config, logs = cast(RunConfig, history.config), history.fault_logs()
    planned = max(history.all(events.Planned), key=attrgetter("attempt"), default=None)
    fields: dict[str, Any] = {"solver": config.solver, "size": config.size}
    fields |= {k: v for k, v in asdict(planned.result).items() if v is not None} if planned else {}
    notes = [*fields.pop("notes", ())]
    if planned and planned.attempt < history.attempt:
        fields.pop("ranks_by_host", None)
    causes = (each.cause for each in history.all(events.Restarted))
    notes += (f"attempt {number} ended: {cause}" for number, cause in enumerate(causes, 1))
    fields["restarts"] = history.attempt
    if hashed := history.last(events.MatrixHashed):
        fields["matrix_hash"] = hashed.matrix_hash

    losses = [(number, loss) for number, log in logs.items() for loss in log.losses]
    account.writer.add_rows([_fault_row(*numbered) for numbered in losses])
    if account.timeline.phases and history.processes:
        fields |= _count_faults([loss for _, loss in losses])
    has_finished = history.ended is not None and history.ended.is_verdict
    end_seconds = math.inf if has_finished else account.timeline.end_seconds or 0
    attempts = (
        each
        for each in history.all(Solved)
        if each.attempt == history.attempt and each.seconds <= end_seconds
    )
    solves = {each.repetition: each for each in sorted(attempts, key=attrgetter("seconds"))}
    own_phases = (name for log in logs.values() for name in log.own_phases)
    fields["own_phases"] = tuple(dict.fromkeys(own_phases))
    solving_phases = (*SOLVING_PHASES, *fields["own_phases"])
    intervals, flips = _solving_intervals(account, solving_phases), []
    for number, log in logs.items() if account.timeline.phases and history.processes else ():
        status = solves[number].status if number in solves else None
        flips += flip_rows(account, number, log, status, intervals.get(number, []))
    account.writer.add_rows(flips)
    if not solves:
        return fields | (_count_flips(flips) if flips else {}), notes

    last, log = solves[max(solves)], logs.get(max(solves), FaultLog([]))
    fields |= _count_flips(flips) | {name: last.figures.get(name) for name in _FIGURES_OF_THE_LAST}
    if fields["iterations"] is not None:
        fields["steps"] = fields["iterations"]
    nominal = nominal_flops(fields["size"], fields["nrhs"]) / 1e9
    fields["gigaflop"] = last.figures.get("gigaflop", nominal if last.figures else None)
    # A resumed solve has done only part of the work, so it gets no flop rate.
    gigaflop = (fields["gigaflop"] or 0) * (log.resumed_from_step is None)
    fields |= _time_and_energy(account, list(solves.values()), intervals, gigaflop)
    killed = sorted({rank for loss in log.losses for rank in loss.ranks}) if config.kills else []
    missed = [cause for each in logs.values() for cause in each.missed_checkpoints.values()]
    fields |= {
        "pivot_growth": _worst([last.figures.get("pivot_growth")]),
        "relative_residual": _worst([s.figures.get("relative_residual") for s in solves.values()]),
        "checkpoints_missed": len(missed),
        "resumed_from_step": log.resumed_from_step,
        "restart_lost_seconds": log.restart_lost_seconds,
        "ranks_with_lost_measurements": tuple(killed),
    }
    notes += (*_notes(last, log, missed), *notes_on_flips(log, flips))
    first_seconds = np.diff(account.timeline.boundaries)[intervals.get(0, [])].sum()
    if fields.get("solver_hash") and first_seconds > _SUSPECT_RATIO * (
        fields["solve_seconds"] or np.inf
    ):
        notes.append(
            f"the first solve took {first_seconds / fields['solve_seconds']:.0f} times the median; "
            "if the solver keeps work between repetitions, the median is not that of a whole solve"
        )
    if is_complete:
        timeline = account.timeline
        solving = np.diff(timeline.boundaries)[np.isin(timeline.phases, solving_phases)]
        ranks = fields["compute_ranks"]
        fields |= totals.efficiencies(ranks, float(solving.sum()), solving_phases)
    elif has_finished:
        whose = f"{'ranks' if killed[1:] else 'rank'} {', '.join(map(str, killed))}"
        whose = f"{whose if killed else 'a process outside the solve'} before dying"
        notes.append(
            f"the bursts of {'the earlier attempts' if history.attempt else whose} are left out"
        )
    return fields, notes


def _time_and_energy(
    account: RunAccount, solves: Sequence[Solved], intervals: dict[int, list[int]], gigaflop: float
) -> dict[str, Any]:
    """Write the table of repetitions, and return the result fields that summarise it.

    Time and energy are medians over the repetitions, and errors are maxima. `gigaflop` is the work
    of one solve, or 0 to give no flop rates. `intervals` are those of `_solving_intervals`.
    """
    rows = [_repetition_row(account, s, intervals.get(s.repetition, []), gigaflop) for s in solves]
    account.writer.add_rows(rows)
    times = [row.solve_seconds for row in rows]
    seconds, joules = _median(times), _median([row.solve_energy_joules for row in rows])
    has_rate, too_short = all(row.gflops for row in rows), any(row.too_short for row in rows)
    is_metered = account.energy.is_measured and account.energy.is_complete and not too_short
    spread = float(np.ptp(np.array(times))) / seconds if seconds and rows[1:] else None
    return {name: _worst([getattr(row, name) for row in rows]) for name in ERROR_METRICS} | {
        "repetitions": len(rows),
        "solve_seconds": seconds,
        "solve_seconds_spread": spread,
        "gflops": gigaflop / seconds if has_rate and seconds else None,
        "solve_energy_joules": joules,
        "solve_energy_too_short": too_short,
        "gflops_per_watt": gigaflop / joules if has_rate and joules and is_metered else None,
    }


def _solving_intervals(account: RunAccount, solving: Sequence[str]) -> dict[int, list[int]]:
    """Return the indices of the timeline's intervals that count as solving, by repetition.

    These are the intervals in the `solving` phases. A repetition that generates its system again
    after a recovery loses its earlier intervals.
    """
    phases, intervals = account.timeline.phases, dict[int, list[int]]()
    for interval, repetition in enumerate(account.timeline.repetitions):
        if phases[interval] == "generate" and phases[interval - 1] == "recover":
            # A rank that is lost before the protection is set up makes the solve start again.
            intervals[repetition] = []
        elif phases[interval] in solving:
            intervals.setdefault(repetition, []).append(interval)
    return intervals


def _repetition_row(
    account: RunAccount, solved: Solved, intervals: list[int], gigaflop: float
) -> RepetitionRow:
    seconds = float(np.diff(account.timeline.boundaries)[intervals].sum())
    is_timed = bool(solved.figures and intervals)
    has_rate = is_timed and gigaflop and solved.status == "passed"
    return RepetitionRow(
        repetition=solved.repetition,
        status=solved.status,
        **{name: solved.figures.get(name) for name in ERROR_METRICS},
        solve_seconds=seconds if is_timed else None,
        gflops=gigaflop / seconds if has_rate else None,
        solve_energy_joules=account.energy.interval_joules[intervals].sum() if is_timed else None,
        measured=account.energy.is_measured,
        too_short=bool(account.energy.too_short[intervals].all()),
    )


def _notes(last: Solved, log: FaultLog, missed_checkpoints: Sequence[str]) -> Iterator[str]:
    yield from dict.fromkeys(log.notes)
    if last.caveat:
        yield last.caveat
    if log.resumed_from_step is not None:
        yield f"resumed after step {log.resumed_from_step}, so no flop rate is given"
    if log.pending and last.status == "passed":
        yield f"{len(log.pending)} of the scheduled faults never occurred"
    if missed_checkpoints:
        yield (
            f"{len(missed_checkpoints)} of the checkpoints did not reach the disk, so their cost "
            f"is partial ({missed_checkpoints[0]})"
        )


def _count_faults(losses: Sequence[Loss]) -> dict[str, int]:
    return {
        "faults_injected": sum(len(loss.ranks) for loss in losses if loss.injected),
        "faults_from_outside": sum(len(loss.ranks) for loss in losses if not loss.injected),
        "faults_recovered": sum(len(loss.ranks) for loss in losses if loss.is_recovered),
    }


def _count_flips(rows: Sequence[FlipRow]) -> dict[str, int]:
    return {
        "flips_injected": sum(row.injected for row in rows),
        "flips_detected": sum(row.detected for row in rows),
    }


def _fault_row(repetition: int, loss: Loss) -> FaultRow:
    redone = None if loss.resumed_step is None else float(max(0, loss.step - loss.resumed_step))
    when = loss.step, loss.time_seconds, loss.injected, loss.during_checkpoint, loss.during_catch_up
    recovery = loss.is_recovered, loss.recovery_seconds, redone, loss.redone_seconds
    return FaultRow(repetition, ",".join(map(str, loss.ranks)), *when, *recovery, loss.operation)


def _median(values: list[float | None]) -> float | None:
    """Return the median of one or more values, or None if any of them is None."""
    known = [value for value in values if value is not None]
    return median(known) if known == values else None


def _worst(values: list[float | None]) -> float | None:
    """Return the largest of one or more values, or None if any is None, NaN or +infinity."""
    known = [value for value in values if value is not None and value < math.inf]
    return max(known) if known == values else None
