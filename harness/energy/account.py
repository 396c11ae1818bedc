"""A run's energy, from each node's samples into the run's file."""

from datetime import UTC, datetime

import numpy as np
from msgspec.structs import asdict, replace

from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.job import JobEnergy
from solvemeter.harness.energy.node import NodeEnergy, seconds_of
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.meters.base import UNITS
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.result import Provenance, Result
from solvemeter.harness.storage.run_file import RunWriter


class RunAccount:
    def __init__(self, writer: RunWriter, timeline: Timeline, config: MeasurementOptions) -> None:
        self.writer, self.timeline, self._config = writer, timeline, config
        self.energy = JobEnergy(timeline.boundaries, config.watts_per_core)
        self._hosts: list[str] = []
        self._absences: dict[str, None] = {}

    def add_samples(self, node: str, samples: NodeSamples) -> None:
        tables, sensors, origin_ns = self.writer.tables, [], samples.origin_ns
        for number, series in enumerate(samples.series.values(), tables["sensors"].rows):
            numbers = np.full(len(series.values), number, np.int32)
            readings = {"time_seconds": seconds_of(series, origin_ns), "value": series.values}
            tables["samples"].append({"sensor": numbers} | readings)
            facts = {"node": node, "meter": series.meter, **vars(series.sensor)}
            del facts["may_mirror"]
            sensors.append(facts | {"unit": UNITS[series.sensor.quantity]})
        tables["sensors"].append_rows(sensors)
        tables["absent_meters"].append_rows(
            [{"node": node, "meter": meter, "reason": why} for meter, why in samples.absent.items()]
        )
        for meter, why in samples.absent.items():
            if meter in (self._config.meters or ()) or (
                meter == "site" and self._config.meter_command
            ):
                self._absences[f"the meter {meter} is not available: {why}"] = None

    def add_energy(
        self,
        node: str,
        energy: NodeEnergy,
        cpu_seconds: Floats | None,
        uncounted_seconds: float | None,
    ) -> None:
        self._hosts.append(node)
        rows = self.energy.add_node(node, energy, cpu_seconds, uncounted_seconds)
        phases = np.array(self.timeline.phases, object)[rows["interval"]]
        self.writer.tables["energy"].append({"phase": phases} | rows)

    def add_unmetered_node(self, node: str, why: str) -> None:
        self._hosts.append(node)
        self.energy.mark_incomplete(node, why)

    def finish(self, result: Result, provenance: Provenance) -> None:
        """Write the phases, and the records with their time and energy filled in."""
        timeline, energy = self.timeline, self.energy
        if timeline.phases:
            self.writer.tables["phases"].append(
                {
                    "phase": timeline.phases,
                    "repetition": timeline.repetitions,
                    "start_seconds": timeline.boundaries[:-1],
                    "end_seconds": timeline.boundaries[1:],
                    "energy_joules": energy.interval_joules,
                    "measured": np.full(len(timeline.phases), energy.is_measured),
                    "too_short": energy.too_short,
                }
            )
        origin = datetime.fromtimestamp(timeline.origin_unix_seconds, UTC).isoformat()
        notes = (*result.notes, *self._absences, *energy.notes())
        self.writer.add_records(
            self._config,
            replace(provenance, clock_origin=origin, hosts=self._hosts),
            replace(result, seconds=timeline.seconds, notes=notes, **asdict(energy.figures())),
        )
