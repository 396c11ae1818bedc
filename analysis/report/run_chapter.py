"""The report of one run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.bursts import RATIOS
from solvemeter.analysis.loading import load
from solvemeter.analysis.report.drawing import colour, new_figure
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.report.timeline import draw_timeline
from solvemeter.harness.energy.curve import UnusableSensor, make_curve
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.storage.result import ParallelResult, Result
from solvemeter.harness.storage.run_file import TABLES, read_run

_FACTS = {
    **{"status": "Status", "error": "Error", "solver": "Solver", "size": "Size", "grid": "Grid"},
    **{"spare_ranks": "Spare ranks", "block": "Block", "precision": "Precision"},
    **{"hosts": "Hosts", "restarts": "Restarts", "restart_lost_seconds": "Lost to restarts (s)"},
    **{"residual": "Scaled residual (limit 16)", "backward_error": "Backward error"},
    **{"solve_seconds": "Solve time (s)", "gflops": "Gflop/s", "seconds": "Whole run (s)"},
    **{"energy_source": "Source of energy", "energy_scope": "Scope of energy"},
    **{"mean_power_watts": "Mean power (W)", "peak_power_watts": "Peak power (W)"},
    **{"gflops_per_watt": "Gflop/s per watt", "cpu": "CPU", "mpi": "MPI", "blas": "BLAS"},
    **{"blas_kernel": "BLAS kernel", "gemm": "GEMM"},
}
_EFFICIENCIES = {
    "parallel_efficiency": "Parallel",
    "load_balance": "Load balance",
    "communication_efficiency": "Communication",
}
_POWER_POINTS = 400
Tables = dict[str, pl.DataFrame]


def run_chapter(path: Path) -> Chapter:
    run, tables = read_run(path), load(path, TABLES).tables
    result, known = run.result, asdict(run.provenance) | asdict(run.result)
    known["hosts"] = len(known.get("ranks_by_host") or ()) or None
    is_estimate = result.energy_joules and not result.energy_measured
    joules_title = "Energy (J, estimate)" if is_estimate else "Energy (J)"
    facts = [(title, known[key]) for key, title in _FACTS.items() if known.get(key) is not None]
    is_partial = result.energy_complete is False and result.energy_joules is not None
    joules = "partly missing, so left out" if is_partial else result.energy_joules
    blocks = [Block("Summary", rows=[*facts, (joules_title, joules)])]
    if not tables["bursts"].is_empty():
        phases = tables["phases"].get_column("phase", default=pl.Series()).to_list()
        figure = draw_timeline(tables["bursts"], tables["faults"], phases)
        text = "Bursts have their phase's colour. White is unrecorded."
        text += " Only the last try is shown." if known.get("restarts") else ""
        blocks.append(Block("Timeline", text, figure=figure))
    if not tables["faults"].is_empty():
        headings = ["Ranks", "After step", "Recovered", "Recovery (s)", "Work redone (s)"]
        columns = ["ranks", "step", "recovered", "recovery_seconds", "redone_seconds"]
        blocks.append(Block("Faults", "", headings, tables["faults"][columns].rows()))
    if not (tables["energy"].is_empty() or is_partial):
        blocks += [_power(tables, result.energy_measured), _energy_by_phase(tables, joules_title)]
    if not tables["bursts"].is_empty():
        blocks += [*_counters(tables), _efficiencies(result)]
    return Chapter(path.name, result.notes, blocks)


def _power(tables: Tables, is_measured: bool) -> Block:
    phases = tables["phases"]
    boundaries = np.append(phases["start_seconds"], phases["end_seconds"][-1])
    figure, (axes,) = new_figure()
    for component, (edges, watts) in _measured_power(tables, boundaries[0], boundaries[-1]).items():
        axes.stairs(watts, edges, baseline=None, label=component, linewidth=1.5)
    text = "From the meters' samples, summed over nodes. Components may contain one another."
    if not is_measured:
        watts = phases["energy_joules"].to_numpy() / np.maximum(np.diff(boundaries), 1e-9)
        axes.stairs(watts, boundaries, baseline=None, label="estimate", ls="--", linewidth=1.5)
        text = "The dashed line is an estimate from the CPU time of each phase, not a measurement."
    axes.set(xlabel="Time (s)", ylabel="Power (W)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return Block("Power", text, figure=figure)


def _measured_power(
    tables: Tables, start: float, end: float
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each node's curve is scaled to its recorded energy, which counts mirrored sensors once."""
    if tables["samples"].is_empty():
        return {}
    measured = tables["energy"].filter("measured")
    energy = measured.group_by("node", "source", "component", maintain_order=True)
    sensors = tables["sensors"].with_row_index("sensor")
    sensors = sensors.filter(pl.col("quantity").is_in(["energy", "power"]))
    samples = tables["samples"].partition_by("sensor", as_dict=True)
    step_seconds = max(0.05, 2 * (sensors.select(pl.max("update_seconds")).item() or 0))
    points = int(np.clip((end - start) / step_seconds, 1, _POWER_POINTS))
    edges = np.linspace(start, end, points + 1)
    joules: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(edges) - 1))
    for (node, meter, component), rows in energy:
        shape = np.zeros(len(edges) - 1)
        for row in sensors.filter(node=node, meter=meter, component=component).iter_rows(
            named=True
        ):
            pace = row["update_seconds"], row["wrap_joules"]
            sensor = Sensor(row["name"], row["quantity"], component, *pace)
            times, values = samples[row["sensor"],]["time_seconds", "value"].to_numpy().T
            with suppress(UnusableSensor):
                curve = make_curve(sensor, times, values, None, (start, end))
                shape += curve.between(curve.joules, edges)
        joules[component] += shape * float(rows["energy_joules"].sum()) / (shape.sum() or np.nan)
    return {component: (edges, each / np.diff(edges)) for component, each in joules.items()}


def _energy_by_phase(tables: Tables, joules_title: str) -> Block:
    label = pl.when("measured").then("component").otherwise(pl.col("component") + " (estimate)")
    energy = tables["energy"].with_columns(component=label)
    total = pl.when(pl.col("energy_joules").count() > 0).then(pl.col("energy_joules").sum())
    parts = energy.group_by("phase", "component", maintain_order=True).agg(total)
    parts = parts.pivot("component", index="phase")
    seconds = (pl.col("end_seconds") - pl.col("start_seconds")).sum()
    by_phase = tables["phases"].group_by("phase", maintain_order=True)
    phases = by_phase.agg(seconds, total, pl.col("too_short").all())
    figure, (axes,) = new_figure()
    components = parts.columns[1:]
    for index, component in enumerate(components):
        places = np.arange(len(parts)) + (index - (len(components) - 1) / 2) * 0.8 / len(components)
        width, joules = 0.8 / len(components), parts[component].to_numpy()
        axes.bar(places, joules, width, label=component, color=colour(index))
    axes.set_xticks(range(len(parts)), parts["phase"])
    axes.set(ylabel=joules_title)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    headings = ["Phase", "Time (s)", joules_title, "Too short for the meter"]
    headings += [f"{component} (J)" for component in components]
    rows = phases.join(parts, "phase", maintain_order="left").rows()
    return Block("Energy by phase", "", headings, rows, figure)


def _counters(tables: Tables) -> Iterator[Block]:
    bursts, events = tables["bursts"], tables["events"]
    asked = dict.fromkeys(events.get_column("event", default=pl.Series()))
    counted = [event for event in asked if event in bursts.columns]
    if not counted:
        yield Block("Counters", "No event was counted, so the bursts have times only.")
        return

    def ratio(counter: str, others: list[str]) -> pl.Expr:
        """Over the bursts that counted all of its events."""
        total = pl.sum_horizontal(others, ignore_nulls=False)
        has_all = total.is_not_null() & pl.col(counter).is_not_null()
        return pl.col(counter).filter(has_all).sum() / total.filter(has_all).sum()

    ratios = {name: ratio(*terms) for name, terms in RATIOS.items() if bursts[name].count()}
    sums = [pl.when(pl.count(name) > 0).then(pl.sum(name).cast(pl.Int64)) for name in counted]
    phase = "phase" if "phase" in bursts.columns else pl.lit("all").alias("phase")
    table = bursts.group_by(phase, maintain_order=True).agg(*sums, **ratios)
    text = "Sums over the bursts in which each event was counted, and ratios of those sums."
    rows = [[column.name, *column] for column in table.drop("phase")]
    yield Block("Counters", text, ["", *table["phase"]], rows)


def _efficiencies(result: Result) -> Block:
    if not isinstance(result, ParallelResult) or result.parallel_efficiency is None:
        return Block("POP efficiencies", "Unknown: some of the ranks' MPI calls were not recorded.")
    shares = [100.0 * getattr(result, key) for key in _EFFICIENCIES]
    text = "Parallel efficiency is load balance times communication efficiency."
    return Block("POP efficiencies", text, [f"{t} (%)" for t in _EFFICIENCIES.values()], [shares])
