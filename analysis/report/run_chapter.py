"""The report's chapter on one run."""

import shlex
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import asdict, astuple

from solvemeter.analysis.comparison.configurations import Configurations, read_for_comparison
from solvemeter.analysis.comparison.metrics import Metric, Tariff, format_amount
from solvemeter.analysis.jobs.dataset import read_nodes
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, select_jobs
from solvemeter.analysis.loading import load
from solvemeter.analysis.report.drawing import colour, new_figure, outside_legend, short_labels
from solvemeter.analysis.report.node_view import node_view
from solvemeter.analysis.report.opening import efficiency_block, losses_block
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.report.time_sections import place_blocks, ranks_block, unanswered_block
from solvemeter.analysis.report.timeline import draw_power, timeline_block
from solvemeter.analysis.report.traffic_sections import traffic_blocks
from solvemeter.analysis.traces.breakdown import break_down
from solvemeter.analysis.traces.bursts import RATIOS
from solvemeter.analysis.traces.cores import note_on_shared_cores
from solvemeter.analysis.traces.findings import Breakdown
from solvemeter.analysis.traces.power import POWER_TABLES, PowerCurve, job_power
from solvemeter.analysis.traces.reading import burst_frames
from solvemeter.analysis.traces.span import EVERYTHING, Selection, Span, find_span
from solvemeter.analysis.traces.totals import call_totals, part_totals
from solvemeter.analysis.uncertainty import digits
from solvemeter.harness.records.result import Result
from solvemeter.harness.storage.run_file import burst_columns, count_bursts, read_run

_SUMMARY_TITLES = {
    **{"program": "Program", "ranks": "Ranks"},
    **{"status": "Status", "error": "Error", "solver": "Solver", "size": "Size", "grid": "Grid"},
    **{"spare_ranks": "Spare ranks", "block": "Block", "precision": "Precision"},
    **{
        "hosts": "Hosts",
        "restarts": "Restarts",
        "restart_lost_seconds": "Time lost to restarts (s)",
    },
    **{"nonzeros": "Non-zeros", "protection": "Protection", "iterations": "Iterations"},
    **{"relative_residual": "Relative residual", "rtol": "Limit of the relative residual"},
    **{"residual": "Scaled residual (limit 16)", "backward_error": "Backward error"},
    **{"row_backward_error": "Backward error by rows", "relative_error": "Relative error of x"},
    **{"error_estimate": "Estimated error of x"},
    **{"solve_seconds": "Solve time (s)", "gflops": "Gflop/s", "seconds": "Whole run (s)"},
    **{"energy_source": "Source of energy", "energy_scope": "Scope of energy"},
    **{"mean_power_watts": "Mean power (W)", "peak_power_watts": "Peak power (W)"},
    **{"gflops_per_watt": "Gflop/s per watt", "cpu": "CPU", "mpi": "MPI", "blas": "BLAS"},
    **{"blas_kernel": "BLAS kernel", "gemm": "GEMM", "solvemeter_version": "solvemeter"},
    **{"matrix_hash": "Hash of the matrix", "solver_hash": "Hash of the solver's file"},
    **{"mean_cpu_celsius": "Mean CPU temperature (°C)", "mean_fan_rpm": "Mean fan speed (rpm)"},
}
_OF_THE_WHOLE_RUN = "but its summary, faults, power, energy by phase and nodes cover the whole run"
_POWER_POINTS = 2000
_Tables = dict[str, pl.DataFrame]


def run_chapter(path: Path, tariff: Tariff, selection: Selection = EVERYTHING) -> Chapter:
    """Build the chapter on one run. If it has bursts, this opens with its efficiency and losses.

    Every figure that comes from the bursts covers only the `selection`. Raise `InputError` if that
    covers nothing.
    """
    run, tables = read_run(path), load(path, [*POWER_TABLES, "faults", "flips", "events"]).tables
    breakdown = break_down(path, selection) if selection or count_bursts(path) else None
    span = find_span(path, selection) if selection else None
    result, known = run.result, asdict(run.provenance) | asdict(run.result)
    known["hosts"] = len(known.get("ranks_by_host") or ()) or None
    if known.get("rtol"):  # The limit of the scaled residual does not apply.
        known["residual"] = None
    is_estimate = result.energy_joules and not result.energy_measured
    joules_title = "Energy (J, estimate)" if is_estimate else "Energy (J)"
    known["program"] = shlex.join(known.get("program") or ()) or None
    facts = [
        (title, known[key]) for key, title in _SUMMARY_TITLES.items() if known.get(key) is not None
    ]
    is_partial = result.energy_complete is False and result.energy_joules is not None
    joules = "not shown, because it is partly missing" if is_partial else result.energy_joules
    facts += [(joules_title, joules), *([] if is_partial else _charges(result, tariff))]
    facts.append(("File", str(path)))
    power = [] if is_partial else job_power(tables, _POWER_POINTS)
    blocks = []
    if breakdown:
        shared_cores = note_on_shared_cores(path) if breakdown.span else None
        blocks += [efficiency_block(breakdown, shared_cores), losses_block(breakdown, result)]
        blocks += timeline_block(path, tables, power, span, bool(known.get("restarts")))
        blocks += _where_time_went(breakdown, known.get("ranks") or 0)
    blocks.append(Block("Summary", rows=facts, finding=_finding(known, result, is_partial)))
    if not tables["faults"].is_empty():
        headings = ["Ranks", "After step", "Recovered", "Recovery (s)", "Work redone (s)"]
        columns = ["ranks", "step", "recovered", "recovery_seconds", "redone_seconds"]
        blocks.append(Block("Faults", "", headings, tables["faults"][columns].rows()))
    if not tables["flips"].is_empty():
        blocks.append(_flips(tables["flips"], result.energy_measured, is_partial))
    if power:
        blocks.append(_power(power, result.energy_measured))
    if not (tables["energy"].is_empty() or is_partial):
        blocks.append(_energy_by_phase(tables, joules_title))
    if len(run.provenance.hosts) > 1:
        blocks += _nodes(path)
    if breakdown:
        events = tables["events"].get_column("event", default=pl.Series())
        blocks += [counters_block(path, events, span), *_parts(path, span), *_calls(path, span)]
    notes = [f"this chapter covers only {selection}, {_OF_THE_WHOLE_RUN}"] * bool(selection)
    return Chapter(path.name, [*notes, *result.notes], blocks)


def _flips(flips: pl.DataFrame, is_measured: bool, is_partial: bool) -> Block:
    headings = ["Rank", "Bit", "After step", "Detected after step", "Outcome", "Time (s)"]
    headings.append("Energy (J)" if is_measured else "Energy (J, estimate)")
    counts = pl.col("rank", "bit", "step", "detected_step").cast(pl.Int64)
    joules = pl.when(not is_partial).then("cost_joules")
    return Block(
        "Flips", "", headings, flips.select(counts, "outcome", "cost_seconds", joules).rows()
    )


def _where_time_went(breakdown: Breakdown, ranks: int) -> Iterator[Block]:
    yield from place_blocks(breakdown)
    yield from traffic_blocks(breakdown, ranks)
    if breakdown.by_rank:
        yield ranks_block(breakdown.by_rank)
    if breakdown.unanswered:
        yield unanswered_block(breakdown.unanswered)


def counters_block(path: Path, events: Iterable[str], span: Span | None = None) -> Block:
    """Build the table of a run's counter sums and their ratios by phase, for the given events.

    With a `span`, only the bursts that began in it count.
    """
    columns = burst_columns(path)
    if not (counted := [event for event in dict.fromkeys(events) if event in columns]):
        return Block("Counters", "No hardware events were counted in this run.")
    terms, ratios = {event: pl.col(event) for event in counted}, {}
    for name, (counter, others) in RATIOS.items():
        if {counter, *others} <= set(counted):  # Use only bursts that counted all its events.
            total = pl.sum_horizontal(others, ignore_nulls=False)
            has_all = total.is_not_null() & pl.col(counter).is_not_null()
            terms[f"{name} over"] = pl.when(has_all).then(counter)
            terms[f"{name} under"] = pl.when(has_all).then(total)
            ratios[name] = pl.col(f"{name} over") / pl.col(f"{name} under")

    phase = pl.col("phase") if "phase" in columns else pl.lit("all").alias("phase")
    blocks = burst_frames(path, ["phase", *counted, *(("rank", "start_seconds") if span else ())])
    if span:
        blocks = (
            each.filter(span.contains(each["rank"].to_numpy(), each["start_seconds"].to_numpy()))
            for each in blocks
        )
    sums = _by_phase(pl.concat(_by_phase(each.select(phase, **terms)) for each in blocks))
    known = {name: ratio for name, ratio in ratios.items() if sums[f"{name} under"].sum()}
    table = sums.select(*(pl.col(event).cast(pl.Int64, strict=False) for event in counted), **known)
    text = "Each count is summed over the bursts that counted it, and ratios use those sums."
    rows = [[column.name, *column] for column in table]
    return Block("Counters", text, ["", *sums["phase"]], rows)


def _by_phase(terms: pl.DataFrame) -> pl.DataFrame:
    """Sum each column by phase. A sum with no known values is null, and not 0."""
    names = terms.drop("phase").columns
    sums = (pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in names)
    return terms.group_by("phase", maintain_order=True).agg(*sums)


def _finding(known: dict[str, Any], result: Result, is_partial: bool) -> str:
    """Summarise a run's status, time and energy in a few sentences.

    `known` has the fields of its result and provenance. `is_partial` means that some energy is
    missing, and the energy is then not mentioned.
    """
    formatted = partial(format_amount, energy_is_estimate=not result.energy_measured)
    sentences = [f"The run's status is {known['status']}."]
    if seconds := known.get("solve_seconds"):
        rate = f", at {digits(known['gflops'])} Gflop/s" if known["gflops"] else ""
        solve = f"Solving a system of size n = {known['size']:,} with {known['solver']}"
        sentences.append(f"{solve} took {formatted('seconds', seconds)}{rate}.")
    whole = {"seconds": result.seconds, "joules": None if is_partial else result.energy_joules}
    if costs := [formatted(column, value) for column, value in whole.items() if value]:
        sentences.append(f"The whole run took {' and '.join(costs)}.")
    return " ".join(sentences)


def _charges(result: Result, tariff: Tariff) -> Iterator[tuple[str, float]]:
    """Yield the label and value of the run's CO₂ emission and cost, if the tariff gives them.

    Each value is in the unit that its label names. A run with no known energy yields nothing.
    """
    if joules := result.energy_joules:
        for column, rate in tariff.per_joule().items():
            metric = Metric.for_typical_value(column, joules * rate, not result.energy_measured)
            yield metric.label, joules * rate / metric.unit_size


def _nodes(path: Path) -> Iterator[Block]:
    """Yield the sections that compare a run's nodes and list their time and energy."""
    nodes = read_nodes([path])
    selected = select_jobs(read_for_comparison([path], ()), RAN_TO_THE_END)[0]
    if configurations := Configurations.of(selected, Tariff()):
        yield from node_view(configurations, nodes)
    note = "" if nodes["energy_measured"].all() else ", estimate"
    titles = {"node": "Node", "ranks": "Ranks", "computing_seconds": "Computing per rank (s)"}
    titles |= {"energy_joules": f"Energy (J{note})", "mean_power_watts": f"Mean power (W{note})"}
    complete_joules = pl.when(pl.col("energy_complete").ne_missing(False)).then("energy_joules")
    yield Block(
        "Nodes", "", [*titles.values()], nodes.with_columns(complete_joules)[[*titles]].rows()
    )


def _power(power: list[PowerCurve], is_measured: bool) -> Block:
    figure, (axes,) = new_figure()
    draw_power(axes, power)
    text = "The curves show the measured power, summed over all nodes. Components may overlap."
    if not is_measured:
        text = "The dashed line is an estimate from the CPU time of each phase, not a measurement."
    return Block("Power", text, figure=figure)


def _energy_by_phase(tables: _Tables, joules_title: str) -> Block:
    label = pl.when("measured").then("component").otherwise(pl.col("component") + " (estimate)")
    energy = tables["energy"].with_columns(component=label)
    total = pl.when(pl.col("energy_joules").count() > 0).then(pl.col("energy_joules").sum())
    parts = energy.group_by("phase", "component", maintain_order=True).agg(total)
    parts = parts.pivot("component", index="phase")
    seconds = (pl.col("end_seconds") - pl.col("start_seconds")).sum()
    by_phase = tables["phases"].group_by("phase", maintain_order=True)
    phases = by_phase.agg(seconds, total, pl.col("too_short").all())
    figure, (axes,) = new_figure(row_inches=min(10, 1.2 + 0.3 * len(parts)))
    components = parts.columns[1:]
    for index, component in enumerate(components):
        places = np.arange(len(parts)) + (index - (len(components) - 1) / 2) * 0.8 / len(components)
        width, joules = 0.8 / len(components), parts[component].to_numpy()
        axes.barh(places, joules, width, label=component, color=colour(index))
    axes.set_yticks(range(len(parts)), short_labels(parts["phase"].to_list()))
    axes.set(xlabel=joules_title, ylim=(len(parts) - 0.5, -0.5))
    outside_legend(figure, *axes.get_legend_handles_labels())
    headings = ["Phase", "Time (s)", joules_title, "Too short for the meter"]
    headings += [f"{component} (J)" for component in components]
    rows = phases.join(parts, "phase", "left", maintain_order="left").rows()
    return Block("Energy by phase", "", headings, rows, figure)


def _parts(path: Path, span: Span | None) -> Iterator[Block]:
    if parts := part_totals(path, (), span):
        rows = [[part.part, part.seconds, part.cpu_seconds, part.mpi_seconds] for part in parts]
        headings = ["Part", "Computing (s)", "CPU (s)", "In MPI (s)"]
        yield Block("Parts", "The times are summed over all ranks.", headings, rows)


def _calls(path: Path, span: Span | None) -> Iterator[Block]:
    if calls := call_totals(path, span):
        text = f"The values are summed over all ranks{'' if span else ' and the whole run'}."
        text += " Time and bytes exclude unmeasured calls."
        rows = [[name, *astuple(total)] for name, total in calls.items()]
        yield Block(
            "MPI calls", text, ["Function", "Calls", "Time (s)", "Bytes", "Unmeasured"], rows
        )
