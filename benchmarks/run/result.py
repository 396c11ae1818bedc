"""The figures of a run, as its file and `--json` give them. No MPI."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import time
from typing import Any

import numpy as np

from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.storage.run_file import RunWriter, create_run_file
from solvemeter.solvers.distribution.plan import Plan, nominal_flops

SOLVING_PHASES = ("encode", "solve", "checkpoint", "recover", "refine")
_UNKNOWN_AFTER_A_CRASH = (
    *("residual", "relative_error", "solve_seconds", "gflops"),
    *("faults_injected", "faults_recovered", "bursts", "counter_source"),
)

Row = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """How one repetition ended."""

    status: str
    log: FaultLog
    error: str | None = None
    residual: float | None = None
    relative_error: float | None = None


def describe_plan(plan: Plan) -> Row:
    return {
        "solver": plan.solver,
        "size": plan.size,
        "nrhs": plan.nrhs,
        "precision": plan.precision,
        "grid": "{}x{}".format(*plan.grid),
        "block": plan.block,
        "steps": plan.steps,
        "tolerance": plan.tolerance,
        "ranks": plan.ranks,
        "compute_ranks": plan.compute_ranks,
        "spare_ranks": plan.spare_ranks,
    }


def describe_outcomes(writer: RunWriter, plan: Plan, outcomes: Sequence[Outcome]) -> Row:
    """Write the tables of repetitions and faults, and sum them up. Only the last can fail."""
    rows = [_repetition_row(writer, plan, *numbered) for numbered in enumerate(outcomes)]
    writer.tables["repetitions"].append_rows(rows)
    writer.tables["faults"].append_rows(_fault_rows(outcomes))

    def middle(key: str) -> float | None:
        values = [row[key] for row in rows]
        return None if None in values else median(values)

    def worst(key: str) -> float | None:
        values = [row[key] for row in rows]
        return None if None in values or math.inf in values else max(values)

    last, seconds = outcomes[-1], [row["solve_seconds"] for row in rows]
    injected = [loss for each in outcomes for loss in each.log.losses if loss.injected]
    outside = [loss for each in outcomes for loss in each.log.losses if not loss.injected]
    solve_seconds, solve_joules = middle("solve_seconds"), middle("solve_energy_joules")
    gigaflop = nominal_flops(plan.size) / 1e9 if middle("gflops") else None
    too_short = any(row["too_short"] for row in rows)
    is_metered = writer.energy.is_measured and not too_short
    return describe_plan(plan) | {
        "status": last.status,
        "error": last.error,
        "residual": worst("residual"),
        "relative_error": worst("relative_error"),
        "solve_seconds": solve_seconds,
        "gflops": gigaflop / solve_seconds if gigaflop and solve_seconds else None,
        "repetitions": len(rows),
        "solve_seconds_spread": (
            (max(seconds) - min(seconds)) / solve_seconds if solve_seconds and rows[1:] else None
        ),
        "faults_injected": sum(len(loss.ranks) for loss in injected),
        "faults_from_outside": sum(len(loss.ranks) for loss in outside),
        "faults_recovered": sum(
            len(loss.ranks) for loss in injected + outside if loss.resumed_step is not None
        ),
        "resumed_from_step": last.log.resumed_from_step,
        "solve_energy_joules": solve_joules,
        "solve_energy_too_short": too_short,
        "gflops_per_watt": gigaflop / solve_joules
        if gigaflop and solve_joules and is_metered
        else None,
    }


def solving_intervals(timeline: Timeline, repetition: int) -> list[int]:
    """Those of the solve itself. A loss before the protection stood makes it start again."""
    intervals: list[int] = []
    for interval, (phase, number) in enumerate(
        zip(timeline.phases, timeline.repetitions, strict=True)
    ):
        if number == repetition and phase == "generate":
            intervals.clear()
        elif number == repetition and phase in SOLVING_PHASES:
            intervals.append(interval)
    return intervals


def record_crash(config: RunConfig, plan: Plan | None, status: str, error: str) -> None:
    """The file of a run whose ranks could not save their measurements."""
    unknown = {"solver": config.solver, "size": config.size, "ranks": None, "spare_ranks": None}
    result = (describe_plan(plan) if plan else unknown) | {"status": status, "error": error}
    timeline = Timeline(time())
    with create_run_file(Path(config.output), "solve", timeline, config.measurement) as writer:
        result |= dict.fromkeys(_UNKNOWN_AFTER_A_CRASH)
        writer.finish(config.record(), {}, result, ["the measurements of every rank were lost"])


def _repetition_row(writer: RunWriter, plan: Plan, repetition: int, outcome: Outcome) -> Row:
    intervals = solving_intervals(writer.timeline, repetition)
    seconds = float(np.diff(writer.timeline.boundaries)[intervals].sum())
    is_finished = outcome.status in ("passed", "failed")
    has_rate = outcome.status == "passed" and outcome.log.resumed_from_step is None
    joules = float(writer.energy.interval_joules[intervals].sum())
    return {
        "repetition": repetition,
        "status": outcome.status,
        "residual": outcome.residual,
        "relative_error": outcome.relative_error,
        "solve_seconds": seconds if is_finished else None,
        "gflops": nominal_flops(plan.size) / 1e9 / seconds if has_rate else None,
        "solve_energy_joules": joules if is_finished else None,
        "measured": writer.energy.is_measured,
        "too_short": bool(writer.energy.too_short[intervals].all()),
    }


def _fault_rows(outcomes: Sequence[Outcome]) -> list[Row]:
    return [
        {
            "repetition": repetition,
            "ranks": ",".join(map(str, loss.ranks)),
            "step": loss.step,
            "time_seconds": loss.time_seconds,
            "injected": loss.injected,
            "during_checkpoint": loss.during_checkpoint,
            "recovered": loss.resumed_step is not None,
            "recovery_seconds": loss.recovery_seconds,
            "redone_steps": (
                None if loss.resumed_step is None else float(max(0, loss.step - loss.resumed_step))
            ),
            "redone_seconds": loss.redone_seconds,
        }
        for repetition, outcome in enumerate(outcomes)
        for loss in outcome.log.losses
    ]
