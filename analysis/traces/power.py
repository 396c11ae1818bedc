"""A run's power over time, from its meters' samples."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.harness.energy.curve import Floats, UnusableSensor, make_curve
from solvemeter.harness.energy.job import ESTIMATE
from solvemeter.harness.meters.base import Sensor

#: The tables of a run that the functions of this module need.
POWER_TABLES = ("phases", "energy", "sensors", "samples")
Tables = Mapping[str, pl.DataFrame]


@dataclass(frozen=True)
class PowerCurve:
    """A component's power over time, as the mean `watts` between each two consecutive edges.

    The edges are the times in `edges_seconds`, which has one more value than `watts`. `node` is
    None for a curve of the whole job.
    """

    node: str | None
    component: str
    edges_seconds: Floats
    watts: Floats


def job_power(tables: Tables, max_points: int) -> list[PowerCurve]:
    """Return each component's power summed over all nodes, and any estimated power.

    `tables` are the run's `POWER_TABLES`. Each measured curve has at most `max_points` intervals.
    """
    by_component = defaultdict(list)
    for curve in node_power(tables, max_points):
        by_component[curve.component].append(curve)
    return [
        PowerCurve(None, name, curves[0].edges_seconds, np.sum([c.watts for c in curves], axis=0))
        for name, curves in by_component.items()
    ] + list(estimated_power(tables))


def estimated_power(tables: Tables) -> Iterator[PowerCurve]:
    """Yield a single curve of the job's mean power in each phase, if any energy is estimated.

    A run that was measured throughout, or that has no energy, yields nothing.
    """
    phases = tables["phases"]
    if phases.is_empty() or phases["measured"].all() or not phases["energy_joules"].count():
        return
    edges = _boundaries(phases)
    watts = phases["energy_joules"].to_numpy() / np.maximum(np.diff(edges), 1e-9)
    yield PowerCurve(None, ESTIMATE, edges, watts)


def node_power(tables: Tables, max_points: int) -> Iterator[PowerCurve]:
    """Yield the measured power of each node and component, in at most `max_points` intervals.

    Each curve is scaled to match its recorded energy, in which sensors that mirror each other count
    once. The power is NaN where a node's samples were lost.
    """
    if tables["samples"].is_empty() or tables["energy"].is_empty():
        return
    start, end = _boundaries(tables["phases"])[[0, -1]]
    sensors = tables["sensors"].with_row_index("sensor")
    sensors = sensors.filter(pl.col("quantity").is_in(["energy", "power"]))
    samples = tables["samples"].partition_by("sensor", as_dict=True)
    step_seconds = max(0.05, 2 * (sensors.select(pl.max("update_seconds")).item() or 0))
    edges = np.linspace(start, end, int(np.clip((end - start) / step_seconds, 1, max_points)) + 1)
    measured = tables["energy"].filter("measured")
    for key, rows in measured.group_by("node", "source", "component", maintain_order=True):
        node, meter, component = key
        shape = np.zeros(len(edges) - 1)
        for row in sensors.filter(node=node, meter=meter, component=component).to_dicts():
            pace = row["update_seconds"], row["wrap_joules"]
            coarse = row["quantity"] == "energy" and meter in ("site", "redfish")
            sensor = Sensor(row["name"], row["quantity"], component, *pace, may_be_coarse=coarse)
            times, values = samples[row["sensor"],]["time_seconds", "value"].to_numpy().T
            with suppress(UnusableSensor):
                curve = make_curve(sensor, times, values, None, (start, end))
                shape += curve.between(curve.joules, edges)
        joules = shape * float(rows["energy_joules"].sum()) / (shape.sum() or np.nan)
        # Where the node's sampler was lost, the power is unknown and not 0.
        if rows.get_column("missing_seconds", default=pl.Series([0])).sum():
            joules[shape == 0] = np.nan
        yield PowerCurve(node, component, edges, joules / np.diff(edges))


def _boundaries(phases: pl.DataFrame) -> Floats:
    """Return the start times of all phases, followed by the end time of the last."""
    return np.append(phases["start_seconds"], phases["end_seconds"][-1])
