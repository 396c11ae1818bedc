"""The report of one run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.bursts import RATIOS
from solvemeter.analysis.loading import Data, load
from solvemeter.analysis.report.drawing import colour, new_figure
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.report.timeline import draw_timeline
from solvemeter.harness.energy.curve import UnusableSensor, make_curve
from solvemeter.harness.meters.base import Sensor

_FACTS = {
    **{"status": "Status", "error": "Error", "solver": "Solver", "size": "Size", "grid": "Grid"},
    **{"spare_ranks": "Spare ranks", "block": "Block", "precision": "Precision"},
    **{
        "residual": "Scaled residual (limit 16)",
        "solve_seconds": "Solve time (s)",
        "gflops": "Gflop/s",
    },
    **{
        "seconds": "Whole run (s)",
        "energy_source": "Source of energy",
        "mean_power_watts": "Mean power (W)",
    },
    **{"peak_power_watts": "Peak power (W)", "gflops_per_watt": "Gflop/s per watt"},
    **{"cpu": "CPU", "mpi": "MPI", "blas": "BLAS", "blas_kernel": "BLAS kernel"},
}
_EFFICIENCIES = {
    "parallel_efficiency": "Parallel",
    "load_balance": "Load balance",
    "communication_efficiency": "Communication",
}
_POWER_POINTS = 400


def run_chapter(path: Path) -> Chapter:
    data = load(path)
    result, tables = data.attributes["result"], data.tables
    known = data.attributes["provenance"] | result
    facts = [(title, known[key]) for key, title in _FACTS.items() if known.get(key) is not None]
    facts.append((_joules_title(data), result["energy_joules"]))
    blocks = [Block("Summary", rows=facts)]
    if not tables["bursts"].is_empty():
        phases = (
            tables["phases"]
            .get_column("phase", default=pl.Series())
            .unique(maintain_order=True)
            .to_list()
        )
        figure = draw_timeline(tables["bursts"], tables["faults"], phases)
        blocks.append(
            Block(
                "Timeline", "Bursts have their phase's colour. White is unrecorded.", figure=figure
            )
        )
    if not tables["faults"].is_empty():
        faults = tables["faults"].select(
            "ranks", "step", "recovered", "recovery_seconds", "redone_seconds"
        )
        blocks.append(
            Block(
                "Faults",
                "",
                ["Ranks", "After step", "Recovered", "Recovery (s)", "Work redone (s)"],
                faults.rows(),
            )
        )
    if not tables["energy"].is_empty():
        blocks += [_power(data), _energy_by_phase(data)]
    if not tables["bursts"].is_empty():
        blocks += [*_counters(data), _efficiencies(data)]
    return Chapter(path.name, result["notes"], blocks)


def _joules_title(data: Data) -> str:
    result = data.attributes["result"]
    return (
        "Energy (J, estimate)"
        if result["energy_joules"] and not result["energy_measured"]
        else "Energy (J)"
    )


def _power(data: Data) -> Block:
    phases = data.tables["phases"]
    boundaries = np.append(phases["start_seconds"], phases["end_seconds"][-1])
    figure, (axes,) = new_figure()
    for component, (edges, watts) in _measured_power(data, boundaries[0], boundaries[-1]).items():
        axes.stairs(watts, edges, baseline=None, label=component, linewidth=1.5)
    text = "From the meters' samples, summed over nodes. Components may contain one another."
    if not data.attributes["result"]["energy_measured"]:
        watts = phases["energy_joules"].to_numpy() / np.maximum(np.diff(boundaries), 1e-9)
        axes.stairs(
            watts, boundaries, baseline=None, label="estimate", linestyle="--", linewidth=1.5
        )
        text = "The dashed line is an estimate from the CPU time of each phase, not a measurement."
    axes.set(xlabel="Time (s)", ylabel="Power (W)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return Block("Power", text, figure=figure)


def _measured_power(
    data: Data, start: float, end: float
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each node's curve is scaled to its recorded energy, which counts mirrored sensors once."""
    if data.tables["samples"].is_empty():
        return {}
    energy = (
        data.tables["energy"]
        .filter("measured")
        .group_by("node", "source", "component", maintain_order=True)
    )
    sensors = (
        data.tables["sensors"]
        .with_row_index("sensor")
        .filter(pl.col("quantity").is_in(["energy", "power"]))
    )
    samples = data.tables["samples"].partition_by("sensor", as_dict=True)
    step_seconds = max(0.05, 2 * (sensors.select(pl.max("update_seconds")).item() or 0))
    edges = np.linspace(
        start, end, int(np.clip((end - start) / step_seconds, 1, _POWER_POINTS)) + 1
    )
    joules: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(edges) - 1))
    for (node, meter, component), rows in energy:
        shape = np.zeros(len(edges) - 1)
        for row in sensors.filter(node=node, meter=meter, component=component).iter_rows(
            named=True
        ):
            sensor = Sensor(
                row["name"], row["quantity"], component, row["update_seconds"], row["wrap_joules"]
            )
            times, values = (
                samples[row["sensor"],][name].to_numpy() for name in ("time_seconds", "value")
            )
            with suppress(UnusableSensor):
                curve = make_curve(sensor, times, values, None, (start, end))
                shape += curve.between(curve.joules, edges)
        joules[component] += shape * float(rows["energy_joules"].sum()) / (shape.sum() or np.nan)
    return {component: (edges, each / np.diff(edges)) for component, each in joules.items()}


def _energy_by_phase(data: Data) -> Block:
    label = pl.when("measured").then("component").otherwise(pl.col("component") + " (estimate)")
    energy = data.tables["energy"].with_columns(component=label)
    total = pl.when(pl.col("energy_joules").count() > 0).then(pl.col("energy_joules").sum())
    parts = (
        energy.group_by("phase", "component", maintain_order=True)
        .agg(total)
        .pivot("component", index="phase")
    )
    phases = (
        data.tables["phases"]
        .group_by("phase", maintain_order=True)
        .agg(
            (pl.col("end_seconds") - pl.col("start_seconds")).sum(),
            total,
            pl.col("too_short").all(),
        )
    )
    figure, (axes,) = new_figure()
    components = parts.columns[1:]
    for index, component in enumerate(components):
        places = np.arange(len(parts)) + (index - (len(components) - 1) / 2) * 0.8 / len(components)
        axes.bar(
            places,
            parts[component].to_numpy(),
            0.8 / len(components),
            label=component,
            color=colour(index),
        )
    axes.set_xticks(range(len(parts)), parts["phase"])
    axes.set(ylabel=_joules_title(data))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    headings = [
        "Phase",
        "Time (s)",
        _joules_title(data),
        "Too short for the meter",
        *(f"{c} (J)" for c in components),
    ]
    return Block(
        "Energy by phase",
        "",
        headings,
        phases.join(parts, "phase", maintain_order="left").rows(),
        figure,
    )


def _counters(data: Data) -> Iterator[Block]:
    bursts, events = data.tables["bursts"], data.tables["events"]
    counted = (
        []
        if events.is_empty()
        else [e for e in events["event"].unique(maintain_order=True) if e in bursts.columns]
    )
    if not counted:
        yield Block("Counters", "No event was counted, so the bursts have times only.")
        return

    def ratio(counter: str, others: list[str]) -> pl.Expr:
        """Over the bursts that counted all of its events."""
        total = pl.sum_horizontal(others, ignore_nulls=False)
        return (
            pl.col(counter).filter(total.is_not_null()).sum()
            / total.filter(pl.col(counter).is_not_null()).sum()
        )

    ratios = {name: ratio(*terms) for name, terms in RATIOS.items() if bursts[name].count()}
    sums = [
        pl.when(pl.col(name).count() > 0).then(pl.col(name).sum().cast(pl.Int64))
        for name in counted
    ]
    phase = "phase" if "phase" in bursts.columns else pl.lit("all").alias("phase")
    table = bursts.group_by(phase, maintain_order=True).agg(*sums, **ratios)
    text = "Sums over the bursts in which each event was counted, and ratios of those sums."
    yield Block(
        "Counters",
        text,
        ["", *table["phase"]],
        [[column.name, *column] for column in table.drop("phase")],
    )


def _efficiencies(data: Data) -> Block:
    result = data.attributes["result"]
    if result.get("parallel_efficiency") is None:
        return Block("POP efficiencies", "Unknown: some of the ranks' MPI calls were not recorded.")
    shares = [100.0 * result[key] for key in _EFFICIENCIES]
    text = "Parallel efficiency is load balance times communication efficiency."
    return Block(
        "POP efficiencies", text, [f"{title} (%)" for title in _EFFICIENCIES.values()], [shares]
    )
