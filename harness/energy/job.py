"""The energy of a whole job, summed over its nodes, and its output to the run file."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.node import (
    UPDATES_PER_PHASE,
    NodeEnergy,
    Timeline,
    format_rounded_seconds,
    is_memory_or_gpu,
    power_grid,
    seconds_of,
)
from solvemeter.harness.meters.base import UNITS
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.records.configuration import METERS, MeasurementOptions
from solvemeter.harness.records.result import Energy, Provenance, Result
from solvemeter.harness.storage.run_file import RunWriter

#: The energy source of a node whose energy is estimated from CPU time.
ESTIMATE = "estimate"
_MIN_WINDOW_SECONDS = 0.1
_MAX_NAMED_NODES = 3
_COLUMNS = "node component source energy_joules in_total too_short filled_seconds missing_seconds"


def name_nodes(nodes: Sequence[str]) -> str:
    """Name the first few of some nodes for a note, and count the others.

    >>> name_nodes(["a", "b", "c", "d", "e"])
    'a, b, c and 2 more'
    """
    more = f" and {len(nodes) - _MAX_NAMED_NODES} more" if nodes[_MAX_NAMED_NODES:] else ""
    return ", ".join(nodes[:_MAX_NAMED_NODES]) + more


class JobEnergy:
    """An accumulator of a job's energy per interval, to which nodes are added one at a time.

    The intervals lie between consecutive times in `boundaries`. If no meter covers a node's CPUs,
    its energy is estimated as CPU time times `watts_per_core`. That makes the job's total an
    estimate.
    """

    def __init__(self, boundaries: Floats, watts_per_core: float) -> None:
        self._boundaries, self._watts_per_core = boundaries, watts_per_core
        self.interval_joules = np.zeros(len(boundaries) - 1)
        self.too_short = np.zeros(len(boundaries) - 1, bool)
        self._grid = power_grid(boundaries)
        self._joules_on_grid = np.zeros(len(self._grid) - 1)
        self._window_seconds = _MIN_WINDOW_SECONDS
        self._sources: set[str] = set()
        self._scopes: set[str] = set()
        self._idle_watts: list[float | None] = []
        self.is_complete = True
        self._sharing: list[bool | None] = []
        self._component_joules: dict[str, float] = defaultdict(float)
        self._component_nodes: Counter[str] = Counter()
        self._nodes_by_note: dict[str, list[str]] = defaultdict(list)

    def add_node(
        self,
        name: str,
        node: NodeEnergy,
        cpu_seconds: Floats | None,
        uncounted_seconds: float | None = 0,
    ) -> dict[str, Any]:
        """Add a node's energy to the job's totals, and return the node's rows of the energy table.

        `cpu_seconds` is the job's CPU time on the node in each interval, and is required for a node
        without a meter. `uncounted_seconds` is further CPU time that does not belong to other jobs,
        such as the launcher's, or None if it is unknown. It is used to decide whether the node was
        shared. The rows, one for each component in each interval, are returned as columns by name.
        """
        parts = node.parts_of_total
        rows = []
        for label, component in node.components.items():
            caveats = component.too_short, component.filled_seconds, component.missing_seconds
            source = name, label, component.meter
            rows.append(self._rows(*source, component.joules, label in parts, *caveats))
            self._component_joules[label] += float(component.joules.sum())
            self._component_nodes[label] += 1
        for component in (node.components[label] for label in parts):
            self._sources.add(component.meter)
            self.interval_joules += component.joules
            self.too_short |= component.too_short
            self._joules_on_grid += component.joules_on_grid
            self._idle_watts.append(component.idle_watts)
            window_seconds = UPDATES_PER_PHASE * component.update_seconds
            self._window_seconds = max(self._window_seconds, window_seconds)
        self._scopes.add("node" if parts == ["node"] else "components")

        notes = list(node.notes)
        if not node.is_measured:
            assert cpu_seconds is not None
            self._sources.add(ESTIMATE)
            joules = cpu_seconds * self._watts_per_core
            self.interval_joules += joules
            rows.append(self._rows(name, "cpu", ESTIMATE, joules, True, False, 0.0, 0.0))
        elif parts != ["node"] and node.lost_components:
            lost = ", ".join(sorted(node.lost_components))
            notes.append(f"the total lacks the energy of {lost}")
            self.is_complete &= not any(map(is_memory_or_gpu, node.lost_components))
        if node.missing_seconds:
            duration = format_rounded_seconds(node.missing_seconds)
            lack = f"the total lacks {duration} of this node's energy"
            self.mark_incomplete(name, f"sampling was cut off, so {lack}")
        self._sharing.append(self._is_shared(node, cpu_seconds, uncounted_seconds))
        if self._sharing[-1]:
            effect = "its meters count that too" if node.components else "may have slowed the run"
            notes.append(f"other work shared the node, and {effect}")
        for note in notes:
            self._nodes_by_note[note].append(name)
        return {column: np.concatenate([part[column] for part in rows]) for column in rows[0]}

    def mark_incomplete(self, node: str, reason: str) -> None:
        """Mark the job's energy as partial, with a note that names the node and the reason."""
        self.is_complete = False
        self._nodes_by_note[reason].append(node)

    @property
    def is_measured(self) -> bool:
        """Whether all of the energy comes from meters, with no node estimated.

        This is False until a node has been added. It does not say whether the energy is complete.
        """
        return bool(self._sources) and ESTIMATE not in self._sources

    def summary(self) -> Energy:
        """Return the job's total energy and its power values, as stored in the run's result.

        The power values are None unless the energy is complete and comes entirely from meters.
        """
        seconds = float(self._boundaries[-1] - self._boundaries[0])
        joules, measured = float(self.interval_joules.sum()), self.is_measured
        has_power, idle_watts = measured and self.is_complete, None
        if has_power and None not in self._idle_watts:
            idle_watts = sum(watts or 0 for watts in self._idle_watts)
        sources = [source for source in (ESTIMATE, *METERS) if source in self._sources]
        sharing = any(self._sharing) or (False if set(self._sharing) == {False} else None)
        scope = "node" if self._scopes == {"node"} else "components"
        return Energy(
            energy_source="+".join(sources) or None,
            energy_measured=measured,
            energy_joules=joules if sources else None,
            energy_complete=self.is_complete and bool(sources) and math.isfinite(joules),
            energy_scope=scope if measured else None,
            estimate_watts_per_core=self._watts_per_core if ESTIMATE in sources else None,
            component_joules=self._components_on_every_node(),
            mean_power_watts=joules / seconds if has_power else None,
            peak_power_watts=self._peak_watts(seconds) if has_power else None,
            idle_power_watts=idle_watts,
            energy_above_idle_joules=None if idle_watts is None else joules - idle_watts * seconds,
            node_shared=sharing,
        )

    def notes(self) -> list[str]:
        """Return the notes on the job's energy, each prefixed with the nodes that it applies to."""
        return [f"{name_nodes(nodes)}: {note}" for note, nodes in self._nodes_by_note.items()]

    def _components_on_every_node(self) -> dict[str, float | None]:
        """Return each component's energy summed over the nodes, or None if a node lacks it.

        A sum over only some nodes would be mistaken for the job's total. GPUs are exempt, because
        not every node needs to have them.
        """
        nodes = len(self._sharing)
        return {
            label: joules
            if label.startswith("gpu") or self._component_nodes[label] == nodes
            else None
            for label, joules in self._component_joules.items()
        }

    def _peak_watts(self, seconds: float) -> float | None:
        """Return the job's highest mean power among equal windows of a run that lasts `seconds`.

        The windows do not overlap. Each lasts at least `_MIN_WINDOW_SECONDS`, and at least
        `UPDATES_PER_PHASE` updates of the slowest sensor in the total. Return None if the run is
        shorter than one window.
        """
        windows = int(min(seconds / self._window_seconds, len(self._joules_on_grid)))
        if windows < 1:
            return None
        edges = np.linspace(self._grid[0], self._grid[-1], windows + 1)
        totals = np.interp(edges, self._grid, np.concatenate([[0], self._joules_on_grid.cumsum()]))
        return float(np.diff(totals).max() * windows / seconds)

    def _is_shared(
        self, node: NodeEnergy, cpu_seconds: Floats | None, uncounted_seconds: float | None
    ) -> bool | None:
        """Return whether other work used the node's CPUs during the run, or None if unknown.

        Less than about a quarter of a core is ignored. See `add_node` for the two CPU times.
        """
        if node.busy_cpu_seconds is None or cpu_seconds is None or uncounted_seconds is None:
            return None
        own = cpu_seconds.sum() + uncounted_seconds
        seconds = self._boundaries[-1] - self._boundaries[0]
        # The allowance covers daemons, the launcher, and the kernel's coarse accounting.
        return bool(node.busy_cpu_seconds - own > 0.25 + 0.25 * seconds + 0.02 * own)

    @staticmethod
    def _rows(*values: Any) -> dict[str, Any]:
        """Build columns of the energy table, with a row per interval, from values for `_COLUMNS`.

        Each value is an array with one entry per interval, or a scalar that applies to all
        intervals. The columns `interval` and `measured` are added.
        """
        columns = dict(zip(_COLUMNS.split(), np.broadcast_arrays(*values), strict=True))
        intervals = np.arange(len(columns["node"]))
        return columns | {"interval": intervals, "measured": columns["source"] != ESTIMATE}


class RunAccount:
    """The writer of a run file's samples, energy and phases, which also totals the job's energy.

    Add each node's samples and energy, then call `finish`.
    """

    def __init__(self, writer: RunWriter, timeline: Timeline, config: MeasurementOptions) -> None:
        self.writer, self.timeline, self._config = writer, timeline, config
        self.energy = JobEnergy(timeline.boundaries, config.watts_per_core)
        self._hosts: list[str] = []
        self._absences: dict[str, None] = {}
        self._lacks_energy = np.zeros(len(timeline.phases), bool)

    def add_samples(self, node: str, samples: NodeSamples) -> None:
        """Write a node's sensors, raw samples and unavailable meters to the run file.

        An unavailable meter that the user asked for also becomes a note of the result.
        """
        tables, sensors, origin_ns = self.writer.tables, [], samples.origin_ns
        for number, series in enumerate(samples.series.values(), tables["sensors"].rows):
            numbers = np.full(len(series.values), number, np.int32)
            readings = {"time_seconds": seconds_of(series, origin_ns), "value": series.values}
            tables["samples"].append({"sensor": numbers} | readings)
            description = {"node": node, "meter": series.meter, **vars(series.sensor)}
            del description["may_mirror"], description["may_be_coarse"]
            sensors.append(description | {"unit": UNITS[series.sensor.quantity]})
        tables["sensors"].append_rows(sensors)
        tables["absent_meters"].append_rows(
            [
                {"node": node, "meter": meter, "reason": reason}
                for meter, reason in samples.absent.items()
            ]
        )
        for meter, reason in samples.absent.items():
            if meter in (self._config.meters or ()) or (
                meter == "site" and self._config.meter_command
            ):
                self._absences[f"the meter {meter} is not available: {reason}"] = None

    def add_energy(
        self,
        node: str,
        energy: NodeEnergy,
        cpu_seconds: Floats | None,
        uncounted_seconds: float | None,
        phase_without_cpu_time: str | None = None,
    ) -> None:
        """Add a node's energy to the job's totals, and write its rows of the energy table.

        See `JobEnergy.add_node` for the two CPU times. `phase_without_cpu_time` names a phase that
        `cpu_seconds` does not cover. If the node has no meter, that phase's energy is unknown.
        """
        self._hosts.append(node)
        rows = self.energy.add_node(node, energy, cpu_seconds, uncounted_seconds)
        phases = np.array(self.timeline.phases, object)[rows["interval"]]
        is_known = rows["measured"] | (phases != phase_without_cpu_time)
        self._lacks_energy[rows["interval"][~is_known]] = True
        columns = {"phase": phases} | rows
        self.writer.tables["energy"].append({name: of[is_known] for name, of in columns.items()})

    def add_unmetered_node(self, node: str, reason: str) -> None:
        """Record a node whose energy is unknown, which makes the job's energy partial."""
        self._hosts.append(node)
        self.energy.mark_incomplete(node, reason)

    def finish(self, result: Result, provenance: Provenance) -> None:
        """Write the phases table, the provenance, and the result with its time and energy added."""
        timeline, energy = self.timeline, self.energy
        if timeline.phases:
            self.writer.tables["phases"].append(
                {
                    "phase": timeline.phases,
                    "repetition": timeline.repetitions,
                    "start_seconds": timeline.boundaries[:-1],
                    "end_seconds": timeline.boundaries[1:],
                    "energy_joules": np.where(self._lacks_energy, np.nan, energy.interval_joules),
                    "measured": np.full(len(timeline.phases), energy.is_measured),
                    "too_short": energy.too_short,
                }
            )
        origin = datetime.fromtimestamp(timeline.origin_unix_seconds, UTC).isoformat()
        notes = (*result.notes, *self._absences, *energy.notes())
        self.writer.add_records(
            self._config,
            replace(provenance, clock_origin=origin, hosts=self._hosts),
            replace(result, seconds=timeline.seconds, notes=notes, **asdict(energy.summary())),
        )
